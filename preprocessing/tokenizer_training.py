"""Training a preset's tokenizer."""

import io
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain

import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from ..runtime.errors import UsageError
from .sentencepiece_converter import convert_sentencepiece
from .text_reader import split_text
from .tokenization import WORD_PATTERN, require_alphabet, wrap_backend
from .vocab_extension import extend_tokenizer

# SentencePiece skips lines over about 4,000 bytes, and a character takes up to four.
MAX_PASSAGE_CHARS = 1000
MAX_ALPHABET = 8192


def train_byte_bpe(
    documents: list[str], size: int, published: bool, prefix_space: bool = False
) -> PreTrainedTokenizerFast:
    if size < 259:
        raise UsageError(f"A byte-level vocabulary needs at least 259 tokens, not {size}")
    backend = Tokenizer(models.BPE())
    if published:
        backend.normalizer = normalizers.NFKC()
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(WORD_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    if prefix_space:
        backend.normalizer = normalizers.Sequence([*filter(None, [backend.normalizer]), normalizers.Prepend(" ")])
        backend.decoder = decoders.Sequence([decoders.ByteLevel(), decoders.Strip(" ", left=1)])
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=["<s>", "<pad>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        max_token_length=96,
        show_progress=False,
    )
    # Training time is quadratic in a word's length, so text without spaces is split.
    backend.train_from_iterator((piece for text in documents for piece in split_text(text, 2000)), trainer)
    return wrap_backend(backend, "</s>", "<pad>")


def train_sentencepiece(documents: list[str], size: int, published: bool) -> PreTrainedTokenizerFast:
    sentences = (sentence for text in documents for sentence in re.split(r"\n|(?<=[।॥]) ", text))
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.Train(
            sentence_iterator=(piece for line in sentences for piece in split_text(line, MAX_PASSAGE_CHARS)),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            character_coverage=0.9995,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=published,
            pad_id=3,
            num_threads=os.cpu_count() or 1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        reason = str(error).rpartition("] ")[2]
        raise UsageError(f"No tokenizer of {size} pieces fits this text; try `set` vocab_size=N. {reason}") from error
    return convert_sentencepiece(model.getvalue())


def train_character_tokenizer(characters: set[str]) -> PreTrainedTokenizerFast:
    """Build a character tokenizer.

    The boundary token is id 0, and the padding token follows the alphabet and is never predicted.
    """
    alphabet = sorted(characters)
    if len(alphabet) > MAX_ALPHABET:
        raise UsageError(f"The list uses {len(alphabet):,} different characters; the limit is {MAX_ALPHABET:,}")
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(["</s>", *alphabet, "<pad>"])}, []))
    backend.decoder = decoders.Fuse()
    # These models have never seen an item without the leading boundary token.
    backend.post_processor = processors.TemplateProcessing(single="</s> $A", special_tokens=[("</s>", 0)])
    return wrap_backend(backend, "</s>", "<pad>")


@dataclass(frozen=True)
class TokenizerSpec:
    """A tokenizer to train, or a pretrained one."""

    # "byte_bpe", "sentencepiece", "characters", "given", or "chat" for a given one that reads conversations.
    kind: str
    size: int = 0
    published: bool = False
    pretrained: PreTrainedTokenizerFast | None = None
    # The number of tokens to add to the pretrained tokenizer.
    added: int = 0
    # For "byte_bpe": whether each text starts with a space.
    prefix_space: bool = False

    @property
    def is_list(self) -> bool:
        return self.kind == "characters"

    def identity(self) -> list[object]:
        pretrained_tokenizer = self.pretrained
        if pretrained_tokenizer is None:
            return [self.kind, self.size, self.published] + ["prefix space"] * self.prefix_space
        return [
            self.kind,
            pretrained_tokenizer.backend_tokenizer.to_str(),
            pretrained_tokenizer.bos_token,
            pretrained_tokenizer.eos_token,
            pretrained_tokenizer.chat_template,
            self.added,
        ]

    def make(self, sample: list[str], documents: Iterable[str]) -> PreTrainedTokenizerFast:
        if self.is_list:
            # From the whole list: an alphabet leaks no held-out text, and a missing letter could not be scored.
            alphabet = set(chain.from_iterable(documents))
            tokenizer = self.pretrained or train_character_tokenizer(alphabet)
            require_alphabet(tokenizer, alphabet)
            return tokenizer
        if self.pretrained is not None:
            return extend_tokenizer(self.pretrained, sample, self.added) if self.added else self.pretrained
        if self.kind == "sentencepiece":
            return train_sentencepiece(sample, self.size, self.published)
        return train_byte_bpe(sample, self.size, self.published, self.prefix_space)
