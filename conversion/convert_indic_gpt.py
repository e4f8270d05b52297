"""The Hindi and Nepali GPT authors' checkpoints."""

from pathlib import Path
from typing import Any

from tokenizers import Regex, normalizers

from ..configuration.indic_gpt import IndicGPTConfig
from ..preprocessing.sentencepiece_converter import convert_sentencepiece
from ..runtime.errors import UsageError
from .state_dict_utils import ConvertedCheckpoint, StateDict, check_settings, rename_weights

RULES = {
    r"^token_embedding": "model.embed_tokens",
    r"^position_embedding": "model.embed_positions",
    r"^final_norm": "model.norm",
    r"^blocks": "model.layers",
    r"\.norm_attn": ".input_layernorm",
    r"\.norm_ffn": ".post_attention_layernorm",
    r"\.attn\.": ".self_attn.",
    r"out_proj": "o_proj",
    r"ffn\.fc_in": "mlp.up_proj",
    r"ffn\.fc_out": "mlp.down_proj",
}


def build_published_normalizer(language: str) -> list[normalizers.Normalizer]:
    """Return the normalizer that the published weights were trained with.

    The step that shortened 10000 to 1000 is omitted.
    """
    replacements = [
        ("[\u00ad\u200b-\u200f\u2060\ufeff\u1cd0-\u1cff\ua8e0-\ua8ff]", ""),
        ("[\u00a0\u2007\u202f]", " "),
        ("[\u2018-\u201b\u2032]", "'"),
        ("[\u201c-\u201f\u2033]", '"'),
        ("[\u2010-\u2015\u2212]", "-"),
        ("\u2026", "..."),
        *((chr(0x966 + digit), str(digit)) for digit in range(10)),
        *([("\u0901", "\u0902")] if language == "hindi" else []),
        (r"(?![\t\n\r])\p{Cc}", ""),
        (r"\r\n?", "\n"),
        (r"[ \t]+", " "),
        (" (?=[,;:!?%\u0964\u0965])", ""),
        ("\u0964(?=[^\\s\u0964\u0965])", "\u0964 "),
        ("\u0965(?=[^\\s\u0964\u0965])", "\u0965 "),
        (r" ?\n ?", "\n"),
        (r"\n{3,}", "\n\n"),
        (r"\A | \z", ""),
    ]
    return [normalizers.NFC(), *(normalizers.Replace(Regex(pattern), text) for pattern, text in replacements)]


def convert_indic_gpt(settings: dict[str, Any], weights: StateDict, directory: Path) -> ConvertedCheckpoint:
    layout = {"positional": "learned_absolute", "pre_norm": True, "activation": "gelu"}
    check_settings(
        settings,
        "vocab_size d_model n_layers n_heads d_ff context_len",
        "language dropout tie_weights layer_norm_eps d_k parameter_count model_type architecture " + " ".join(layout),
    )
    for name, supported in layout.items():
        if settings.get(name, supported) != supported:
            raise UsageError(f"This checkpoint has {name}: {settings[name]!r}; only {supported!r} can be imported")
    dropouts = ("embedding_dropout", "attention_dropout", "attention_output_dropout", "mlp_dropout")
    config = IndicGPTConfig(
        **{name: settings.get("dropout", 0.1) for name in dropouts},
        vocab_size=settings["vocab_size"],
        hidden_size=settings["d_model"],
        num_hidden_layers=settings["n_layers"],
        num_attention_heads=settings["n_heads"],
        intermediate_size=settings["d_ff"],
        max_position_embeddings=settings["context_len"],
        norm_eps=settings.get("layer_norm_eps", 1e-5),
    )
    converted = ConvertedCheckpoint(config, rename_weights(weights, RULES, config))
    for path in sorted(directory.glob(f"{settings.get('language', '*')}_bpe_{config.vocab_size}.model"))[:1]:
        converted.tokenizer = convert_sentencepiece(
            path.read_bytes(), build_published_normalizer(path.name.split("_")[0])
        )
    converted.language = {"hindi": "hi", "nepali": "ne"}.get(settings.get("language", ""))
    return converted
