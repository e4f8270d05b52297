"""Token healing: the end of a prompt is generated again, among the tokens that start with its text.

A prompt that ends in a space or inside a word otherwise ends at a token boundary that training rarely had. Byte-level
tokens split a Devanagari letter, so one token may have to replace several.
"""

from bisect import bisect_left
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerFast

MAX_REPLACED_TOKENS = 8
SORTED_VOCABULARIES: WeakKeyDictionary[PreTrainedTokenizerFast, list[tuple[str, int]]] = WeakKeyDictionary()


def get_sorted_vocabulary(tokenizer: PreTrainedTokenizerFast) -> list[tuple[str, int]]:
    if tokenizer not in SORTED_VOCABULARIES:
        SORTED_VOCABULARIES[tokenizer] = sorted(tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False).items())
    return SORTED_VOCABULARIES[tokenizer]


def find_healing_candidates(tokenizer: PreTrainedTokenizerFast, token_ids: list[int]) -> dict[int, list[int]]:
    """Return, for each count `k`, the ids of the tokens that start with the text of the last `k` of `token_ids`.

    The result is empty if the last token itself is the only candidate. The first token is never replaced.
    """
    added_ids = tokenizer.added_tokens_decoder.keys()
    vocabulary = get_sorted_vocabulary(tokenizer)
    candidates = {}
    suffix = ""
    for count, token_id in enumerate(reversed(token_ids[1:][-MAX_REPLACED_TOKENS:]), 1):
        token = tokenizer.backend_tokenizer.id_to_token(token_id)
        # A byte token such as <0x41> does not stand for the text of its name.
        if token is None or token_id in added_ids or token.startswith("<0x"):
            break
        suffix = token + suffix
        matches = vocabulary[bisect_left(vocabulary, (suffix,)) : bisect_left(vocabulary, (suffix + "\U0010ffff",))]
        if ids := [index for match, index in matches if index not in added_ids and not match.startswith("<0x")]:
            candidates[count] = ids
    return candidates if sum(map(len, candidates.values())) > 1 else {}


def score_healing_candidates(
    token_ids: list[int], candidates: dict[int, list[int]], logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Score each candidate by its joint probability with the prompt tokens that it leaves in place.

    Args:
        token_ids: The prompt.
        candidates: From `find_healing_candidates`.
        logits: [positions, vocab_size], ending with the prediction of the prompt's last token.

    Returns:
        Each token's score, which is -inf unless it is a candidate, and the number of prompt tokens that it replaces.
    """
    scores = torch.full_like(logits[-1], -torch.inf)
    replaced_counts = torch.zeros_like(scores, dtype=torch.long)
    kept_logprob = 0.0
    for count in range(max(candidates), 0, -1):
        logprobs = logits[-count].log_softmax(-1)
        ids = torch.tensor(candidates.get(count, []), dtype=torch.long, device=logits.device)
        ids = ids[ids < len(scores)]
        better_ids = ids[logprobs[ids] + kept_logprob > scores[ids]]
        scores[better_ids] = logprobs[better_ids] + kept_logprob
        replaced_counts[better_ids] = count
        kept_logprob = kept_logprob + logprobs[token_ids[-count]]
    return scores, replaced_counts
