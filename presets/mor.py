"""Mixture of Recursion."""

from dataclasses import replace

from ..preprocessing.sources import Source
from ..training.auto_size import ModelDimensions
from ..training.preset import ConfigOverrides, Preset
from .common import FINEWEB_EDU, FINEWEB_EDU_CHARS, FINEWEB_EDU_DOCUMENTS, make_adamw_recipe, make_shape, scale_config


def scale_mor(size: ModelDimensions) -> ConfigOverrides:
    """Return the auto-size fields. The shared block's recursion steps count towards the depth."""
    return scale_config(size) | {"num_hidden_layers": max(1, size.layers - 2)}


MOR = Preset(
    "mor",
    "A Mixture of Recursion, whose router runs one shared block 1, 3 or 5 times",
    "mixture_of_recursion",
    {"tiny": make_shape(1024, 64, 2, 128), "small": make_shape(8192, 192, 3, 256, num_attention_heads=3), "paper": {}},
    (
        replace(FINEWEB_EDU, weight=0.45),
        Source("HuggingFaceTB/cosmopedia", config="stanford", weight=0.30),
        Source("Skylion007/openwebtext", weight=0.25),
    ),
    make_adamw_recipe(
        3e-4,
        32,
        500 / 4686,
        schedule="linear",
        beta2=0.999,
        weight_decay=0.01,
        precision="fp16",
        default_steps=None,
        default_epochs=3,
        packing=False,
        sequence_length=384,
        min_document_tokens=128,
    ),
    fast=replace(Preset.fast, prefix_space=True),
    published_tokenizer="openai-community/gpt2",
    language="en",
    scale=scale_mor,
    # The mixture ends with its smallest source, at about a third of FineWeb-Edu's size.
    data_chars=FINEWEB_EDU_CHARS / 3,
    data_documents=FINEWEB_EDU_DOCUMENTS / 3,
    data_limits={"max_documents": 50_000},
    parameters=(3_408_579, 48_194_051),
)
MOR_TOKEN = replace(
    MOR,
    name="mor-token",
    summary="A Mixture of Recursion in which each token chooses its own 1 to 5 passes",
    sizes={size: fields | {"routing": "token"} for size, fields in MOR.sizes.items()},
    parameters=(3_353_476, 47_801_348),
)


PRESETS = (MOR, MOR_TOKEN)
