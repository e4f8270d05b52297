"""Sprint, our own design."""

import math
from dataclasses import replace

from ..training.auto_size import ModelDimensions, round_to_power_of_two
from ..training.preset import ConfigOverrides
from ..training.recipes import SAMPLED_SOFTMAX_FRACTION, Recipe
from .common import FINEWEB_EDU, FINEWEB_EDU_CHARS, FINEWEB_EDU_DOCUMENTS, make_shape, scale_gpt
from .gpt_mini import C4_GPT_MINI

# With more epochs than this, a pair table memorizes the text even under dropout.
PAIR_EPOCHS = 8
# For `--size auto`. Evaluation cost is quadratic in this context length.
CONTEXT = 1024


def make_sprint_fields(vocab_size: int, pairs: int, window: int) -> ConfigOverrides:
    return {
        "value_embeddings": vocab_size,
        "pair_embeddings": pairs,
        "token_mixing": 3,
        "copy_head": True,
        "attention_window": window,
        "max_position_embeddings": 4 * window,
    }


def scale_sprint(size: ModelDimensions) -> ConfigOverrides:
    distinct_tokens = min(size.epochs, 1) * size.tokens
    pairs = round_to_power_of_two(distinct_tokens / 32, 2**12, 2**17) if size.epochs < PAIR_EPOCHS else 0
    pair_dropout = round(0.3 * math.log2(max(1, size.epochs / 2)), 2) if pairs else 0.0
    sprint_fields = make_sprint_fields(size.vocabulary, pairs, size.row_length)
    return scale_gpt(size) | sprint_fields | {"pair_dropout": pair_dropout, "max_position_embeddings": CONTEXT}


SPRINT = replace(
    C4_GPT_MINI,
    name="sprint",
    summary="Our own design, for the most quality in a second of training",
    model_type="sprint",
    sizes={
        "tiny": make_shape(1024, 64, 2, 128) | make_sprint_fields(1024, 1024, 128),
        "small": make_shape(8192, 128, 2, 256, num_attention_heads=2) | make_sprint_fields(8192, 2**15, 256),
        "paper": make_sprint_fields(32768, 2**16, 512),
    },
    scale=scale_sprint,
    fast=Recipe(
        learning_rate=5e-3,
        adamw_rate_ratio=4.0,
        table_rate_ratio=9.0,
        momentum=0.9,
        beta1=0.8,
        max_grad_norm=0.0,
        sampled_softmax=SAMPLED_SOFTMAX_FRACTION,
        prefix_space=True,
    ),
    data=(FINEWEB_EDU,),
    data_chars=FINEWEB_EDU_CHARS,
    data_documents=FINEWEB_EDU_DOCUMENTS,
    data_limits={"max_tokens": 500_000_000},
    parameters=(7_752_966, 103_056_142),
    exports=(),
)
PRESETS = (SPRINT,)
