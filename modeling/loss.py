"""Next-token loss, and the route by which an auxiliary loss reaches trainers that compute their own."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .linear import get_compute_dtype

IGNORE_INDEX = -100
CHUNK_LOGITS = 2**24
# A sum of more terms than this would lose too much to rounding in bf16.
BF16_CHUNKS = 8
SAMPLED_CHUNK_TOKENS = 1024
MIN_SAMPLED_VOCABULARY = 2048
# A sampled softmax draws this fraction of the vocabulary, and at least this many tokens.
NEGATIVE_DIVISOR = 16
MIN_NEGATIVES = 256
TINY = torch.finfo(torch.float32).tiny
# Its reciprocal stays finite under fp16 loss scaling.
MIN_DIVISOR = 1e-20


def shift_labels_left(labels: Tensor, real: Tensor) -> Tensor:
    """Return the label that each position predicts. Padding neither predicts nor is predicted."""
    following = F.pad(labels.masked_fill(~real, IGNORE_INDEX)[:, 1:], (0, 1), value=IGNORE_INDEX)
    return following.masked_fill(~real, IGNORE_INDEX)


def sum_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), ignore_index=IGNORE_INDEX, reduction="sum")


def get_chunk_size(tokens: int, vocabulary: int, dtype: torch.dtype, device: torch.device) -> int:
    """Return the number of tokens whose logits are held at once. An accelerator needs large chunks to stay busy."""
    rows = min(1024, CHUNK_LOGITS // vocabulary) if device.type == "cpu" else 16 * CHUNK_LOGITS // vocabulary
    min_rows = -(-tokens // BF16_CHUNKS) if dtype == torch.bfloat16 else 1
    return max(1, min_rows, min(rows, tokens))


class ChunkedLinearCrossEntropy(torch.autograd.Function):
    """Summed cross-entropy of `hidden_states @ weight.T`.

    Each chunk of logits yields its gradients and is then freed. `copied` [tokens], if given, is added to each
    target's probability before the logarithm, and `logit_offsets` [vocabulary] to the logits.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: Tensor,
        weight: Tensor,
        copied: Tensor | None,
        logit_offsets: Tensor | None,
        targets: Tensor,
        dtype: torch.dtype,
    ) -> Tensor:
        # A zeroed state adds nothing to the head's gradient, so ignored tokens need no change of shape.
        loss_mask, targets = targets[:, None] != IGNORE_INDEX, targets[:, None].clamp(min=0)  # Each [tokens, 1]
        states = hidden_states.to(dtype) * loss_mask.to(dtype)
        vocabulary = len(weight)
        # Matrix kernels are far slower on a size such as 50,257 than on the next multiple of 64.
        head = F.pad(weight.to(dtype), (0, 0, 0, -vocabulary % 64))
        # fp16 has neither the range for small probabilities nor that for long sums.
        accumulation_dtype = torch.float32 if dtype == torch.float16 else dtype
        rows = get_chunk_size(len(states), vocabulary, dtype, states.device)
        weight_grad = torch.zeros_like(head, dtype=accumulation_dtype) if ctx.needs_input_grad[1] else None
        state_grads = []
        target_probs = []
        for start in range(0, len(states), rows):
            chunk = states[start : start + rows]
            chunk_targets = targets[start : start + rows]
            probs = (chunk @ head.T).to(accumulation_dtype)
            if logit_offsets is not None:
                probs[:, :vocabulary] += logit_offsets
            probs[:, vocabulary:].fill_(-torch.inf)
            torch.softmax(probs, -1, out=probs)
            # On a CPU, gather and scatter would copy all of a bf16 chunk to fp32.
            indices = (torch.arange(len(probs), device=probs.device)[:, None], chunk_targets)
            target_probs.append(probs[indices])
            logit_grads = probs.index_put_(indices, target_probs[-1] - 1).to(dtype)
            state_grad = logit_grads @ head
            if copied is not None:
                # The softmax gets its share of the gradient. Scaling the narrow factors spares a pass over the logits.
                own = target_probs[-1].float() + TINY
                share = (own / (own + copied[start : start + rows, None])).to(dtype)
                state_grad *= share
                chunk = chunk * share
            state_grads.append(state_grad)
            if weight_grad is not None and accumulation_dtype == dtype:
                weight_grad.addmm_(logit_grads.T, chunk)
            elif weight_grad is not None:
                weight_grad += logit_grads.T @ chunk
            del probs, logit_grads
        hidden_grad = torch.cat(state_grads) * loss_mask.to(dtype)
        selected = torch.cat(target_probs).float()
        copied_grad = None
        if copied is not None:
            selected = selected + copied[:, None]
            copied_grad = (loss_mask / -selected.clamp(min=MIN_DIVISOR))[:, 0]
        ctx.save_for_backward(hidden_grad, None if weight_grad is None else weight_grad[:vocabulary], copied_grad)
        # Past 87 nats a probability underflows. Use the expected logit minus the target's: the loss minus the entropy.
        logit_gap = (states * hidden_grad).sum(1, keepdim=True).float()
        losses = torch.where(selected < TINY, logit_gap, -selected.log())
        return (losses * loss_mask).sum()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        scaled = (
            None if grad is None else grad.to(torch.float32, copy=True).mul_(grads[0]) for grad in ctx.saved_tensors
        )
        return *scaled, None, None, None


def compute_sampled_cross_entropy(
    weight: Tensor, hidden_states: Tensor, targets: Tensor, copied: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Estimate the summed loss with a sampled softmax.

    Each chunk's softmax covers its own targets and a uniform sample of the other tokens, which is weighted to stand for
    all of them.
    """
    vocabulary = len(weight)
    total: Any = hidden_states.new_zeros((), dtype=torch.float32)
    for start in range(0, max(1, len(targets)), SAMPLED_CHUNK_TOKENS):
        chunk = slice(start, start + SAMPLED_CHUNK_TOKENS)
        target_ids, columns = targets[chunk].clamp(min=0).unique(return_inverse=True)
        negative_count = max(MIN_NEGATIVES, vocabulary // NEGATIVE_DIVISOR)
        negative_count += -(len(target_ids) + negative_count) % 64
        priorities = torch.rand(vocabulary).index_fill(0, target_ids, -1)
        candidates = torch.cat([target_ids, priorities.topk(negative_count).indices])
        offsets = torch.zeros(len(candidates))
        offsets[len(target_ids) :] = math.log((vocabulary - len(target_ids)) / negative_count)
        total = total + ChunkedLinearCrossEntropy.apply(
            hidden_states[chunk],
            F.embedding(candidates, weight),
            None if copied is None else copied[chunk],
            offsets,
            columns.masked_fill(targets[chunk] == IGNORE_INDEX, IGNORE_INDEX),
            dtype,
        )
    return total


def compute_linear_cross_entropy(
    head: nn.Module, hidden_states: Tensor, targets: Tensor, copied: Tensor | None = None, is_sampled: bool = False
) -> Tensor:
    """Return the summed loss of `head(hidden_states)`, without holding all the logits of a large vocabulary.

    `copied`, shaped like `targets`, is added to each target's probability. `is_sampled` allows a cheaper estimate.
    """
    hidden_states = hidden_states.flatten(0, -2)
    targets = targets.flatten()
    copied = None if copied is None else copied.flatten()
    if not isinstance(head, nn.Linear) or head.bias is not None:
        if copied is None:
            return sum_cross_entropy(head(hidden_states), targets)
        losses = F.cross_entropy(head(hidden_states).float(), targets, ignore_index=IGNORE_INDEX, reduction="none")
        return -(torch.logaddexp(-losses, copied.clamp(min=MIN_DIVISOR).log()) * (targets != IGNORE_INDEX)).sum()
    dtype = get_compute_dtype(hidden_states)
    with torch.autocast(hidden_states.device.type, enabled=False):
        if is_sampled and hidden_states.is_cpu and len(head.weight) >= MIN_SAMPLED_VOCABULARY:
            return compute_sampled_cross_entropy(head.weight, hidden_states, targets, copied, dtype)
        total: Any = ChunkedLinearCrossEntropy.apply(hidden_states, head.weight, copied, None, targets, dtype)
    return total


class AddAuxiliaryLoss(torch.autograd.Function):
    """Returns `hidden_states` unchanged, and adds the gradient of `loss` to any backward pass through it.

    The caller's loss has an unknown scale, from gradient accumulation and fp16 loss scaling. A cross-entropy's gradient
    at one token has about the norm of a row of the head, `row_norm`, from which that scale is estimated.
    """

    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, loss: Tensor, row_norm: Tensor) -> Tensor:
        ctx.save_for_backward(row_norm)
        return hidden_states.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        return grads[0], grads[0].float().norm(dim=-1).sum() / ctx.saved_tensors[0], None
