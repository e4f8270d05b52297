"""Text output of the generation engine."""

from collections.abc import Iterator
from dataclasses import replace

from ..preprocessing.chat_messages import ChatMessage
from ..preprocessing.tokenization import has_special_token
from ..runtime.logging_utils import log_info
from .engine import GenerationEngine
from .loading import ModelAndTokenizer
from .prompts import Prompt, PromptEncoder
from .request_state import RequestState
from .sampling import SamplingParams


class TextChunk(str):
    """Streamed text. With `show_depth`, `depth` is the recursion depth that predicted its last token."""

    depth: int | None = None


def stream_chunks(engine: GenerationEngine, request: RequestState, show_depth: bool = False) -> Iterator[TextChunk]:
    for output in engine.stream(request):
        if chunk := TextChunk(output.text):
            chunk.depth = output.depth if show_depth else None
            yield chunk


def prepare_prompt(
    engine: GenerationEngine, pair: ModelAndTokenizer, text: str, params: SamplingParams
) -> tuple[str, Prompt]:
    """Return the text to show before the output, and the prompt.

    A chat model that would end `text` at once gets it as a message.
    """
    encoder = PromptEncoder(pair)
    prompt = encoder.encode_text(text, params)
    if not text or encoder.chat_format is None or has_special_token(encoder.tokenizer, text):
        return text, prompt
    probe_params = SamplingParams(max_new_tokens=2, temperature=0, token_healing=False)
    probe = RequestState(pair, encoder.encode_text(text, probe_params), probe_params)
    if "".join(stream_chunks(engine, probe)).strip():
        return text, replace(prompt, suppresses_first_eos=True)
    log_info("This chat model would end the prompt there, so it gets the prompt as a message. See also `slmzoo chat`.")
    return f"{text}\n", encoder.encode_messages([ChatMessage("user", text)], params)
