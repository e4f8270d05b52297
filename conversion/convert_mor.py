"""The Mixture of Recursion author's checkpoints."""

from typing import Any

from ..configuration.mor import MoRConfig
from ..runtime.errors import UsageError
from .state_dict_utils import ConvertedCheckpoint, StateDict, check_settings, rename_weights

RULES = {
    r".*rotary_emb\.inv_freq$": "",
    r"^embedding_layer": "model.embed_tokens",
    r"^base_transformer": "model.layers",
    r"^recursion_layer\.transformer_block": "model.recursion_layer",
    r"\.attention\.": ".self_attn.",
    r"out_proj": "o_proj",
    r"feed_forward\.fc1": "mlp.up_proj",
    r"feed_forward\.fc2": "mlp.down_proj",
    r"\.ln1": ".input_layernorm",
    r"\.ln2": ".post_attention_layernorm",
    r"^router\.classifier\.0": "router.dense",
    r"^router\.classifier\.3": "router.classifier",
    r"^router": "model.router",
    r"^final_layer_norm": "model.norm",
    r"^language_model_head": "lm_head",
}


def convert_mor(settings: dict[str, Any], weights: StateDict) -> ConvertedCheckpoint:
    if any(name.startswith(("transformer_layers.", "recursion_router.")) for name in weights):
        raise UsageError(
            "This is the older, different model that once had the same Hub name "
            "(keys transformer_layers.*, recursion_router.*); it cannot be imported"
        )
    check_settings(
        settings,
        "vocab_size embedding_dim num_layers num_attention_heads max_position_embeddings intermediate_size",
        "model_type architectures auto_map dtype torch_dtype transformers_version tie_word_embeddings use_cache "
        "_name_or_path max_recursion_steps hidden_dropout_prob attention_dropout_prob layer_norm_eps pad_token_id "
        "bos_token_id eos_token_id simple_recursion_steps medium_recursion_steps complex_recursion_steps "
        "confidence_threshold use_adaptive_stopping initializer_range",
    )
    dropout = settings.get("hidden_dropout_prob", 0.1)
    depths = {"simple": 1, "medium": 3, "complex": 5}
    shared_fields = ("vocab_size", "num_attention_heads", "max_position_embeddings", "intermediate_size")
    config = MoRConfig(
        **{name: value for name, value in settings.items() if name in shared_fields or name.endswith("token_id")},
        hidden_size=settings["embedding_dim"],
        num_hidden_layers=settings["num_layers"],
        norm_eps=settings.get("layer_norm_eps", 1e-5),
        attention_dropout=settings.get("attention_dropout_prob", 0.1),
        activation_dropout=dropout,
        mlp_dropout=dropout,
        recursion_depths=[settings.get(f"{level}_recursion_steps", default) for level, default in depths.items()],
    )
    return ConvertedCheckpoint(
        config, rename_weights(weights, RULES, config), "openai-community/gpt2" if config.vocab_size == 50257 else None
    )
