"""What a loaded model can do: the one place that inspects a model's class and optional config fields."""

import inspect
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ..preprocessing.text_mode import get_text_mode
from ..runtime.state_isolation import get_eval_model

# lm-evaluation-harness's choice for a model that states no limit.
DEFAULT_CONTEXT_LENGTH = 2048
PROBE_LENGTH = 8


@dataclass(frozen=True)
class ModelCapabilities:
    """A plugin declares these in its config, as the zoo's own architectures do."""

    # Whether the model has `ZooForCausalLM`'s interface, from this package or from a checkpoint's copy of it.
    is_zoo_model: bool
    # Whether it gives one label for each text.
    is_classifier: bool
    is_list: bool
    has_attention: bool
    # Whether the model chooses its own depth.
    is_routed: bool
    # The maximum recursion depth of a looped or routed model.
    max_depth: int | None
    # Whether packed documents must never attend to each other.
    isolates_documents: bool
    attention_window: int | None
    # The positions that a PEFT prompt or prefix takes before the input.
    virtual_token_count: int
    # The maximum number of input tokens.
    max_length: int
    # None unless the model runs in ONNX Runtime.
    onnx_precision: str | None


def get_context_length(config: PreTrainedConfig) -> int:
    return getattr(config.get_text_config(), "max_position_embeddings", None) or DEFAULT_CONTEXT_LENGTH


def get_capabilities(model: PreTrainedModel) -> ModelCapabilities:
    """Read the capabilities of a zoo, stock, PEFT or ONNX Runtime model, without running it."""
    config = model.config
    peft_config = getattr(model, "active_peft_config", None)
    virtual_token_count = peft_config.num_virtual_tokens if peft_config and peft_config.is_prompt_learning else 0
    is_classifier = type(model).__name__.endswith("ForSequenceClassification")
    return ModelCapabilities(
        is_zoo_model=hasattr(model, "model_class") and not is_classifier,
        is_classifier=is_classifier,
        is_list=get_text_mode(config).is_list,
        has_attention=getattr(config, "has_attention", True),
        is_routed=getattr(config, "is_routed", False),
        max_depth=getattr(config, "max_depth", None),
        isolates_documents=getattr(config, "isolates_documents", False),
        attention_window=getattr(config, "attention_window", None),
        virtual_token_count=virtual_token_count,
        max_length=get_context_length(config) - virtual_token_count,
        onnx_precision=getattr(model, "precision", None) if config.model_type == "slmzoo_onnx" else None,
    )


def unwrap_adapter(model: PreTrainedModel) -> PreTrainedModel:
    """Return the model inside a PEFT wrapper, which holds the adapter's layers. A learned prompt needs its wrapper."""
    if hasattr(model, "active_peft_config") and not get_capabilities(model).virtual_token_count:
        return model.get_base_model()  # pyright: ignore[reportCallIssue]
    return model


def make_probe_ids(model: PreTrainedModel) -> Tensor:
    """Return several distinct tokens [1, PROBE_LENGTH], since a pad's logits may be all zero."""
    spacing = model.config.get_text_config().vocab_size // (PROBE_LENGTH + 1)
    return torch.arange(1, PROBE_LENGTH + 1, device=model.device)[None] * spacing


@torch.no_grad()
def has_separable_head(model: PreTrainedModel) -> bool:
    """Return whether the logits are just the head's output, so that a loss can compute them in chunks.

    Some models scale or cap their logits.
    """
    capabilities = get_capabilities(model)
    if capabilities.virtual_token_count or capabilities.is_classifier:
        return False
    if capabilities.is_zoo_model:
        return not getattr(model.config, "has_copy_head", False)
    model = get_eval_model(unwrap_adapter(model))
    head = model.get_output_embeddings()
    if head is None or "logits_to_keep" not in inspect.signature(model.forward).parameters:
        return False
    input_ids = make_probe_ids(model)
    output = model(input_ids=input_ids, output_hidden_states=True, use_cache=False)
    hidden_states = getattr(model.base_model(input_ids=input_ids, use_cache=False), "last_hidden_state", None)
    if hidden_states is None or hidden_states.shape[-1] != head.weight.shape[-1]:
        return False
    is_last_state = torch.equal(hidden_states, output.hidden_states[-1])
    return is_last_state and torch.equal(head(hidden_states).float(), output.logits.float())


@torch.no_grad()
def supports_packed_sequences(model: PreTrainedModel) -> bool:
    """Return whether position ids that restart, as in a packed row, hide the tokens before them."""
    if get_capabilities(model).is_zoo_model:
        return True
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return False
    model = get_eval_model(model)
    half_length = PROBE_LENGTH // 2
    position_ids = torch.arange(PROBE_LENGTH, device=model.device)[None] % half_length
    input_ids = make_probe_ids(model)
    changed_ids = torch.cat([input_ids[:, :half_length] - 1, input_ids[:, half_length:]], 1)
    logits = model(input_ids=input_ids, position_ids=position_ids, use_cache=False).logits
    changed_logits = model(input_ids=changed_ids, position_ids=position_ids, use_cache=False).logits
    return torch.equal(logits[:, half_length:], changed_logits[:, half_length:])
