"""Config and recipe helpers shared by several preset families."""

from dataclasses import replace

from ..preprocessing.sources import Source
from ..training.auto_size import ModelDimensions
from ..training.preset import ConfigOverrides
from ..training.recipes import Recipe


def make_shape(
    vocab_size: int, hidden_size: int, layer_count: int, context_length: int, **overrides: object
) -> ConfigOverrides:
    return {
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "num_hidden_layers": layer_count,
        "num_attention_heads": 4,
        "intermediate_size": 4 * hidden_size,
        "max_position_embeddings": context_length,
    } | overrides


def scale_config(size: ModelDimensions) -> ConfigOverrides:
    """Return the config fields for the auto size.

    Attention dropout is left out, as it costs more time than it gains.
    """
    fields = make_shape(size.vocabulary, size.width, size.layers, size.row_length, num_attention_heads=size.heads)
    residual_dropout = dict.fromkeys(("attention_output_dropout", "mlp_dropout"), size.dropout)
    return fields | residual_dropout | {"attention_dropout": 0.0, "activation_dropout": 0.0}


def scale_gpt(size: ModelDimensions) -> ConfigOverrides:
    return scale_config(size) | {"embedding_dropout": size.dropout}


def make_adamw_recipe(learning_rate: float, batch_size: int, warmup: float, **overrides: object) -> Recipe:
    """Return a published AdamW recipe."""
    default = Recipe(
        optimizer="adamw",
        learning_rate=learning_rate,
        beta1=0.9,
        beta2=0.95,
        schedule="cosine",
        warmup=warmup,
        batch_size=batch_size,
        dropout="always",
        zero_init=False,
        warm_start=False,
        drop_copies=False,
    )
    return replace(default, **overrides)


GPT_SIZES = {"tiny": make_shape(1024, 64, 2, 128), "small": make_shape(8192, 256, 4, 256), "paper": {}}
FINEWEB_EDU = Source("HuggingFaceFW/fineweb-edu", config="sample-10BT")
FINEWEB_EDU_CHARS = 4.6e10
FINEWEB_EDU_DOCUMENTS = 9.7e6
