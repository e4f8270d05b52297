"""GPT-2's layout, shared by C4 GPT-mini, the Hindi and Nepali GPTs and the names Transformer."""

import re

import torch
from torch import Tensor, nn
from transformers import GPT2Config, PreTrainedConfig

from ..configuration.gpt import GPTConfig
from .base import ZooModel
from .causal_lm import ZooForCausalLM
from .forward_context import Step
from .layers import Dropout, make_blocks, make_norm

# GPT-2's config names, each with the zoo's.
GPT2_CONFIG_NAMES = {
    "vocab_size": "vocab_size",
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings",
    "n_inner": "intermediate_size",
    "activation_function": "hidden_act",
    "layer_norm_epsilon": "norm_eps",
    "embd_pdrop": "embedding_dropout",
    "attn_pdrop": "attention_dropout",
    "resid_pdrop": "mlp_dropout",
    "tie_word_embeddings": "tie_word_embeddings",
    "bos_token_id": "bos_token_id",
    "eos_token_id": "eos_token_id",
    "pad_token_id": "pad_token_id",
}
GPT2_MODULE_NAMES = {
    "transformer.wte.": "model.embed_tokens.",
    "transformer.wpe.": "model.embed_positions.",
    "transformer.ln_f.": "model.norm.",
    "transformer.h.": "model.layers.",
    ".ln_1.": ".input_layernorm.",
    ".ln_2.": ".post_attention_layernorm.",
    ".attn.c_proj.": ".self_attn.o_proj.",
    ".mlp.c_fc.": ".mlp.up_proj.",
    ".mlp.c_proj.": ".mlp.down_proj.",
}


class GPTModel(ZooModel):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__(config)
        self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.dropout = Dropout(config.embedding_dropout)
        self.layers = make_blocks(config)
        self.norm = make_norm(config)
        self.post_init()

    def transform(self, hidden_states: Tensor, step: Step) -> Tensor:
        limit = self.config.max_position_embeddings
        if not step.in_graph and step.past + hidden_states.shape[1] > limit and step.positions.max() >= limit:
            raise ValueError(f"The input is longer than this model's context of {limit} tokens")
        hidden_states = self.dropout(hidden_states + self.embed_positions(step.positions))
        for slot, block in enumerate(self.layers):
            hidden_states = step.run(block, hidden_states, slot)
        return self.norm(hidden_states)


class GPTForCausalLM(ZooForCausalLM):
    def to_stock(self) -> tuple[PreTrainedConfig, dict[str, Tensor]]:
        config = self.config
        state = self.state_dict()
        if config.copy_head:
            return super().to_stock()
        if config.rope_theta or config.key_value_heads != config.num_attention_heads:
            raise ValueError("GPT-2 has neither rotary embeddings nor shared key-value heads, and this model uses one")
        weights: dict[str, Tensor] = {}
        for name, tensor in state.items():
            if ".k_proj." in name or ".v_proj." in name:
                continue
            if ".q_proj." in name:
                tensor = torch.cat([state[name.replace(".q_proj.", f".{role}_proj.")] for role in "qkv"])
                name = name.replace(".self_attn.q_proj.", ".attn.c_attn.")
            for gpt2_name, zoo_name in GPT2_MODULE_NAMES.items():
                name = name.replace(zoo_name, gpt2_name)
            weights[name] = tensor.t() if re.search(r"\.c_\w+\.weight$", name) else tensor
        return GPT2Config(
            **{gpt2_name: getattr(config, zoo_name) for gpt2_name, zoo_name in GPT2_CONFIG_NAMES.items()}
        ), weights
