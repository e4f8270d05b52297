"""The one generation loop, with continuous batching. `generate`, `stream`, `chat` and `serve` all call `step`."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from itertools import islice

import torch
from transformers import PreTrainedModel

from .batch import DecodeBatch, ForwardOutput, ModelRunner, merge_batches
from .capabilities import get_capabilities
from .loading import check_depth
from .onnx.threads import limit_torch_threads
from .request_state import OutputToken, RequestState
from .sampling import sample_tokens


class GenerationEngine:
    """Decodes up to `max_batch_size` requests together. They join and leave between steps.

    Another thread may append to `waiting`, and may abort a request by setting its `is_finished`.
    """

    def __init__(self, model: PreTrainedModel, depth: int | None = None, max_batch_size: int = 64) -> None:
        check_depth(model, depth)
        self.runner = ModelRunner(model, depth)
        self.limit_threads = limit_torch_threads if get_capabilities(model).onnx_precision else nullcontext
        self.max_batch_size = max_batch_size
        self.waiting: deque[RequestState] = deque()
        # One request for each row of `batch`.
        self.running: list[RequestState] = []
        self.batch: DecodeBatch | None = None

    @property
    def is_idle(self) -> bool:
        return not self.waiting and not self.running

    def step(self) -> None:
        """Admit waiting requests, and generate one token for each running one. A failure ends only its requests."""
        with torch.inference_mode(), self.limit_threads():
            try:
                self.update_batch()
                if self.batch:
                    token_ids = [request.token_ids[-1] for request in self.running]
                    self.sample(self.running, self.runner.decode(self.batch, token_ids))
            except Exception as error:
                for request in self.running:
                    if not request.is_finished:
                        request.fail(error)
                self.running = []
                self.batch = None

    def sample(self, requests: list[RequestState], prediction: ForwardOutput) -> None:
        rows = [row for row, request in enumerate(requests) if not request.is_finished]
        row_logits = prediction.logits[:, -1].expand(len(requests), -1).unbind()
        depths = None if prediction.depths is None else prediction.depths[:, -1].expand(len(requests)).tolist()
        scores = [requests[row].compute_scores(row_logits[row]) for row in rows]
        token_ids = sample_tokens(scores, [requests[row].sampler for row in rows])
        for row, token_id in zip(rows, token_ids, strict=True):
            requests[row].append_token(token_id, row_logits[row], depths[row] if depths else None)

    def pop_same_prompt(self, max_count: int) -> list[RequestState]:
        """Remove up to `max_count` consecutive waiting requests that can share a prefill."""
        group: list[RequestState] = []
        while self.waiting and len(group) < max_count:
            request = self.waiting[0]
            if group and request.token_ids != group[0].token_ids:
                break
            self.waiting.popleft()
            if not request.is_finished:
                group.append(request)
        return group

    def prefill(self, group: list[RequestState]) -> DecodeBatch | None:
        """Run the prompt of `group` and sample each request's first token. Return None if none can continue from it."""
        token_ids = group[0].token_ids
        position_count = max(request.prefill_position_count for request in group)
        try:
            batch, prediction = self.runner.prefill([token_ids], position_count)
            if not batch.can_merge and len(group) > 1:
                batch, _ = self.runner.prefill([token_ids] * len(group))
            for request in group:
                request.start(prediction.logits[0])
            self.sample(group, prediction)
        except Exception as error:
            for request in group:
                request.fail(error)
            return None
        unfinished = [request for request in group if not request.is_finished]
        if any(request.needs_prefill for request in unfinished):
            self.waiting.extendleft(sorted(unfinished, key=lambda request: request.token_ids))
            return None
        return batch if unfinished else None

    def update_batch(self) -> None:
        """Remove finished requests from the batch, and admit waiting ones."""
        active_rows = [row for row, request in enumerate(self.running) if not request.is_finished]
        if not active_rows:
            self.batch = None
        elif (len(active_rows) == len(self.running) and not self.waiting) or (self.batch and not self.batch.can_merge):
            return
        parts = [(self.batch, active_rows)] if self.batch else []
        is_changed = len(active_rows) < len(self.running)
        self.running = [self.running[row] for row in active_rows]
        # Prefills are limited, so that requests which finish at once cannot hold up the running ones.
        free_count = self.max_batch_size - len(self.running)
        while group := self.pop_same_prompt(free_count):
            batch = self.prefill(group)
            free_count -= sum(batch is not None or request.is_finished for request in group)
            if batch is None:
                continue
            if not batch.can_merge:
                self.batch = batch
                self.running = group
                return
            admitted = [request for request in group if not request.is_finished]
            self.running += admitted
            parts.append((batch, [0] * len(admitted)))
            is_changed = True
        if is_changed and self.running:
            self.batch = merge_batches(parts, max(request.remaining_token_count for request in self.running))

    def stream(self, request: RequestState) -> Iterator[OutputToken]:
        """Generate `request`, and yield its tokens as they come."""
        self.waiting.append(request)
        try:
            while not request.is_finished:
                self.step()
                while request.outputs:
                    yield request.outputs.popleft()
        finally:
            request.is_finished = True
        if request.error:
            raise request.error

    def generate(self, requests: Iterable[RequestState]) -> Iterator[RequestState]:
        """Yield each of `requests`, in order, when it is finished. They are taken one batch at a time."""
        requests = iter(requests)
        while batch_requests := list(islice(requests, self.max_batch_size)):
            self.waiting.extend(batch_requests)
            for request in batch_requests:
                while not request.is_finished:
                    self.step()
                if request.error:
                    raise request.error
                yield request
