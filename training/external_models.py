"""The loss and attention of a model from outside the zoo."""

from torch import Tensor, nn
from transformers import PreTrainedModel

from ..modeling.loss import IGNORE_INDEX, compute_linear_cross_entropy, sum_cross_entropy
from .dataset import Batch

# These give the attention function nothing but a mask, a scale and a dropout.
STANDARD_ATTENTION_TYPES = ("llama", "gpt2", "qwen2", "qwen3", "mistral")


def supports_chunked_attention(model: PreTrainedModel) -> bool:
    return model.config.model_type in STANDARD_ATTENTION_TYPES and model.config._attn_implementation == "sdpa"


def compute_summed_loss(model: nn.Module, head: nn.Module | None, batch: Batch) -> Tensor:
    """Return the summed loss of `batch`. With `head`, the full logits are never held."""
    inputs = {name: value for name, value in batch.items() if name != "shift_labels"}
    targets = batch["shift_labels"]
    if head is None:
        return sum_cross_entropy(model(**inputs, use_cache=False).logits, targets)
    states = model(**inputs, use_cache=False, output_hidden_states=True, logits_to_keep=1).hidden_states[-1]
    if states.is_cpu:  # On an accelerator, boolean indexing would force a device synchronization.
        states = states[targets != IGNORE_INDEX]
        targets = targets[targets != IGNORE_INDEX]
    return compute_linear_cross_entropy(head, states, targets)
