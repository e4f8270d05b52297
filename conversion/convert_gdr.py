"""The HAGI ablation's checkpoints."""

from typing import Any

from ..configuration.gdr import GDRConfig
from ..runtime.errors import UsageError
from .state_dict_utils import ConvertedCheckpoint, StateDict, check_settings, rename_weights

STAGES = ("perception", "reasoning", "expression")
RULES = {
    r"^embed\.": "model.embed_tokens.",
    r"^iter_embed$": "model.iter_embed.weight",
    r"^final_norm": "model.norm",
    r"^gdr": "model.gdr",
    r"\.attn_norm": ".input_layernorm",
    r"\.mlp_norm": ".post_attention_layernorm",
    r"\.attn\.": ".self_attn.",
    r"\.mlp\.(gate|up|down)\.": r".mlp.\1_proj.",
}


def convert_gdr(settings: dict[str, Any], weights: StateDict) -> ConvertedCheckpoint:
    check_settings(
        settings,
        "vocab_size hidden_size perception_layers reasoning_layers expression_layers loop_count use_loop use_gdr "
        "transformer grades",
        "gradient_checkpointing ce_chunk_size",
    )
    blocks = settings["transformer"]
    grades = settings["grades"]
    check_settings(
        blocks, "num_query_heads num_kv_heads intermediate_size rope_theta norm_eps max_seq_len", "hidden_size"
    )
    check_settings(
        grades, "scalar vector bivector trivector scalar_momentum vector_momentum", "residual geo_interaction gated"
    )
    if grades.get("gated"):
        raise UsageError("This checkpoint uses grades.gated, another update rule, which the zoo does not have")
    shared_fields = (
        "vocab_size",
        "hidden_size",
        "perception_layers",
        "expression_layers",
        "loop_count",
        "use_loop",
        "use_gdr",
    )
    config = GDRConfig(
        **{name: settings[name] for name in shared_fields},
        **{name: blocks[name] for name in ("intermediate_size", "rope_theta", "norm_eps")},
        num_hidden_layers=sum(settings[f"{stage}_layers"] for stage in STAGES),
        num_attention_heads=blocks["num_query_heads"],
        num_key_value_heads=blocks["num_kv_heads"],
        max_position_embeddings=blocks["max_seq_len"],
        grade_sizes=[grades[name] for name in ("scalar", "vector", "bivector", "trivector")],
        scalar_momentum=grades["scalar_momentum"],
        vector_momentum=grades["vector_momentum"],
        geo_interaction=grades.get("geo_interaction", True),
    )
    stage_layers = [(stage, index) for stage in STAGES for index in range(settings[f"{stage}_layers"])]
    layers = {rf"^{stage}\.{index}\.": f"model.layers.{layer}." for layer, (stage, index) in enumerate(stage_layers)}
    renamed = rename_weights(weights, layers | RULES, config)
    for name, weight in renamed.items():
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # Interleaved rotary pairs become two halves: each head's even rows, then its odd rows.
            renamed[name] = weight.unflatten(0, (-1, config.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
    return ConvertedCheckpoint(config, renamed, "HuggingFaceTB/SmolLM2-135M" if config.vocab_size == 49152 else None)
