"""`slmzoo chat`."""

from collections.abc import Generator

from ..inference.engine import GenerationEngine
from ..inference.generation import TextChunk, stream_chunks
from ..inference.loading import ModelAndTokenizer, ModelName, ensure_loaded
from ..inference.prompts import PromptEncoder
from ..inference.request_state import RequestState
from ..inference.sampling import SamplingParams
from ..preprocessing.chat_messages import ChatMessage
from ..runtime.formatting import format_count
from ..runtime.logging_utils import log_info


class ChatSession:
    """A conversation with a model that has a chat template.

    Args:
        model: A directory, a Hub id, or the pair from `slmzoo.load`.
        system: A system message. The other arguments are `generate`'s.

    Raises:
        UsageError: If the model cannot be loaded or has no chat template.
    """

    def __init__(
        self,
        model: ModelName | ModelAndTokenizer,
        *,
        system: str | None = None,
        max_new_tokens: int = 512,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float = 1.0,
        repetition_penalty: float = 1.0,
        seed: int | None = None,
        depth: int | None = None,
        int8: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        self.params = SamplingParams(max_new_tokens, temperature, top_k, top_p, repetition_penalty, seed)
        self.pair = ensure_loaded(model, trust_remote_code, int8)
        self.engine = GenerationEngine(self.pair[0], depth)
        self.encoder = PromptEncoder(self.pair)
        self.encoder.require_chat_format()
        self.system_messages = [ChatMessage("system", system)] if system else []
        # The exchanges that still fit in the context.
        self.messages: list[ChatMessage] = []
        self.reply_count = 0

    def stream(self, message: str) -> Generator[TextChunk, None, None]:
        """Yield the reply to `message` as it is generated. The oldest exchanges are dropped until it has room."""
        all_messages = [*self.messages, ChatMessage("user", message)]
        messages = self.encoder.truncate_history(self.system_messages, all_messages, self.params)
        prompt = self.encoder.encode_messages(self.system_messages + messages, self.params)
        request = RequestState(self.pair, prompt, self.params.offset_seed(self.reply_count))
        if dropped_count := (len(all_messages) - len(messages)) // 2:
            log_info(f"The context is full, so the model forgets {format_count(dropped_count, 'old exchange')}.")
        reply = ""
        try:
            for chunk in stream_chunks(self.engine, request):
                reply += chunk
                yield chunk
        finally:  # An interrupted reply stays in the history.
            request.is_finished = True
            self.messages = [*messages, ChatMessage("assistant", reply)]
            self.reply_count += 1

    def reply(self, message: str) -> str:
        return "".join(self.stream(message))

    def clear(self) -> None:
        self.messages = []
