"""The scoring rule: each document alone, after one start token, in rolling windows, every token counted once."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..inference.capabilities import get_capabilities, has_separable_head, unwrap_adapter
from ..modeling.loss import CHUNK_LOGITS, IGNORE_INDEX
from ..preprocessing.batching import batch_by_characters
from ..preprocessing.contamination import CONTAMINATION_THRESHOLD, ContaminationEstimator, ShingleSketch
from ..preprocessing.splits import count_utf8_bytes
from ..preprocessing.tokenization import (
    MAX_ENCODED_CHARS,
    encode_in_parts,
    encode_texts,
    get_start_token_id,
    require_alphabet,
)
from ..records.schema import EvalMetrics, NgramBaseline
from ..runtime.errors import UsageError
from ..runtime.logging_utils import track_progress
from ..runtime.state_isolation import get_eval_model
from .kneser_ney import KneserNeyModel
from .statistics import compare_paired_scores, compute_bootstrap_interval

# Larger batches overflow a CPU's caches, and smaller ones leave an accelerator idle.
CPU_BATCH_TOKENS = 2048
ACCELERATOR_BATCH_TOKENS = 32768
# The overhead of one more batch equals padding of this fraction of the batch's token limit.
MAX_PADDING_FRACTION = 1 / 32
GROUP_CHARS = 2**18


class LabeledSequence(NamedTuple):
    """One document or conversation to score."""

    input_ids: np.ndarray
    # `input_ids`, with IGNORE_INDEX at the tokens that do not count. The first token never counts.
    labels: np.ndarray
    # The UTF-8 length of the text that counts.
    byte_count: int
    # That text, for the contamination check.
    texts: list[str]
    # Whether `input_ids` decode to the source text.
    is_lossless: bool = True


class EvalWindow(NamedTuple):
    # What the model reads, and the tokens that its last positions predict.
    input_ids: np.ndarray
    labels: np.ndarray
    document: int


@dataclass
class PerDocumentScores:
    """A score with each document's contribution, for paired comparisons."""

    score: EvalMetrics
    bits: np.ndarray
    sizes: np.ndarray


def iterate_rolling_windows(
    sequence: np.ndarray, labels: np.ndarray, width: int, document: int
) -> Iterator[EvalWindow]:
    """Yield lm-evaluation-harness's windows: their targets are disjoint, and the last reaches back to stay full."""
    for start in range(0, len(sequence) - 1, width):
        end = min(start + width, len(sequence) - 1)
        if ((chunk_labels := labels[start + 1 : end + 1]) != IGNORE_INDEX).any():
            yield EvalWindow(sequence[max(0, end - width) : end], chunk_labels, document)


def batch_by_length(windows: list[EvalWindow], batch_tokens: int) -> Iterator[list[EvalWindow]]:
    """Yield batches, longest first.

    A batch ends when it is full, or when padding would cost more than another batch.
    """
    batch: list[EvalWindow] = []
    padding = 0
    for window in sorted(windows, key=lambda window: -len(window.input_ids)):
        width = len((batch or [window])[0].input_ids)
        padding += width - len(window.input_ids)
        if batch and (width * (len(batch) + 1) > batch_tokens or padding > MAX_PADDING_FRACTION * batch_tokens):
            yield batch
            batch = []
            padding = 0
        batch.append(window)
    if batch:
        yield batch


class WindowScorer:
    """Computes window losses, applying the head in chunks so that the full logits are never held."""

    def __init__(self, model: PreTrainedModel, depth: int | None) -> None:
        self.model: Any = unwrap_adapter(model)
        self.options = {"use_cache": False} | ({} if depth is None else {"depth": depth})
        self.uses_hidden_states = has_separable_head(model)
        logits_per_chunk = CHUNK_LOGITS // 4 if model.device.type == "cpu" else 4 * CHUNK_LOGITS
        self.rows = max(1, logits_per_chunk // model.config.get_text_config().vocab_size)
        self.tokens = 0
        # The number of scored tokens at each depth that a routed model chose.
        self.depths: Counter[int] = Counter()

    def choose_batch_tokens(self) -> int:
        """Return the tokens per batch. It is small on a CPU, or if a non-separable head materializes all logits."""
        return (
            ACCELERATOR_BATCH_TOKENS
            if self.uses_hidden_states and self.model.device.type != "cpu"
            else CPU_BATCH_TOKENS
        )

    def compute_token_losses(self, windows: list[EvalWindow]) -> Tensor:
        """Return [scored tokens, 2] on the device: each token's loss and depth (0 unless the model is routed)."""
        # Padding on the right needs no mask: nothing that is scored comes after it.
        shape = len(windows), len(windows[0].input_ids)
        input_rows = np.zeros(shape, np.int64)
        label_rows = np.full(shape, IGNORE_INDEX, np.int64)
        for row, (input_ids, labels, _) in enumerate(windows):
            input_rows[row, : len(input_ids)] = input_ids
            label_rows[row, len(input_ids) - len(labels) : len(input_ids)] = labels
        scored_indices = np.flatnonzero(label_rows != IGNORE_INDEX)
        inputs, indices, targets = (
            torch.from_numpy(array).to(self.model.device, non_blocking=self.model.device.type == "cuda")
            for array in (input_rows, scored_indices, label_rows.flatten()[scored_indices])
        )
        output = (self.model.base_model if self.uses_hidden_states else self.model)(input_ids=inputs, **self.options)
        states = (
            output.last_hidden_state if self.uses_hidden_states else output.logits
        )  # [rows, length, width or vocabulary]
        # A PEFT prompt's virtual tokens have outputs too, before the input's.
        states = states[:, -inputs.shape[1] :]
        losses = []
        states = states.flatten(0, 1)
        for chunk, labels in zip(indices.split(self.rows), targets.split(self.rows), strict=True):
            selected = states[chunk]
            logits = self.model.get_output_embeddings()(selected) if self.uses_hidden_states else selected
            losses.append(F.cross_entropy(logits.float(), labels, reduction="none"))
        self.tokens += len(scored_indices)
        depths = getattr(output, "depths", None)
        token_depths = torch.zeros_like(indices) if depths is None else depths[:, -inputs.shape[1] :].flatten()[indices]
        return torch.stack([torch.cat(losses), token_depths.float()], 1)

    def nats(self, windows: list[EvalWindow], batch_tokens: int | None, report: Callable[[int], object]) -> np.ndarray:
        """Return each document's summed loss, with one device synchronization."""
        parts = []
        documents = []
        for batch in batch_by_length(windows, batch_tokens or self.choose_batch_tokens()):
            parts.append(self.compute_token_losses(batch))
            documents += [np.full(np.count_nonzero(window.labels != IGNORE_INDEX), window.document) for window in batch]
            report(self.tokens)
        if not parts:
            return np.zeros(0)
        losses, token_depths = torch.cat(parts).cpu().numpy().T
        self.depths.update(token_depths[token_depths > 0].astype(int).tolist())
        return np.bincount(np.concatenate(documents), losses)


def tokenize_documents(
    tokenizer: PreTrainedTokenizerFast, documents: Iterable[str], is_list: bool
) -> Iterator[list[LabeledSequence]]:
    """Yield groups of documents, each after the start token. A list's items end with that token too."""
    prefix = np.array([get_start_token_id(tokenizer)], np.int32)
    suffix = prefix if is_list else prefix[:0]
    for texts in batch_by_characters(documents, GROUP_CHARS):
        if is_list:
            require_alphabet(tokenizer, "".join(texts))
        short_ids = iter(encode_texts(tokenizer, [text for text in texts if len(text) <= MAX_ENCODED_CHARS]))
        sequences = []
        for text in texts:
            if len(text) <= MAX_ENCODED_CHARS:
                ids = next(short_ids)
                parts = [(np.array(ids, np.int32), tokenizer.decode(ids, clean_up_tokenization_spaces=False) == text)]
            else:
                parts = [(np.array(ids, np.int32), is_exact) for ids, is_exact in encode_in_parts(tokenizer, text)]
            input_ids = np.concatenate([prefix, *(ids for ids, _ in parts), suffix])
            is_lossless = all(is_exact for _, is_exact in parts)
            sequences.append(LabeledSequence(input_ids, input_ids, count_utf8_bytes(text), [text], is_lossless))
        yield sequences


@torch.no_grad()
def score_sequences(
    model: PreTrainedModel,
    groups: Iterable[list[LabeledSequence]],
    depth: int | None = None,
    context: int | None = None,
    batch_tokens: int | None = None,
    sketch: ShingleSketch | None = None,
    ngram: KneserNeyModel | None = None,
) -> PerDocumentScores:
    """Score the labels of each sequence in `groups`.

    Args:
        depth: The recursion depth of a looped or routed model.
        context: The window length. The default is the model's context.
        batch_tokens: The tokens in one forward pass.
        sketch: The model's training text, to measure contamination.
        ngram: A baseline over the same token ids.
    """
    max_length = get_capabilities(model).max_length
    if context is not None and not 1 <= context <= max_length:
        raise UsageError(f"context must be from 1 to {max_length} tokens, got {context}")
    context = context or max_length
    scorer = WindowScorer(get_eval_model(model), depth)
    contamination = ContaminationEstimator(sketch)
    lossy_count = 0
    byte_counts = []
    model_nats = []
    ngram_nats = []
    with track_progress("Scoring", "tokens") as report:
        for sequences in groups:
            contamination.add(text for sequence in sequences for text in sequence.texts)
            windows = []
            for index, sequence in enumerate(sequences):
                windows += iterate_rolling_windows(sequence.input_ids, sequence.labels, context, index)
            nats = scorer.nats(windows, batch_tokens, report)
            model_nats.append(np.pad(nats, (0, len(sequences) - len(nats))))
            byte_counts += [sequence.byte_count for sequence in sequences]
            lossy_count += sum(not sequence.is_lossless for sequence in sequences)
            if ngram:
                is_target = np.concatenate([sequence.labels != IGNORE_INDEX for sequence in sequences])
                ngram_nats.append(ngram.nats([sequence.input_ids for sequence in sequences], is_target))
    if not scorer.tokens:
        raise UsageError("There is no text to score")
    baseline = (np.concatenate(ngram_nats), ngram.counted_share) if ngram else None
    scored = summarize_scores(
        scorer, np.concatenate(model_nats), np.array(byte_counts), context, contamination, baseline
    )
    scored.score.lossy_tokenizer = lossy_count > 0
    scored.score.lossy_documents = lossy_count
    return scored


def summarize_scores(
    scorer: WindowScorer,
    nats: np.ndarray,
    sizes: np.ndarray,
    context: int,
    contamination: ContaminationEstimator,
    baseline: tuple[np.ndarray, float] | None,
) -> PerDocumentScores:
    """Build the metrics from each document's loss and size.

    `baseline` is the 5-gram's per-document losses and the fraction of the training tokens that it counted.
    """
    bits = nats / math.log(2)
    mean = float(nats.sum()) / scorer.tokens
    byte_count = int(sizes.sum())
    score = EvalMetrics(
        nats_per_token=mean,
        perplexity=math.inf if mean > 700 else math.exp(mean),
        bits_per_byte=float(bits.sum()) / byte_count,
        tokens=scorer.tokens,
        bytes=byte_count,
        documents=len(bits),
        context=context,
        seen_share=contamination.share,
        seen=(contamination.share or 0) > CONTAMINATION_THRESHOLD,
        interval=compute_bootstrap_interval(bits, sizes),
    )
    if baseline:
        ngram_bits = baseline[0] / math.log(2)
        score.baseline = NgramBaseline(
            float(ngram_bits.sum()) / byte_count, baseline[1], compare_paired_scores(bits, ngram_bits, sizes)
        )
    if scorer.depths:
        score.mean_depth = sum(depth * tokens for depth, tokens in scorer.depths.items()) / scorer.tokens
        score.depth_shares = {str(depth): tokens / scorer.tokens for depth, tokens in sorted(scorer.depths.items())}
    return PerDocumentScores(score, bits, sizes)


def score_each_document(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, documents: Iterable[str], **options: Any
) -> PerDocumentScores:
    """Score `documents`, and keep the per-document losses. `options` are those of `score_sequences`."""
    return score_sequences(model, tokenize_documents(tokenizer, documents, get_capabilities(model).is_list), **options)


def score_documents(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, documents: Iterable[str], **options: Any
) -> EvalMetrics:
    """Score `documents`. `options` are those of `score_sequences`."""
    return score_each_document(model, tokenizer, documents, **options).score
