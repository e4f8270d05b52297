"""Tokenizer fertility on new text, and embeddings for the tokens that fine-tuning adds."""

import json

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..preprocessing.chat_template import TURN_END
from ..preprocessing.splits import count_utf8_bytes
from ..preprocessing.tokenization import encode_texts, get_eos_token_id, get_start_token_id
from ..runtime.formatting import format_count
from ..runtime.logging_utils import log_info

# A tokenizer is poor below both. A suitable one gives 3 to 4 characters per token, or about 4 bytes in Chinese.
POOR_CHARS_PER_TOKEN = 1.8
POOR_BYTES_PER_TOKEN = 3.5


def report_tokenizer_fertility(sample: list[str], tokenizer: PreTrainedTokenizerFast, added: int | None) -> None:
    """Log the bytes per token on `sample`. `added` is the number of new tokens, if any were requested."""
    if not (tokens := sum(map(len, encode_texts(tokenizer, sample)))):
        return
    chars_per_token, bytes_per_token = (sum(map(measure, sample)) / tokens for measure in (len, count_utf8_bytes))
    fertility_text = f"{bytes_per_token:.1f} bytes a token"
    if added is not None:
        log_info(f"With {format_count(added, 'new token')}, the tokenizer reads this text at {fertility_text}")
    elif chars_per_token < POOR_CHARS_PER_TOKEN and bytes_per_token < POOR_BYTES_PER_TOKEN:
        log_info(
            f"The tokenizer fits this text poorly, at {fertility_text}. "
            "--extend-vocab 8000 would give it tokens for its script."
        )
    else:
        log_info(f"The tokenizer reads this text at {fertility_text}")


def split_into_old_tokens(old: PreTrainedTokenizerFast, new: PreTrainedTokenizerFast) -> dict[int, list[int]]:
    """Return, for each new token, the old tokens that it stands for. The end-of-turn token maps to EOS."""
    old_vocab = old.get_vocab()
    new_vocab = new.get_vocab()
    old_ids = {token: [index] for token, index in old_vocab.items()}
    merges = json.loads(new.backend_tokenizer.to_str())["model"].get("merges", [])
    merge_pairs = {left + right: (left, right) for left, right in merges}
    added_tokens = {token.content for token in new.added_tokens_decoder.values()}
    # The two tokens of a merge have lower ids than its result.
    for token in sorted(new_vocab.keys() - old_vocab.keys(), key=new_vocab.__getitem__):
        if token == TURN_END:
            eos_token_id = get_eos_token_id(old)
            old_ids[token] = [get_start_token_id(old) if eos_token_id is None else eos_token_id]
        elif token in added_tokens:
            old_ids[token] = encode_texts(old, [token])[0]
        elif token in merge_pairs:
            old_ids[token] = [index for part in merge_pairs[token] for index in old_ids[part]]
        else:
            old_ids[token] = [piece.id for piece in old.backend_tokenizer.model.tokenize(token)] or encode_texts(
                old, [token]
            )[0]
    return {index: old_ids[token] for token, index in new_vocab.items() if token not in old_vocab}


@torch.no_grad()
def resize_embeddings(model: PreTrainedModel, old: PreTrainedTokenizerFast, new: PreTrainedTokenizerFast) -> list[int]:
    """Add a row for each new token, as the mean of its old tokens' rows. Return the new ids."""
    if not (old_ids := split_into_old_tokens(old, new)):
        return []
    if max(old_ids) >= model.get_input_embeddings().weight.shape[0]:  # pyright: ignore[reportIndexIssue]
        model.resize_token_embeddings(max(old_ids) + 1, mean_resizing=False)
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    for table in {tensor for layer in layers if layer is not None for tensor in layer.parameters()}:
        table[[*old_ids]] = torch.stack([table[parts].mean(0) for parts in old_ids.values()])
    return sorted(old_ids)
