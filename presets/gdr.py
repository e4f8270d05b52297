"""The arms of the GDR ablation."""

from ..training.auto_size import ModelDimensions
from ..training.preset import ConfigOverrides, Preset
from .common import FINEWEB_EDU, FINEWEB_EDU_CHARS, FINEWEB_EDU_DOCUMENTS, make_adamw_recipe, make_shape, scale_config


def scale_gdr(size: ModelDimensions) -> ConfigOverrides:
    layers_per_stage = max(1, round(size.layers / 4))
    hidden_size = size.width
    return scale_config(size) | {
        "num_hidden_layers": 3 * layers_per_stage,
        "perception_layers": layers_per_stage,
        "expression_layers": layers_per_stage,
        "num_key_value_heads": size.heads // 2 if size.heads % 2 == 0 else 1,
        "intermediate_size": hidden_size * 11 // 4,
        "grade_sizes": [hidden_size // 16, hidden_size // 32 * 8, hidden_size // 4, hidden_size // 16],
    }


def build_gdr_preset(arm: str, summary: str, parameters: tuple[int, int], **flags: bool) -> Preset:
    def get_size(vocab_size: int, hidden_size: int, layers_per_stage: int, context_length: int) -> ConfigOverrides:
        grades = [hidden_size // 16, hidden_size // 4, hidden_size // 4, hidden_size // 16]
        layers = {
            "perception_layers": layers_per_stage,
            "expression_layers": layers_per_stage,
            "num_key_value_heads": 2,
        }
        return make_shape(
            vocab_size,
            hidden_size,
            3 * layers_per_stage,
            context_length,
            intermediate_size=hidden_size * 11 // 4,
            grade_sizes=grades,
            **layers,
        )

    return Preset(
        f"gdr-{arm}",
        f"Arm {arm[0].upper()}{arm[1:]} of the GDR ablation: {summary}",
        "gdr",
        {
            "tiny": get_size(1024, 64, 1, 128) | flags,
            "small": get_size(8192, 192, 2, 256) | {"num_attention_heads": 3, "num_key_value_heads": 1} | flags,
            "paper": dict(flags),
        },
        (FINEWEB_EDU,),
        make_adamw_recipe(
            3e-4,
            64,
            400 / 7630,
            final_rate=0.1,
            precision="bf16",
            default_steps=7630,
            default_epochs=1,
            keep_best=False,
        ),
        published_tokenizer="HuggingFaceTB/SmolLM2-135M",
        language="en",
        scale=scale_gdr,
        data_chars=FINEWEB_EDU_CHARS,
        data_documents=FINEWEB_EDU_DOCUMENTS,
        data_limits={"max_tokens": 7630 * 65536},
        parameters=parameters,
        exports=() if flags.get("use_gdr") else ("transformers", "gguf"),
    )


PRESETS = (
    build_gdr_preset("a", "the dense baseline", (3_990_144, 113_266_176)),
    build_gdr_preset("b", "the reasoning blocks loop three times", (3_990_528, 113_267_712), use_loop=True),
    build_gdr_preset("c", "Clifford grades without the loop", (4_065_626, 114_628_610), use_gdr=True),
    build_gdr_preset("d", "the loop and Clifford grades", (4_066_010, 114_630_146), use_loop=True, use_gdr=True),
    build_gdr_preset(
        "d-nogeo",
        "D without the geometric product",
        (4_066_010, 114_630_146),
        use_loop=True,
        use_gdr=True,
        geo_interaction=False,
    ),
)
