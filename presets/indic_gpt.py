"""The Hindi and Nepali GPTs."""

from ..preprocessing.sources import Source
from ..training.auto_size import ModelDimensions
from ..training.preset import ConfigOverrides, Preset
from .common import GPT_SIZES, make_adamw_recipe, make_shape, scale_gpt


def scale_deep_gpt(size: ModelDimensions) -> ConfigOverrides:
    return scale_gpt(size) | {"num_hidden_layers": size.layers * 3 // 2}


def build_indic_preset(language: str, code: str, corpus: str, deeper: bool) -> Preset:
    narrow = {
        "tiny": make_shape(768, 48, 3, 128),
        "small": make_shape(6144, 192, 6, 256, num_attention_heads=3),
        "paper": make_shape(16000, 384, 11, 512, num_attention_heads=6),
    }
    return Preset(
        f"{language.lower()}-gpt{'-16k' if deeper else ''}",
        f"A {language} GPT with a SentencePiece tokenizer{', narrower and deeper' if deeper else ''}",
        "indic_gpt",
        narrow if deeper else GPT_SIZES,
        (Source("HuggingFaceFW/fineweb-2", config=corpus),),
        make_adamw_recipe(
            3e-3,
            64,
            750 / 15500,
            final_rate=0.1,
            precision="fp16",
            default_steps=15500,
            default_epochs=1,
            keep_best=False,
        ),
        tokenizer="sentencepiece",
        language=code,
        scale=scale_deep_gpt if deeper else scale_gpt,
        data_limits={"max_tokens": 15500 * 32768},
        parameters=(3_898_368, 25_860_480) if deeper else (5_322_240, 27_882_176),
        exports=("transformers", "gguf"),
    )


PRESETS = (
    *(build_indic_preset("Hindi", "hi", "hin_Deva", deeper) for deeper in (False, True)),
    *(build_indic_preset("Nepali", "ne", "npi_Deva", deeper) for deeper in (False, True)),
)
