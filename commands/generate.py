"""`slmzoo generate`."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

from ..inference.capabilities import get_capabilities
from ..inference.engine import GenerationEngine
from ..inference.generation import TextChunk, prepare_prompt, stream_chunks
from ..inference.loading import ModelAndTokenizer, ModelName, ensure_loaded, get_model_directory
from ..inference.novelty import find_new_items
from ..inference.request_state import RequestState
from ..inference.sampling import SamplingParams
from ..inference.training_data import load_item_keys
from ..runtime.errors import UsageError

MAX_SAMPLE_COUNT = 1_000_000


class GeneratedText(str):
    """A prompt and its continuation. For a list model, `is_new` tells whether it was absent from the training list."""

    is_new: bool | None = None


def stream(
    model: ModelName | ModelAndTokenizer,
    prompt: str = "",
    *,
    show_depth: bool = False,
    max_new_tokens: int = 128,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    token_healing: bool = True,
    depth: int | None = None,
    int8: bool = False,
    trust_remote_code: bool = False,
) -> Iterator[TextChunk]:
    """Yield the prompt, and then its continuation as it is generated.

    Args:
        show_depth: Give each chunk the `depth` that a routed model chose. The other arguments are `generate`'s.

    Yields:
        Chunks of text, each of complete characters.

    Raises:
        UsageError: If the model cannot be loaded, an argument is out of range, or the prompt fills the context.
    """
    params = SamplingParams(
        max_new_tokens, temperature, top_k, top_p, repetition_penalty, seed, token_healing=token_healing
    )
    model_and_tokenizer = ensure_loaded(model, trust_remote_code, int8)
    if show_depth and not get_capabilities(model_and_tokenizer[0]).is_routed:
        raise UsageError("`show_depth` needs a routed model, such as mor or mor-token")
    engine = GenerationEngine(model_and_tokenizer[0], depth)
    prompt_text, encoded_prompt = prepare_prompt(engine, model_and_tokenizer, prompt, params)
    chunks = stream_chunks(engine, RequestState(model_and_tokenizer, encoded_prompt, params), show_depth)
    return (chunk for chunk in chain([TextChunk(prompt_text)], chunks))


def generate(
    model: ModelName | ModelAndTokenizer,
    prompt: str = "",
    *,
    n: int | None = None,
    max_new_tokens: int = 128,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float = 1.0,
    repetition_penalty: float = 1.0,
    seed: int | None = None,
    token_healing: bool = True,
    depth: int | None = None,
    int8: bool = False,
    trust_remote_code: bool = False,
) -> Any:
    """Continue `prompt`.

    Args:
        model: A directory, a Hub id, or the pair from `slmzoo.load`.
        prompt: The text to continue. Special tokens in it are encoded as special tokens.
        n: The number of samples, up to 1,000,000.
        max_new_tokens: The maximum number of new tokens. Generation also stops at the end of the context.
        temperature: 0 is greedy. The default is 0.8, or 1 for a list model or one with a copy head.
        top_k: Sample from this many of the likeliest tokens; 0 is all. The default is 50, 200 with a copy head, or 0
            for a list model.
        top_p: Sample from the likeliest tokens whose probabilities sum to this.
        repetition_penalty: Above 1, tokens that have occurred become less likely.
        seed: Makes the result repeatable. Sample `i` uses `seed + i`.
        token_healing: Let the model extend the prompt's last token, as when the prompt ends in a space.
        depth: The number of passes of a looped or routed model.
        int8: Run the model's 8-bit graph in ONNX Runtime.
        trust_remote_code: Allow a model that brings its own code.

    Returns:
        The prompt with its continuation, as a string; with `n`, a list of them.

    Raises:
        UsageError: If the model cannot be loaded, an argument is out of range, or the prompt fills the context.
    """
    if n is not None and not 1 <= n <= MAX_SAMPLE_COUNT:
        raise UsageError(f"n must be above 0 and at most {MAX_SAMPLE_COUNT:,}, got {n}")
    params = SamplingParams(
        max_new_tokens, temperature, top_k, top_p, repetition_penalty, seed, token_healing=token_healing
    )
    model_and_tokenizer = ensure_loaded(model, trust_remote_code, int8)
    engine = GenerationEngine(model_and_tokenizer[0], depth)
    prompt_text, encoded_prompt = prepare_prompt(engine, model_and_tokenizer, prompt, params)
    requests = (RequestState(model_and_tokenizer, encoded_prompt, params.offset_seed(index)) for index in range(n or 1))
    samples = []
    item_token_ids = []
    for request in engine.generate(requests):
        samples.append(GeneratedText(prompt_text + "".join(output.text for output in request.outputs)))
        item_token_ids.append(encoded_prompt.token_ids[1:] + request.get_content_ids())
    directory = get_model_directory(model_and_tokenizer[0])
    if (
        directory
        and get_capabilities(model_and_tokenizer[0]).is_list
        and (item_keys := load_item_keys(directory)) is not None
    ):
        for sample, is_new in zip(samples, find_new_items(item_token_ids, item_keys), strict=True):
            sample.is_new = is_new
    return samples[0] if n is None else samples
