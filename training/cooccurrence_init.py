"""Initial embeddings from token co-occurrence counts, which gradient descent would take minutes to find."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy import sparse
from torch import Tensor

MAX_COUNTED_TOKENS = 4_000_000
# Large embeddings keep their pattern through the first steps; a small final norm keeps the logits moderate.
EMBEDDING_INIT_STD = 0.3
MAX_LOGIT = 10.0


def compute_associations(tokens: np.ndarray, counts: np.ndarray) -> sparse.csr_array:
    """Return log(1 + observed / expected) for each token pair. An unseen pair is zero, so the matrix is sparse."""
    pairs = sparse.csr_array((np.ones(len(tokens) - 1, np.float32), (tokens[:-1], tokens[1:])), (len(counts),) * 2)
    pairs = pairs.tocoo()
    expected_counts = counts[pairs.row] / len(tokens) * counts[pairs.col]
    # Common tokens weigh a little more, since their counts have the least noise.
    pairs.data = (np.log1p(pairs.data / (expected_counts + 0.5)) * expected_counts**0.15).astype(np.float32)
    return pairs.tocsr()


def flatten_spectrum(matrix: Tensor, power: float) -> Tensor:
    """Raise the singular values to `power`. Unlike an SVD's factors, the result has no arbitrary signs."""
    values, vectors = torch.linalg.eigh((matrix.T @ matrix).double())
    scales = values.clamp(min=1e-6 * float(values[-1])) ** ((power - 1) / 2)
    return matrix @ (vectors * scales @ vectors.T).float()


def factorize_matrix(matrix: sparse.csr_array, right: Tensor) -> tuple[Tensor, Tensor]:
    """Return factors with `left @ right.T` near `matrix`, by power iteration from a random `right`."""
    left = right
    for power in (0, 0.5):
        left = flatten_spectrum(torch.from_numpy(matrix @ flatten_spectrum(right, 0).numpy()), power)
        right = torch.from_numpy(matrix.T @ flatten_spectrum(left, 0).numpy())
    return left, flatten_spectrum(right, 0.5)


@torch.no_grad()
def initialize_embeddings(model: Any, tokens: np.ndarray, seed: int) -> None:
    inputs = model.get_input_embeddings().weight
    head = model.get_output_embeddings().weight
    vocab_size, hidden_size = inputs.shape
    generator = torch.Generator().manual_seed(seed)
    tokens = np.asarray(tokens[:MAX_COUNTED_TOKENS])
    counts = np.bincount(tokens, minlength=vocab_size)
    matrix = compute_associations(tokens, counts)
    seen = torch.from_numpy(counts > 0)
    initial_factor = torch.randn(vocab_size, hidden_size, generator=generator)

    def fill(weight: Tensor, factor: Tensor) -> None:
        weight[seen] = F.layer_norm(factor[seen] - factor[seen].mean(0), (hidden_size,), eps=1e-12) * EMBEDDING_INIT_STD

    if head is inputs:
        # One row serves as input and as output, so it describes what comes before and after alike.
        fill(inputs, factorize_matrix(sparse.csr_array(sparse.vstack([matrix, matrix.T])), initial_factor)[1])
    else:
        for weight, factor in zip((inputs, head), factorize_matrix(matrix, initial_factor), strict=True):
            fill(weight, factor)
    model.model.norm.weight.fill_(MAX_LOGIT / EMBEDDING_INIT_STD / hidden_size)
