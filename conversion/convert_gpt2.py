"""Stock GPT-2 checkpoints."""

import re
from typing import Any

from transformers import GPT2Config, PreTrainedConfig

from ..configuration.gpt_mini import GPTMiniConfig
from ..modeling.gpt import GPT2_CONFIG_NAMES, GPT2_MODULE_NAMES
from ..runtime.errors import UsageError
from .state_dict_utils import ConvertedCheckpoint, StateDict, rename_weights


def is_plain_gpt2(config: PreTrainedConfig) -> bool:
    return config.scale_attn_weights and not (config.scale_attn_by_inverse_layer_idx or config.add_cross_attention)


def convert_gpt2(settings: dict[str, Any], weights: StateDict) -> ConvertedCheckpoint:
    stock = GPT2Config.from_dict(settings)
    if not is_plain_gpt2(stock):
        raise UsageError("This GPT-2 has cross-attention or its own attention scaling, which the zoo's GPTs do not")
    stock.n_inner = stock.n_inner or 4 * stock.n_embd
    config = GPTMiniConfig(**{zoo_name: getattr(stock, gpt2_name) for gpt2_name, zoo_name in GPT2_CONFIG_NAMES.items()})
    config.attention_output_dropout = config.mlp_dropout
    if config.hidden_act == "gelu_new":
        config.hidden_act = "gelu_pytorch_tanh"  # The same function, in one kernel.
    split: StateDict = {}
    for name, tensor in weights.items():
        name = name if name.startswith(("transformer.", "lm_head.")) else f"transformer.{name}"
        # GPT-2 stores its projections as [in, out], with query, key and value side by side.
        tensor = tensor.t() if re.search(r"\.c_\w+\.weight$", name) else tensor
        if ".attn.c_attn." in name:
            parts = zip("qkv", tensor.chunk(3), strict=True)
            split |= {name.replace(".attn.c_attn.", f".self_attn.{role}_proj."): part for role, part in parts}
        else:
            split[name] = tensor
    rules = {r".*\.attn\.(masked_)?bias$": ""} | {
        re.escape(gpt2_name): zoo_name for gpt2_name, zoo_name in GPT2_MODULE_NAMES.items()
    }
    return ConvertedCheckpoint(config, rename_weights(split, rules, config))
