"""A thread that runs one model's engine, and the coroutine side that reads its output."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence

from transformers import PreTrainedModel

from ..inference.engine import GenerationEngine
from ..inference.request_state import OutputToken, RequestState
from ..runtime.errors import UsageError

MAX_BATCH_SIZE = 16
MAX_WAITING_COUNT = 512


class QueueFullError(UsageError):
    """Too many requests are waiting for a model."""


class EngineWorker:
    def __init__(self, model: PreTrainedModel) -> None:
        self.engine = GenerationEngine(model, max_batch_size=MAX_BATCH_SIZE)
        self.is_closed = False
        self.has_work = threading.Event()
        self.thread = threading.Thread(target=self.run, daemon=True)
        self.thread.start()

    def run(self) -> None:
        while not self.is_closed:
            self.has_work.clear()
            if self.engine.is_idle and not self.is_closed:
                self.has_work.wait()
            self.engine.step()

    def count_waiting(self) -> int:
        return sum(not request.is_finished for request in list(self.engine.waiting))

    def submit(self, requests: list[RequestState]) -> None:
        self.engine.waiting.extend(requests)
        self.has_work.set()

    def close(self) -> None:
        self.is_closed = True
        self.has_work.set()
        self.thread.join()


class OutputStream:
    """Queues requests on construction, and yields their new tokens with each request's index. `close` aborts them.

    The constructor runs on the event loop and never awaits, so no request can pass between the check and the queueing.

    Args:
        jobs: Each request with the worker that runs it.
        is_incremental: Wake the reader for each token, and not only when a request finishes.

    Raises:
        QueueFullError: If a worker's queue would exceed MAX_WAITING_COUNT.
    """

    def __init__(self, jobs: Sequence[tuple[EngineWorker, RequestState]], is_incremental: bool = True) -> None:
        self.requests = [request for _, request in jobs]
        self.is_incremental = is_incremental
        self.loop = asyncio.get_running_loop()
        self.has_update = asyncio.Event()
        requests_by_worker: dict[EngineWorker, list[RequestState]] = {}
        for worker, request in jobs:
            request.on_update = self.notify
            requests_by_worker.setdefault(worker, []).append(request)
        for worker, requests in requests_by_worker.items():
            if worker.count_waiting() + len(requests) > MAX_WAITING_COUNT:
                raise QueueFullError("Too many requests are waiting. Try again shortly.")
        for worker, requests in requests_by_worker.items():
            worker.submit(requests)

    def notify(self, request: RequestState) -> None:
        if (self.is_incremental or request.is_finished) and not self.has_update.is_set() and not self.loop.is_closed():
            self.loop.call_soon_threadsafe(self.has_update.set)

    async def __aiter__(self) -> AsyncIterator[list[tuple[int, OutputToken]]]:
        is_finished = not self.requests
        while not is_finished:
            await self.has_update.wait()
            self.has_update.clear()
            # Read before the outputs, so that a request's last token is never missed.
            is_finished = all(request.is_finished for request in self.requests)
            outputs = []
            for index, request in enumerate(self.requests):
                if request.error:
                    raise request.error
                outputs += [(index, request.outputs.popleft()) for _ in range(len(request.outputs))]
            if outputs:
                yield outputs

    def close(self) -> None:
        for request in self.requests:
            request.is_finished = True
