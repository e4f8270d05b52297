"""Presets of the character-level models that train on a list of names."""

from dataclasses import replace

from ..preprocessing.sources import Source
from ..training.preset import ConfigOverrides, Preset
from ..training.recipes import LIST_RECIPE
from .common import make_shape

NAMES = Source("https://raw.githubusercontent.com/karpathy/makemore/master/names.txt")
# The essay's plain gradient descent, with the learning rate multiplied by 0.1 halfway through.
ESSAY_RECIPE = replace(
    LIST_RECIPE,
    optimizer="sgd",
    zero_init=False,
    learning_rate=0.3,
    schedule="step",
    final_rate=0.1,
    warmup=0,
    weight_decay=0,
    max_grad_norm=0,
    batch_size=32,
    default_steps=10000,
    keep_best=False,
)


def build_char_preset(
    name: str,
    summary: str,
    model_type: str,
    parameters: int,
    config: ConfigOverrides,
    published_overrides: dict[str, object],
    **fast_overrides: object,
) -> Preset:
    fast = replace(LIST_RECIPE, **fast_overrides)
    published = replace(ESSAY_RECIPE, **published_overrides)
    sizes = {"small": config}
    return Preset(
        f"names-{name}",
        f"A rung of the names ladder: {summary}",
        model_type,
        sizes,
        (NAMES,),
        published,
        fast,
        "characters",
        data_chars=196_113,
        data_documents=32_033,
        parameters=(parameters,),
        exports=("transformers",) if model_type == "gpt_mini" else (),
    )


NAMES_GPT = make_shape(27, 64, 4, 32, character_level=True, tie_word_embeddings=False, hidden_act="gelu")

PRESETS = (
    build_char_preset(
        "bigram", "counted pairs of characters", "char_bigram", 729, {}, {"optimizer": "count"}, optimizer="count"
    ),
    build_char_preset(
        "neural-bigram",
        "one learned table of logits",
        "char_bigram",
        729,
        {},
        {"learning_rate": 10.0},
        learning_rate=0.1,
        weight_decay=0,
        default_steps=1000,
    ),
    build_char_preset(
        "mlp", "three characters into a tanh layer", "char_mlp", 11_897, {}, {}, learning_rate=0.03, weight_decay=0.02
    ),
    build_char_preset(
        "mlp-bn", "the MLP with BatchNorm", "char_mlp", 12_097, {"batch_norm": True}, {}, learning_rate=0.02
    ),
    build_char_preset("cnn", "dilated causal convolutions", "char_cnn", 76_579, {}, {}, learning_rate=0.01),
    build_char_preset(
        "rnn",
        "a plain recurrent network",
        "char_rnn",
        49_467,
        {"cell": "rnn"},
        {"max_grad_norm": 1},
        learning_rate=0.01,
    ),
    build_char_preset(
        "lstm", "an LSTM", "char_rnn", 179_643, {"cell": "lstm"}, {"max_grad_norm": 1}, learning_rate=0.01
    ),
    build_char_preset("gru", "a GRU", "char_rnn", 136_251, {"cell": "gru"}, {"max_grad_norm": 1}, learning_rate=0.01),
    build_char_preset(
        "transformer",
        "a small GPT",
        "gpt_mini",
        205_568,
        NAMES_GPT,
        {"max_grad_norm": 1},
        learning_rate=0.012,
        weight_decay=0.3,
        schedule="linear",
        default_steps=5000,
        precision="auto",
    ),
)
