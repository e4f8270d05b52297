"""The seeded samples, example prompt and repetition metrics that a run ends with."""

import time
import unicodedata
from collections import Counter
from dataclasses import replace

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..inference.capabilities import get_context_length
from ..inference.engine import GenerationEngine
from ..inference.loading import ModelAndTokenizer
from ..inference.novelty import find_new_items
from ..inference.prompts import PromptEncoder
from ..inference.request_state import RequestState
from ..inference.sampling import SamplingParams
from ..inference.training_data import compute_item_keys
from ..preprocessing.text_mode import get_text_mode
from ..preprocessing.token_cache import TokenizedCorpus
from ..preprocessing.tokenization import encode_texts, get_start_token_id
from ..records.schema import GeneratedSamples, RepetitionReport, RepetitionResult, UsageExample
from ..runtime.logging_utils import log_info
from .memorization import detect_memorized_text
from .repetition import compute_repetition_metrics

TEMPERATURES = (0.0, 0.5, 1.0, 1.5)
SEED = 0
MAX_PROSE_SAMPLES = 3
# Candidates generated per requested sample, since some contain memorized training text.
CANDIDATES_PER_SAMPLE = 4
# For the samples, and again for the repetition metrics.
GENERATION_TIMEOUT_SECONDS = 30
# A word that starts this many documents does not identify any of them.
MIN_PREFIX_DOCUMENTS = 5


def generate_ids(
    model_and_tokenizer: ModelAndTokenizer,
    prompts: list[list[int]],
    params: SamplingParams,
    deadline: float,
    suppresses_first_eos: bool = False,
) -> list[list[int]]:
    """Return each prompt's continuation, as far as it gets before `deadline` on the monotonic clock."""
    encoder = PromptEncoder(model_and_tokenizer)
    requests = []
    for index, token_ids in enumerate(prompts):
        prompt = replace(encoder.encode_ids(token_ids, params), suppresses_first_eos=suppresses_first_eos)
        requests.append(RequestState(model_and_tokenizer, prompt, params.offset_seed(index)))
    engine = GenerationEngine(model_and_tokenizer[0])
    engine.waiting.extend(requests)
    while not engine.is_idle and time.monotonic() < deadline:
        engine.step()
    for request in requests:
        if request.error:
            raise request.error
    return [request.get_content_ids() for request in requests]


def draw_samples(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, corpora: list[TokenizedCorpus], count: int
) -> GeneratedSamples | None:
    """Sample from the start token alone, so that no held-out text is quoted, and drop samples that quote `corpora`."""
    text_mode = get_text_mode(model.config)
    sample_count = count if text_mode.is_list else min(count, MAX_PROSE_SAMPLES)
    prompts = [[get_start_token_id(tokenizer)]] * (CANDIDATES_PER_SAMPLE * sample_count)
    params = SamplingParams(max_new_tokens=64, seed=SEED)
    generated_ids = generate_ids(
        (model, tokenizer), prompts, params, time.monotonic() + GENERATION_TIMEOUT_SECONDS, suppresses_first_eos=True
    )
    # A sample can end inside a character.
    texts = [text.rstrip("\ufffd") for text in tokenizer.batch_decode(generated_ids)]
    if text_mode.is_list:
        novelty_flags = find_new_items(generated_ids, compute_item_keys(corpora))
    else:
        memorized_flags = [detect_memorized_text(texts, corpus.load_tokenizer(), corpus) for corpus in corpora]
        novelty_flags = [not any(flags) for flags in zip(*memorized_flags, strict=True)]
    retained = [text for text, is_novel in zip(texts, novelty_flags, strict=True) if is_novel and text.strip()][
        :sample_count
    ]
    if not retained:
        log_info("Every sample quoted the training text, so the card has none.")
    return GeneratedSamples(text_mode.temperature, text_mode.top_k, SEED, retained) if retained else None


def choose_example(tokenizer: PreTrainedTokenizerFast, corpus: TokenizedCorpus, is_list: bool) -> UsageExample | None:
    """Choose a prompt in the text's language: the word, or for a list the letter, that most documents start with."""
    prefixes = tokenizer.batch_decode(
        [corpus.tokens[start + 1 : start + 17].tolist() for start in corpus.bounds[:-1][:2000]]
    )
    words = Counter(text[:1] if is_list else (text.split() or [""])[0] for text in prefixes)
    for word, count in words.most_common():
        is_word = 0 < len(word) <= 12 and all(unicodedata.category(character)[0] in "LM" for character in word)
        if count >= MIN_PREFIX_DOCUMENTS and is_word:
            return UsageExample(word, [word, word]) if is_list else UsageExample(word)
    return None


def measure_repetition(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, documents: list[str], count: int
) -> RepetitionReport | None:
    """Continue held-out prefixes at each temperature. Return None if no document is long enough, or on timeout."""
    context = get_context_length(model.config)
    prompt_tokens = min(64, context // 4)
    prefixes = encode_texts(tokenizer, [text[:2000] for text in documents[:1000]])
    prompts = [[get_start_token_id(tokenizer), *ids[:prompt_tokens]] for ids in prefixes if len(ids) >= prompt_tokens]
    if not (prompts := prompts[:count]):
        return None
    new_tokens = min(128, context - prompt_tokens - 1)
    deadline = time.monotonic() + GENERATION_TIMEOUT_SECONDS
    results = []
    for temperature in TEMPERATURES:
        params = SamplingParams(new_tokens, temperature, top_k=0, seed=SEED)
        generated_ids = generate_ids((model, tokenizer), prompts, params, deadline)
        if time.monotonic() > deadline:  # Continuations that were cut short would repeat less.
            break
        results.append(RepetitionResult(temperature, **compute_repetition_metrics(generated_ids)))
    return RepetitionReport(len(prompts), prompt_tokens, new_tokens, results) if results else None
