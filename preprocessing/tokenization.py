"""Documents to token ids, by the same rule in training and scoring."""

from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from ..runtime.errors import UsageError

# Keeps vowel signs with their letters, which GPT-2's pattern does not. llama.cpp knows it as "qwen35".
WORD_PATTERN = (
    r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The tokenizer holds about a hundred bytes for each character that it is given at once.
MAX_ENCODED_CHARS = 2**16
CONTEXT_CHARS = 200
# For each tokenizer: its size, and a copy of its backend with our settings, since the original may be shared.
BACKENDS: WeakKeyDictionary[object, tuple[int, Tokenizer]] = WeakKeyDictionary()


def wrap_backend(backend: Tokenizer, separator: str, pad: str, unknown: str | None = None) -> PreTrainedTokenizerFast:
    """Wrap `backend` in the generic tokenizer class, which keeps `tokenizer.json` unchanged on loading.

    The separator is also `bos_token`, with which scoring and generation start.
    """
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=separator,
        eos_token=separator,
        pad_token=pad,
        unk_token=unknown,
        model_input_names=["input_ids", "attention_mask"],
        clean_up_tokenization_spaces=False,
        padding_side="left",
    )


def adopt_tokenizer(tokenizer: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    """Convert an external tokenizer to the zoo's form. Its vocabulary never grows.

    The padding token is an unused special token, or else the separator.
    """
    separator = tokenizer.eos_token
    if separator is None or not hasattr(tokenizer, "backend_tokenizer"):
        raise UsageError("The tokenizer needs an end-of-text token and a tokenizer.json")
    backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    special = [token.content for _, token in sorted(backend.get_added_tokens_decoder().items()) if token.special]
    pad_candidates = [
        token for token in (*special, tokenizer.pad_token) if token not in (None, separator, tokenizer.unk_token)
    ]
    if tokenizer("")["input_ids"] not in ([], [tokenizer.eos_token_id]):
        backend.post_processor = None  # pyright: ignore[reportAttributeAccessIssue]
    unknown = str(tokenizer.unk_token) if tokenizer.unk_token else None
    return wrap_backend(backend, str(separator), str(pad_candidates[-1] if pad_candidates else separator), unknown)


def get_special_token_id(tokenizer: PreTrainedTokenizerFast, role: str) -> int | None:
    """Return the id of the "bos", "eos", "pad" or "unk" token."""
    return getattr(tokenizer, f"{role}_token_id")


def get_eos_token_id(tokenizer: PreTrainedTokenizerFast) -> int | None:
    return get_special_token_id(tokenizer, "eos")


def get_start_token_id(tokenizer: PreTrainedTokenizerFast) -> int:
    start = get_special_token_id(tokenizer, "eos" if tokenizer.bos_token_id is None else "bos")
    if start is None:
        raise UsageError("The tokenizer has neither a start nor an end token to begin a document with")
    return start


def get_private_backend(tokenizer: PreTrainedTokenizerFast) -> Tokenizer:
    size, backend = BACKENDS.get(tokenizer, (None, None))
    if backend is None or size != len(tokenizer):
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        BACKENDS[tokenizer] = len(tokenizer), backend
    return backend


def encode_texts(tokenizer: PreTrainedTokenizerFast, texts: list[str]) -> list[list[int]]:
    """Encode `texts` without special tokens. A literal `</s>` in a document stays text."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    return [
        encoding.ids for encoding in get_private_backend(tokenizer).encode_batch_fast(texts, add_special_tokens=False)
    ]


def has_prefix_space(backend: Tokenizer) -> bool:
    """Return whether `backend` adds a space at the start of a text, and after each special token."""
    return backend.normalizer is not None and backend.normalizer.normalize_str("a") == " a"


def encode_prompt(tokenizer: PreTrainedTokenizerFast, prompt: str, add_start_token: bool = True) -> list[int]:
    """Encode `prompt`, parsing the special tokens in it.

    With `add_start_token`, prepend the start token unless `prompt` begins with a special token.
    """
    if has_prefix_space(tokenizer.backend_tokenizer) and prompt.startswith(f"{tokenizer.bos_token} "):
        # `decode` shows the prefix space after a start token, and encoding would add it again.
        prompt = prompt.replace(f"{tokenizer.bos_token} ", str(tokenizer.bos_token), 1)
    # Calling the tokenizer itself would reset its padding and truncation.
    backend = (
        Tokenizer.from_str(get_private_backend(tokenizer).to_str()) if has_special_token(tokenizer, prompt) else None
    )
    ids = backend.encode(prompt, add_special_tokens=False).ids if backend else encode_texts(tokenizer, [prompt])[0]
    first = tokenizer.added_tokens_decoder.get(ids[0]) if ids else None
    has_start_token = backend and first is not None and first.special
    return [get_start_token_id(tokenizer), *ids] if add_start_token and not has_start_token else ids


def has_special_token(tokenizer: PreTrainedTokenizerFast, text: str) -> bool:
    return any(token.special and token.content in text for token in tokenizer.added_tokens_decoder.values())


def find_safe_boundary(tokenizer: PreTrainedTokenizerFast, text: str, end: int) -> int | None:
    """Return an offset shortly before `end` at which the preceding tokens do not depend on the following text."""
    space = text.rfind(" ", end - CONTEXT_CHARS, end)
    nearby_offsets = range(end, end - 32, -1)
    for boundary in [space, *nearby_offsets] if space > 0 else nearby_offsets:
        start = boundary - CONTEXT_CHARS
        prefix_ids, extended_ids = encode_texts(
            tokenizer, [text[start:boundary], text[start : boundary + CONTEXT_CHARS]]
        )
        if extended_ids[: len(prefix_ids)] == prefix_ids:
            return boundary
    return None


def encode_in_parts(tokenizer: PreTrainedTokenizerFast, text: str) -> Iterator[tuple[list[int], bool]]:
    """Yield the ids of one long text in parts, each with whether it decodes to itself. Memory stays bounded."""
    start = 0
    context = ""
    while start < len(text):
        end = start + MAX_ENCODED_CHARS
        boundary = None
        if end < len(text):
            boundary = find_safe_boundary(tokenizer, text, end)
        part = context + text[start : boundary or end]
        context_ids, ids = encode_texts(tokenizer, [context, part])
        yield ids[len(context_ids) :], tokenizer.decode(ids, clean_up_tokenization_spaces=False) == part
        # Reading the end of the last part again keeps a tokenizer from taking this one for a text's start.
        start = boundary or end
        context = text[boundary - CONTEXT_CHARS : boundary] if boundary else ""


def require_alphabet(tokenizer: PreTrainedTokenizerFast, characters: Iterable[str]) -> None:
    """Reject characters that a character tokenizer lacks, since it has no unknown token and would drop them."""
    if unknown := sorted(set(characters) - tokenizer.get_vocab().keys()):
        raise UsageError(f"This model's alphabet has no {', '.join(map(repr, unknown[:20]))}")
