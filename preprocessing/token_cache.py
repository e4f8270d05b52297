"""Text is tokenized once, into a memory-mapped cache keyed on the data, the settings and the tokenizer."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock
from transformers import PreTrainedTokenizerFast

from ..runtime.atomic_io import get_cache_directory, translate_write_errors
from ..runtime.dataclass_utils import from_json
from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info, track_progress
from ..runtime.temporary import create_private_directory
from .chat_dataset_builder import PLAIN_TEXT_HINT, ChatDatasetBuilder
from .chat_rendering import RenderedChat
from .chat_template import ChatTemplateEncoder
from .config import PREPARATION_VERSION, DataConfig
from .contamination import ShingleSketch, read_sketch
from .dataset_builder import DatasetReport, TextDatasetBuilder
from .downloads import hash_file
from .reader import DatasetReader
from .sources import Source
from .splits import count_utf8_bytes
from .tokenization import encode_texts, get_eos_token_id, get_start_token_id
from .tokenizer_training import TokenizerSpec

# Raise this whenever the same input would be stored differently.
CACHE_VERSION = 2
MANIFEST = "manifest.json"
TARGETS = "targets.bin"
BOUNDS = "bounds.npy"


@dataclass
class TokenFileInfo:
    dtype: str
    separator: int
    # A hash of the tokens and the held-out text.
    fingerprint: str
    documents: int
    tokens: int
    bytes: int


@dataclass
class CacheManifest:
    facts: TokenFileInfo
    survey: DatasetReport
    # The digest of every other file, by name.
    digests: dict[str, str]


class TokenizedCorpus:
    """Prepared data. `tokens` is every training document, each after the separator."""

    def __init__(self, directory: Path, manifest: CacheManifest) -> None:
        self.directory = directory
        self.token_info = manifest.facts
        self.survey = manifest.survey
        self.tokens = np.memmap(directory / "train.bin", dtype=self.token_info.dtype, mode="r")
        self.separator = self.token_info.separator
        # Conversations have no separator, and only their replies are learned.
        self.is_chat = TARGETS in manifest.digests
        self.is_target = np.memmap(directory / TARGETS, dtype=bool, mode="r") if self.is_chat else None

    def load_tokenizer(self) -> PreTrainedTokenizerFast:
        return PreTrainedTokenizerFast.from_pretrained(self.directory)

    def texts(self, split: str) -> list[str]:
        """Return the documents of "validation" or "test", in random order."""
        return json.loads((self.directory / f"{split}.json").read_text(encoding="utf-8"))

    def chats(self, split: str) -> list[RenderedChat]:
        """Return the held-out conversations of "validation" or "test"."""
        return from_json(list[RenderedChat], json.loads((self.directory / f"{split}.chats.json").read_bytes()))

    def sketch(self) -> ShingleSketch:
        sketch = read_sketch(self.directory)
        assert sketch is not None, "the manifest lists it"
        return sketch

    def chunks(self, overlap: int = 0, size: int = 2**22) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the tokens in chunks, each with its start offset and with `overlap` tokens of the next."""
        for start in range(0, len(self.tokens), size):
            yield start, np.asarray(self.tokens[start : start + size + overlap])

    @cached_property
    def bounds(self) -> np.ndarray:
        """The offset of each document's separator, followed by the token count."""
        if self.is_chat:
            return np.load(self.directory / BOUNDS)
        separator_offsets = (np.flatnonzero(chunk == self.separator) + start for start, chunk in self.chunks())
        return np.concatenate([*separator_offsets, [len(self.tokens)]])


def open_corpus(directory: Path) -> TokenizedCorpus | None:
    """Open a cached corpus, or return None if it is missing or damaged. Nothing is written, so the cache may be
    read-only.
    """
    try:
        manifest = from_json(CacheManifest, json.loads((directory / MANIFEST).read_bytes()))
        is_intact = all(hash_file(directory / name) == digest for name, digest in manifest.digests.items())
        return TokenizedCorpus(directory, manifest) if is_intact else None
    except (OSError, ValueError):
        return None


def find_corpus(fingerprint: str) -> TokenizedCorpus | None:
    """Return the cached data of the run whose record has this fingerprint."""
    for path in (get_cache_directory() / "tokens").glob(f"*/{MANIFEST}"):
        if (
            os.access(path, os.R_OK)
            and fingerprint.encode() in path.read_bytes()
            and (corpus := open_corpus(path.parent))
        ):
            return corpus
    return None


def encode_groups(
    batches: Iterable[list[str]], tokenizer: PreTrainedTokenizerFast
) -> Iterator[tuple[list[str], list[list[int]]]]:
    """Encode each batch on a thread.

    The tokenizer releases the GIL, so the next batch is read and filtered meanwhile.
    """
    with ThreadPoolExecutor(1) as executor:
        pending = None
        for batch in batches:
            submitted = batch, executor.submit(encode_texts, tokenizer, batch)
            if pending:
                yield pending[0], pending[1].result()
            pending = submitted
        if pending:
            yield pending[0], pending[1].result()


def choose_token_dtype(tokenizer: PreTrainedTokenizerFast) -> np.dtype:
    return np.dtype(np.uint16 if len(tokenizer) <= 2**16 else np.uint32)


def write_tokens(
    path: Path, batches: Iterable[list[str]], tokenizer: PreTrainedTokenizerFast, limit: int | None
) -> TokenFileInfo:
    dtype = choose_token_dtype(tokenizer)
    separator = get_start_token_id(tokenizer)
    # A model with separate start and end tokens needs both to learn where to stop.
    eos_token_id = get_eos_token_id(tokenizer)
    suffix = [] if eos_token_id is None or eos_token_id == separator else [eos_token_id]
    digest = xxhash.xxh3_128()
    document_count = 0
    token_count = 0
    byte_count = 0
    with path.open("wb") as file, track_progress("Tokenizing", "tokens", limit) as report:
        for texts, encoded_texts in encode_groups(batches, tokenizer):
            parts: list[list[int]] = []
            for text, ids in zip(texts, encoded_texts, strict=True):
                if limit and token_count >= limit:
                    break
                parts += ([separator], ids, suffix)
                document_count = document_count + 1
                token_count = token_count + 1 + len(ids) + len(suffix)
                byte_count = byte_count + count_utf8_bytes(text)
            block = np.fromiter(chain.from_iterable(parts), dtype).tobytes()
            file.write(block)
            digest.update(block)
            report(token_count)
            if limit and token_count >= limit:
                break
    return TokenFileInfo(dtype.name, separator, digest.hexdigest(), document_count, token_count, byte_count)


def write_chats(
    directory: Path, batches: Iterable[list[RenderedChat]], chat_encoder: ChatTemplateEncoder, limit: int | None
) -> TokenFileInfo:
    dtype = choose_token_dtype(chat_encoder.tokenizer)
    digest = xxhash.xxh3_128()
    bounds = [0]
    byte_count = 0
    with (directory / "train.bin").open("wb") as token_file, (directory / TARGETS).open("wb") as target_file:
        for chat, tokenized_chat in (
            pair for batch in batches for pair in zip(batch, chat_encoder.encode(batch), strict=True)
        ):
            if limit and bounds[-1] >= limit:
                break
            for file, block in (
                (token_file, tokenized_chat.ids.astype(dtype).tobytes()),
                (target_file, tokenized_chat.is_target.tobytes()),
            ):
                file.write(block)
                digest.update(block)
            bounds.append(bounds[-1] + len(tokenized_chat.ids))
            byte_count += count_utf8_bytes(chat.text)
    np.save(directory / BOUNDS, bounds)
    return TokenFileInfo(
        dtype.name,
        get_start_token_id(chat_encoder.tokenizer),
        digest.hexdigest(),
        len(bounds) - 1,
        bounds[-1],
        byte_count,
    )


def build_from_chats(
    directory: Path, reader: DatasetReader, settings: DataConfig, tokenizer_spec: TokenizerSpec
) -> None:
    builder = ChatDatasetBuilder(reader, settings)
    tokenizer = tokenizer_spec.make(builder.sample, ())
    report = builder.survey
    tokenizer.save_pretrained(directory)
    chat_encoder = ChatTemplateEncoder(tokenizer)
    if chat_encoder.end is None:
        raise UsageError(
            f"The model's chat template ends a reply with no token of its own, so {PLAIN_TEXT_HINT} instead"
        )
    info = write_chats(directory, builder.training(chat_encoder), chat_encoder, settings.max_tokens)
    replies = []
    for split, size in (("validation", report.validation), ("test", report.test)):
        chats = builder.held_out(chat_encoder, split)
        (directory / f"{split}.chats.json").write_text(json.dumps([*map(asdict, chats)]), encoding="utf-8")
        replies.append(["\n\n".join(chat.get_reply_texts()) for chat in chats])
        for text in replies[-1]:
            size.add(text)
    write_manifest(directory, info, report, builder.sketch(), *replies)


def build_corpus(
    directory: Path, reader: DatasetReader, settings: DataConfig, tokenizer_spec: TokenizerSpec, version: int
) -> None:
    log_info("Reading the data")
    if tokenizer_spec.kind == "chat":
        return build_from_chats(directory, reader, settings, tokenizer_spec)
    builder = TextDatasetBuilder(reader, settings, tokenizer_spec.is_list, version)
    builder.require_minimum_size()
    splits = builder.splits
    if not splits.sample:
        raise UsageError("The data repeats itself so much that nothing is left to train on beside the held-out text")
    tokenizer = tokenizer_spec.make(splits.sample, builder.documents())
    tokenizer.save_pretrained(directory)
    info = write_tokens(directory / "train.bin", builder.training(), tokenizer, settings.max_tokens)
    write_manifest(directory, info, builder.survey, builder.sketch(), splits.validation, splits.test)


def write_manifest(
    directory: Path,
    info: TokenFileInfo,
    report: DatasetReport,
    sketch: ShingleSketch,
    validation: list[str],
    test: list[str],
) -> None:
    """Write the held-out text and the sketch, and last the manifest."""
    for name, texts in (("validation", validation), ("test", test)):
        (directory / f"{name}.json").write_text(json.dumps(texts, ensure_ascii=False), encoding="utf-8")
    report.training.documents = info.documents
    report.training.bytes = info.bytes
    sketch.save(directory)
    info.fingerprint = xxhash.xxh3_128_hexdigest(json.dumps([info.fingerprint, validation, test]).encode())
    digests = {path.name: hash_file(path) for path in directory.iterdir() if path.is_file()}
    (directory / MANIFEST).write_text(json.dumps(asdict(CacheManifest(info, report, digests))), encoding="utf-8")


def build_or_load_corpus(
    sources: list[Source], settings: DataConfig, plan: TokenizerSpec, version: int = PREPARATION_VERSION
) -> TokenizedCorpus:
    """Return the cached corpus, building it if needed. Processes that share a cache wait for the one that builds it."""
    with DatasetReader(sources, plan.is_list, version) as reader:
        values = [getattr(settings, field.name) for field in fields(DataConfig)]
        identity = json.dumps([CACHE_VERSION, version, reader.identity(), values, plan.identity()])
        directory = get_cache_directory() / "tokens" / xxhash.xxh3_128_hexdigest(identity.encode())
        if corpus := open_corpus(directory):
            return corpus
        with translate_write_errors(get_cache_directory(), "SLMZOO_CACHE names another directory for the cache"):
            directory.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(directory.with_suffix(".lock")):
                return open_corpus(directory) or rebuild_corpus(directory, reader, settings, plan, version)


def rebuild_corpus(
    directory: Path, reader: DatasetReader, settings: DataConfig, tokenizer_spec: TokenizerSpec, version: int
) -> TokenizedCorpus:
    if directory.exists():
        log_info("The cached tokens are damaged, so they are rebuilt.")
    shutil.rmtree(directory, ignore_errors=True)
    with create_private_directory(directory.parent) as temporary_directory:
        staging_directory = temporary_directory / "corpus"
        staging_directory.mkdir(mode=0o700)
        build_corpus(staging_directory, reader, settings, tokenizer_spec, version)
        os.replace(staging_directory, directory)
    return TokenizedCorpus(directory, from_json(CacheManifest, json.loads((directory / MANIFEST).read_bytes())))
