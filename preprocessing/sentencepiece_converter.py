"""A SentencePiece BPE model as a `tokenizers` pipeline that gives the same ids."""

from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from ..runtime.errors import UsageError
from .tokenization import wrap_backend

SPACE_MARK = "\u2581"


def split_before_spaces() -> pre_tokenizers.PreTokenizer:
    """Return a pattern-based splitter, because Transformers.js ignores the behavior "merged_with_next"."""
    return pre_tokenizers.Split(Regex(" [^ ]*|[^ ]+"), "isolated")


def convert_sentencepiece(
    model: bytes, cleaning: list[normalizers.Normalizer] | None = None
) -> PreTrainedTokenizerFast:
    """Convert a SentencePiece model. `cleaning` runs before the model's own handling of spaces."""
    try:
        processor: Any = SentencePieceProcessor(model_proto=model)
    except RuntimeError as error:
        raise UsageError("The tokenizer file is not a SentencePiece model") from error
    # Pieces keep a real space, so a literal U+2581 in the text falls back to bytes and survives.
    pieces = [processor.id_to_piece(index).replace(SPACE_MARK, " ") for index in range(len(processor))]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    special = [
        piece for piece, index in vocabulary.items() if processor.is_control(index) or processor.is_unknown(index)
    ]
    learned = [piece for piece, index in vocabulary.items() if piece not in special and not processor.is_byte(index)]
    if (
        "<0x41>" not in vocabulary
        or processor.normalize("\ufb01").strip(SPACE_MARK) != "\ufb01"
        or processor.eos_id() < 0
    ):
        raise UsageError("The SentencePiece model needs byte fallback, identity normalization and an end token")
    # SentencePiece joins whichever neighbors make the best-scoring piece, however that piece divides.
    merges = [
        (piece[:split_index], piece[split_index:])
        for piece in sorted(learned, key=lambda piece: -processor.get_score(vocabulary[piece]))
        for split_index in range(len(piece) - 1, 0, -1)
        if piece[:split_index] in vocabulary and piece[split_index:] in vocabulary
    ]
    unknown = pieces[processor.unk_id()]
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token=unknown, byte_fallback=True))

    normalizer_steps = list(cleaning or [])
    decoder_steps = [decoders.ByteFallback(), decoders.Fuse()]
    normalized_probe = processor.normalize("a  b")
    if SPACE_MARK * 2 not in normalized_probe:
        normalizer_steps += [normalizers.Replace(Regex(r"\A +| +\z| (?= )"), ""), normalizers.Replace(SPACE_MARK, " ")]
    if normalized_probe.startswith(SPACE_MARK):
        normalizer_steps.append(normalizers.Prepend(" "))
        decoder_steps.append(decoders.Strip(" ", left=1))
    backend.normalizer = normalizers.Sequence(normalizer_steps)
    if not any(" " in piece[1:] for piece in learned):
        backend.pre_tokenizer = split_before_spaces()
    backend.decoder = decoders.Sequence(decoder_steps)
    backend.add_special_tokens(special)
    # The authors' models have no padding token, and never use their start token.
    pad = next(index for index in (processor.pad_id(), processor.bos_id(), processor.eos_id()) if index >= 0)
    return wrap_backend(backend, pieces[processor.eos_id()], pieces[pad], unknown)
