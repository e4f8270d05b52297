"""The cache and the attention function that a model is traced with. Together they become ONNX Runtime's
GroupQueryAttention, which appends to the cache and attends in one operator."""

import torch
from torch import Tensor, nn
from torch.onnx.ops import rotary_embedding, symbolic, symbolic_multi_out
from torch.utils.weak import WeakTensorKeyDictionary
from transformers.cache_utils import DynamicLayer
from transformers.masking_utils import sdpa_mask

from ...modeling.layers import eager_attention_forward
from .constants import RUNTIME_DOMAIN

# The fused operator takes no other head size.
HEAD_MULTIPLE = 8
# Finite, so that a row of padding is too.
MASKED_SCORE = -1e30
# Maps each tensor of keys to its cache layer and its values.
TRACED_LAYERS = WeakTensorKeyDictionary()


class TracedCacheLayer(DynamicLayer):
    """A cache layer among the graph's inputs. They may have spare capacity, so `length` is not read from them."""

    def __init__(self, keys: Tensor, values: Tensor, length: int) -> None:
        super().__init__()
        self.keys = keys
        self.values = values
        self.length = length
        self.is_initialized = True
        self.past = (keys, values)
        self.new: tuple[Tensor, Tensor] | None = None
        self.is_fused = False

    def get_seq_length(self) -> int:
        return self.length

    def update(self, key_states: Tensor, value_states: Tensor, *_: object, **__: object) -> tuple[Tensor, Tensor]:
        self.new = (key_states, value_states)
        self.length = self.length + key_states.shape[2]
        keys, values = (
            symbolic(
                "Concat", [old, new], {"axis": 2}, dtype=new.dtype, shape=[*new.shape[:2], self.length, new.shape[3]]
            )
            for old, new in zip(self.past, self.new, strict=True)
        )
        self.keys = keys
        self.values = values
        TRACED_LAYERS[keys] = (self, values)
        return keys, values

    def attend(self, query: Tensor, bias: Tensor, scale: float) -> Tensor:
        """Attend with `query` [batch, heads, length, head_dim], and return [batch, length, heads, head_dim]."""
        assert self.new is not None and self.keys is not None and self.values is not None
        batch, heads, length, size = query.shape
        rows = [states.transpose(1, 2).flatten(2) for states in (query, *self.new)]
        # Every row counts as full, and the bias hides its padding.
        total = torch.full((), self.length, dtype=torch.int32)
        # A second reader starts from the first one's output, which also puts the two in order.
        past_states = (self.keys, self.values) if self.is_fused else self.past
        attn_output, keys, values = symbolic_multi_out(
            f"{RUNTIME_DOMAIN}::GroupQueryAttention",
            [*rows, *past_states, (total - 1).expand(batch), total, None, None, None, bias],
            {"num_heads": heads, "kv_num_heads": self.keys.shape[1], "scale": scale},
            dtypes=[query.dtype] * 3,
            shapes=[rows[0].shape, self.keys.shape, self.values.shape],
            version=1,
        )
        if not self.is_fused:
            self.keys = keys
            self.values = values
            self.is_fused = True
        return attn_output.view(batch, length, heads, size)


def build_attention_bias(attention_mask: Tensor, **options: object) -> Tensor:
    """Return the bias [batch, 1, length, past + length]. Applying padding here takes a tenth of the operators."""
    options |= {"allow_is_causal_skip": False, "use_vmap": False}
    visible = sdpa_mask(**options)  # pyright: ignore[reportArgumentType]
    assert visible is not None
    return torch.where(visible & attention_mask[:, None, None], 0.0, MASKED_SCORE)


def compute_traced_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    scaling: float | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise ValueError("its attention has a soft cap or sinks")
    layer, values = TRACED_LAYERS.get(key) or (None, None)
    size = query.shape[-1]
    scale = size**-0.5 if scaling is None else scaling
    if layer is not None and values is value and size == value.shape[-1] and size % HEAD_MULTIPLE == 0:
        return layer.attend(query, mask, scale), None
    return eager_attention_forward(module, query, key, value, mask, scale)[0].contiguous(), None


def apply_fused_rotary(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply the rotary embedding as one operator, which takes half of each table and unsigned sines."""
    half = states.shape[-1] // 2
    tables = [table[:, :, 0, half:].expand(*states.shape[:2], half) for table in (cos, sin)]
    return rotary_embedding(states.flatten(2), *tables, num_heads=states.shape[2]).view(states.shape)
