"""C4 GPT-mini."""

from ..preprocessing.sources import Source
from ..training.preset import Preset
from .common import GPT_SIZES, make_adamw_recipe, scale_gpt

C4_GPT_MINI = Preset(
    "c4-gpt-mini",
    "GPT-2 with its own byte-level tokenizer, after C4 GPT-mini",
    "gpt_mini",
    GPT_SIZES,
    (Source("datablations/c4-filter-small"),),
    make_adamw_recipe(
        6e-4, 64, 0.05, precision="bf16", default_steps=None, default_epochs=5, patience=4, validations=12
    ),
    language="en",
    data_chars=2.1e8,
    data_documents=100_000,
    scale=scale_gpt,
    parameters=(5_322_240, 44_909_056),
    exports=("transformers", "gguf"),
)

PRESETS = (C4_GPT_MINI,)
