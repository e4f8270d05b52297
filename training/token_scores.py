"""A linear classifier over a text's tokens, fitted in closed form and folded into a table of the model.

A small language model knows too little to learn topics from a few hundred examples. Ridge regression over two fixed
features of each token does better there: its character n-grams, and its latent semantic analysis (LSA) vector from the
base model's training text. Validation examples decide how much each of the two classifiers counts.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import optimize, sparse, special
from scipy.sparse.linalg import LinearOperator, cg
from transformers import PreTrainedTokenizerFast

from ..inference.detokenizer import get_token_bytes
from .cooccurrence_init import MAX_COUNTED_TOKENS, factorize_matrix

NGRAM_LENGTHS = range(2, 6)
LSA_DIMENSIONS = 200
LSA_PASSAGE_TOKENS = 512
RIDGE_PENALTY = 2.0
MAX_EXAMPLES = 50_000
MAX_ITERATIONS = 100
# The weights of the network's logits and of the regression's scores before validation, and the standard deviation of
# their logarithms.
PRIOR_WEIGHTS = (0.4, 10.0)
PRIOR_STD = 0.4


class LinearClassifier(NamedTuple):
    table: np.ndarray  # [vocab_size, labels]
    bias: np.ndarray  # [labels]

    def compute_scores(self, sequences: list[list[int]]) -> np.ndarray:
        return build_bags(sequences, len(self.table)) @ self.table + self.bias


def count_occurrences(sequences: Any, column_count: int) -> sparse.csr_array:
    rows = np.repeat(np.arange(len(sequences)), [len(sequence) for sequence in sequences])
    entries = (np.ones(len(rows), np.float32), (rows, np.concatenate(sequences)))
    return sparse.csr_array(entries, shape=(len(sequences), column_count))


def scale_rows(matrix: Any, factors: np.ndarray) -> Any:
    return sparse.diags_array(factors.astype(np.float32)) @ matrix


def build_bags(sequences: list[list[int]], vocab_size: int) -> sparse.csr_array:
    """Return token counts [texts, vocab_size] over the square root of each text's length, as the model pools them."""
    counts = count_occurrences(sequences, vocab_size)
    return scale_rows(counts, counts.sum(1) ** -0.5)


def compute_idf(counts: Any) -> np.ndarray:
    return np.log((1 + counts.shape[0]) / (1 + (counts > 0).sum(0)))


def normalize_rows(matrix: Any) -> Any:
    return scale_rows(matrix, 1 / np.sqrt((matrix * matrix).sum(1)).clip(min=1e-9))


def build_ngram_features(tokens: list[str]) -> sparse.csr_array:
    """Return the TF-IDF [tokens, n-grams] of each token's character n-grams, and of the whole token."""
    columns: dict[object, int] = {}
    sequences = []
    for index, token in enumerate(tokens):
        ngrams = [token[start : start + length] for length in NGRAM_LENGTHS for start in range(len(token) - length + 1)]
        sequences.append([columns.setdefault(key, len(columns)) for key in (index, *ngrams)])
    counts = count_occurrences(sequences, len(columns))
    return normalize_rows(counts @ sparse.diags_array(1 + compute_idf(counts)))


def build_lsa_features(corpus_tokens: np.ndarray, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each token's LSA vector [vocab_size, LSA_DIMENSIONS] and its IDF, over passages of the corpus."""
    passage_count = min(len(corpus_tokens), MAX_COUNTED_TOKENS) // LSA_PASSAGE_TOKENS
    passages = np.asarray(corpus_tokens[: passage_count * LSA_PASSAGE_TOKENS]).reshape(passage_count, -1)
    counts = count_occurrences(passages, vocab_size)
    idf = compute_idf(counts)
    matrix = normalize_rows(counts.log1p() @ sparse.diags_array(idf)).astype(np.float32)  # pyright: ignore[reportAttributeAccessIssue]
    start = torch.randn(vocab_size, LSA_DIMENSIONS, generator=torch.Generator().manual_seed(0))
    return normalize_rows(factorize_matrix(matrix, start)[1].numpy()), idf


def build_token_features(
    tokenizer: PreTrainedTokenizerFast, bags: sparse.csr_array, corpus_tokens: np.ndarray | None
) -> list[Any]:
    """Return matrices [vocab_size, features], scaled so that the texts vary equally in each, and by 1 in all."""
    vocab_size = bags.shape[1]  # pyright: ignore[reportOptionalSubscript]
    backend = tokenizer.backend_tokenizer
    tokens = [get_token_bytes(backend, token_id).decode(errors="ignore").casefold() for token_id in range(vocab_size)]
    matrices: list[Any] = [build_ngram_features(tokens)]
    corpus_idf = task_idf = 1 + compute_idf(bags)
    if corpus_tokens is not None and len(corpus_tokens) >= LSA_DIMENSIONS * LSA_PASSAGE_TOKENS:
        vectors, corpus_idf = build_lsa_features(corpus_tokens, vocab_size)
        matrices.append(vectors)
    # A token that is long and rare says most about a topic.
    weights = np.sqrt(np.array([max(1, len(token.strip())) for token in tokens]) * task_idf * corpus_idf)
    scaled_matrices = []
    for matrix in matrices:
        weighted = scale_rows(matrix, weights)
        features = bags @ weighted
        variance = (features * features).sum(1).mean() - np.square(features.mean(0)).sum()
        scaled_matrices.append(weighted / np.sqrt(max(variance, 1e-9) * len(matrices)))
    return scaled_matrices


def fit_linear_classifier(
    tokenizer: PreTrainedTokenizerFast,
    sequences: list[list[int]],
    label_ids: np.ndarray,
    shape: tuple[int, int],
    corpus_tokens: np.ndarray | None,
) -> LinearClassifier:
    """Fit ridge regression in its dual form, by conjugate gradients. `shape` is the table's."""
    vocab_size, label_count = shape
    stride = -(-len(sequences) // MAX_EXAMPLES)
    bags = build_bags(sequences[::stride], vocab_size)
    matrices = build_token_features(tokenizer, bags, corpus_tokens)
    one_hot = np.eye(label_count)[label_ids[::stride]]
    # Rare classes get larger targets, since regression would otherwise seldom predict them.
    targets = one_hot / np.sqrt(label_count * one_hot.mean(0).clip(min=1e-9))

    def compute_table(coefficients: np.ndarray) -> np.ndarray:
        token_sums = bags.T @ (coefficients - coefficients.mean(0))
        return sum((matrix @ (matrix.T @ token_sums) for matrix in matrices), np.zeros(shape))

    def apply_kernel(flat_coefficients: np.ndarray) -> np.ndarray:
        coefficients = flat_coefficients.reshape(targets.shape)
        scores = bags @ compute_table(coefficients)
        return (scores - scores.mean(0) + RIDGE_PENALTY * coefficients).ravel()

    kernel = LinearOperator((targets.size, targets.size), apply_kernel, dtype=np.float64)  # pyright: ignore[reportCallIssue]
    solution, _ = cg(kernel, (targets - targets.mean(0)).ravel(), rtol=1e-3, maxiter=MAX_ITERATIONS)
    table = compute_table(solution.reshape(targets.shape))
    return LinearClassifier(table, targets.mean(0) - (bags @ table).mean(0))


def fit_mixture_weights(network_scores: np.ndarray, linear_scores: np.ndarray, label_ids: np.ndarray) -> np.ndarray:
    """Return the weights of the two classifiers' scores [examples, labels] that best predict `label_ids`."""

    def compute_loss(changes: np.ndarray) -> float:
        network_weight, linear_weight = np.exp(PRIOR_STD * changes) * PRIOR_WEIGHTS
        logprobs = special.log_softmax(network_weight * network_scores + linear_weight * linear_scores, axis=1)
        return np.square(changes).sum() / 2 - logprobs[np.arange(len(label_ids)), label_ids].sum()

    changes = optimize.minimize(compute_loss, np.zeros(2), bounds=[(-10, 10)] * 2).x
    return np.exp(PRIOR_STD * changes) * PRIOR_WEIGHTS


@torch.no_grad()
def fold_into_model(model: Any, linear: LinearClassifier, weights: np.ndarray) -> None:
    network_weight, linear_weight = weights.tolist()
    model.score.weight *= network_weight
    model.score.bias.copy_(network_weight * model.score.bias.cpu() + linear_weight * torch.from_numpy(linear.bias))
    model.token_scores.weight.copy_(linear_weight * torch.from_numpy(linear.table))
