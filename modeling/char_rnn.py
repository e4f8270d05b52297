"""The character-level recurrent models."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import initialization as init

from ..configuration.char_rnn import CharRNNConfig
from .base import ZooModel
from .cache import recall, remember
from .causal_lm import ZooForCausalLM
from .forward_context import Step
from .layers import Dropout

CELLS = {"rnn": nn.RNN, "lstm": nn.LSTM, "gru": nn.GRU}


class CharRNNModel(ZooModel):
    config_class = CharRNNConfig
    _can_compile_fullgraph = False

    def __init__(self, config: CharRNNConfig) -> None:
        super().__init__(config, config.embedding_size)
        self.rnn = CELLS[config.cell](
            config.embedding_size, config.hidden_size, config.num_hidden_layers, batch_first=True
        )
        self.dropout = Dropout(config.hidden_dropout)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if module is self.embed_tokens:
            init.normal_(self.embed_tokens.weight)
        elif isinstance(module, nn.RNNBase):
            bound = module.hidden_size**-0.5
            for weight in module.parameters():
                init.uniform_(weight, -bound, bound)

    def transform(self, hidden_states: Tensor, step: Step) -> Tensor:
        hidden_states = self.dropout(hidden_states)
        interrupted = (step.real[:, 1:] & (step.starts[:, 1:] | ~step.real[:, :-1])).any()
        if step.cache is None and not interrupted:
            return self.dropout(self.run_cells(hidden_states)[0])
        return self.dropout(self.run_stepwise(hidden_states, step))

    def run_cells(self, hidden_states: Tensor, state: Tensor | tuple[Tensor, ...] | None = None) -> tuple[Tensor, Any]:
        """Run the recurrence outside CPU autocast, where an LSTM fails on processors without 16-bit instructions."""
        if not torch.is_autocast_enabled("cpu"):
            return self.rnn(hidden_states, state)
        with torch.autocast("cpu", enabled=False):
            return self.rnn(hidden_states, state)

    def run_stepwise(self, hidden_states: Tensor, step: Step) -> Tensor:
        """Run one position at a time, to skip padding and to keep the per-position states for cache rollback."""
        layers = self.rnn.num_layers
        width = self.rnn.hidden_size
        is_lstm = isinstance(self.rnn, nn.LSTM)
        carried = recall(step.cache, 0, step.past)
        state = (
            hidden_states.new_zeros(hidden_states.shape[0], layers * width * (1 + is_lstm))
            if carried is None
            else carried[:, 0]
        )
        starts = step.starts
        outputs = []
        states = []
        for column in range(hidden_states.shape[1]):
            before = (state * ~starts[:, column, None]).unflatten(1, (-1, width)).transpose(0, 1).contiguous()
            output, after = self.run_cells(hidden_states[:, column, None], before.chunk(2) if is_lstm else before)
            after = (torch.cat(after) if is_lstm else after).transpose(0, 1).flatten(1)
            state = torch.where(step.real[:, column, None], after, state)
            outputs.append(output)
            states.append(state)
        if step.cache is not None:
            remember(step.cache, 0, torch.stack(states, 1))
        return torch.cat(outputs, 1)


class CharRNNForCausalLM(ZooForCausalLM):
    config_class = CharRNNConfig
    model_class = CharRNNModel
    _can_compile_fullgraph = False
