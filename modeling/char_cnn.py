"""The character-level convolutional model."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..configuration.char_cnn import CharCNNConfig
from .base import ZooModel
from .causal_lm import ZooForCausalLM
from .forward_context import Step
from .layers import Dropout
from .linear import Linear
from .unpadding import UnpaddedTokens


class CausalConvolution(nn.Module):
    """Mixes each state with the one `dilation` characters back."""

    def __init__(self, config: CharCNNConfig, inputs: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.up_proj = Linear(2 * inputs, config.hidden_size, bias=False, init_std=(2 * inputs) ** -0.5)
        self.norm = nn.LayerNorm(config.hidden_size)
        self.dropout = Dropout(config.hidden_dropout)

    def forward(self, states: Tensor, tokens: UnpaddedTokens) -> Tensor:
        pairs = torch.cat([tokens.get_previous(states, self.dilation), states], -1)
        return self.dropout(F.gelu(self.norm(self.up_proj(pairs))))


class CharCNNModel(ZooModel):
    config_class = CharCNNConfig
    _can_compile_fullgraph = False

    def __init__(self, config: CharCNNConfig) -> None:
        super().__init__(config, config.embedding_size)
        self.layers = nn.ModuleList(
            CausalConvolution(config, config.hidden_size if level else config.embedding_size, 2**level)
            for level in range(config.num_hidden_layers)
        )
        self.post_init()

    def transform(self, hidden_states: Tensor, step: Step) -> Tensor:
        tokens = UnpaddedTokens(hidden_states, step)
        states = tokens.states
        for level, layer in enumerate(self.layers):
            update = layer(states, tokens)
            states = states + update if level else update
        return tokens.to_batch(states)


class CharCNNForCausalLM(ZooForCausalLM):
    config_class = CharCNNConfig
    model_class = CharCNNModel
    _can_compile_fullgraph = False
