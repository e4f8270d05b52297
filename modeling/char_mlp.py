"""The character-level MLP models, with and without BatchNorm."""

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..configuration.char_mlp import CharMLPConfig
from .base import ZooModel
from .causal_lm import ZooForCausalLM
from .forward_context import Step
from .linear import Linear
from .unpadding import UnpaddedTokens


class CharMLPModel(ZooModel):
    config_class = CharMLPConfig
    _can_compile_fullgraph = False

    def __init__(self, config: CharMLPConfig) -> None:
        super().__init__(config, config.embedding_size)
        inputs = config.context_size * config.embedding_size
        std = nn.init.calculate_gain("tanh") / inputs**0.5 if config.kaiming_init else 1.0
        self.up_proj = Linear(inputs, config.hidden_size, bias=not config.batch_norm, init_std=std)
        self.norm = nn.BatchNorm1d(config.hidden_size, momentum=0.02) if config.batch_norm else nn.Identity()
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is self.embed_tokens:
            init.normal_(self.embed_tokens.weight)
        elif isinstance(module, nn.BatchNorm1d):
            for name, buffer in module.named_buffers():
                init.constant_(buffer, int(name == "running_var"))

    def transform(self, hidden_states: Tensor, step: Step) -> Tensor:
        tokens = UnpaddedTokens(hidden_states, step)
        window = torch.cat(
            [tokens.get_previous(tokens.states, distance) for distance in range(self.config.context_size)], -1
        )
        return tokens.to_batch(self.norm(self.up_proj(window)).tanh())


class CharMLPForCausalLM(ZooForCausalLM):
    config_class = CharMLPConfig
    model_class = CharMLPModel
    _can_compile_fullgraph = False
