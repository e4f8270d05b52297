"""A stock GPT-2 or Llama, with its tokenizer, as a GGUF file for llama.cpp."""

import json
from pathlib import Path
from typing import Any

import gguf
import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from ..preprocessing.chat_template import get_chat_encoder
from ..preprocessing.sentencepiece_converter import SPACE_MARK
from ..preprocessing.tokenization import WORD_PATTERN, get_special_token_id, get_start_token_id
from ..preprocessing.vocab_extension import list_pipeline_steps
from ..runtime.errors import UsageError
from .convert_gpt2 import is_plain_gpt2
from .state_dict_utils import ConvertedCheckpoint

PRECISIONS = {
    "f32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "q8_0": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
# llama.cpp rounds every context up to a multiple of this, and then reads as many rows of a position table.
CONTEXT_MULTIPLE = 256
CONVERTER = "llama.cpp's convert_hf_to_gguf.py"
ACTIVATIONS = {"gpt2": ("gelu", "gelu_new", "gelu_pytorch_tanh"), "llama": ("silu",)}


def get_pre_tokenizer_name(pipeline: dict[str, Any]) -> str:
    """Return the name of llama.cpp's built-in pre-tokenizer that matches `pipeline`. GGUF cannot store a pattern."""
    match list_pipeline_steps(pipeline["pre_tokenizer"], "pretokenizers"):
        case [{"pattern": {"Regex": pattern}}, {"type": "ByteLevel", "use_regex": False}] if pattern == WORD_PATTERN:
            return "qwen35"
        case [{"type": "ByteLevel", "use_regex": True, "add_prefix_space": False}]:
            return "gpt-2"
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "use_regex": True, "add_prefix_space": False},
        ]:
            return "smollm"
    raise UsageError("llama.cpp has no rule that splits text as this model's tokenizer does")


def get_merge_scores(tokens: list[str], merges: list[list[str]]) -> list[float]:
    """Return SentencePiece scores under which llama.cpp applies `merges` in order."""
    ranks: dict[str, int] = {}
    for rank, pair in enumerate(merges):
        ranks.setdefault("".join(pair), rank)
    return [-float(ranks.get(token, len(merges))) for token in tokens]


def add_tokenizer(writer: gguf.GGUFWriter, tokenizer: PreTrainedTokenizerFast, size: int, skip_cleaning: bool) -> None:
    pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    kinds = gguf.TokenType
    normalizer_steps = list_pipeline_steps(pipeline["normalizer"], "normalizers")
    prefix_steps = [{"type": "Prepend", "prepend": prefix} for prefix in (" ", SPACE_MARK)]
    # Llama 2 writes a space as SPACE_MARK, in its normalizer or with Metaspace. llama.cpp does the same.
    space_step = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
    pre_tokenizer_steps = list_pipeline_steps(pipeline["pre_tokenizer"], "pretokenizers")
    is_metaspace = [step["type"] for step in pre_tokenizer_steps] == ["Metaspace"]
    marks_spaces = is_metaspace or (space_step in normalizer_steps and not pre_tokenizer_steps)
    adds_prefix = any(step in prefix_steps for step in normalizer_steps)
    adds_prefix |= is_metaspace and pre_tokenizer_steps[0]["prepend_scheme"] != "never"
    if any(step not in (*prefix_steps, space_step) for step in normalizer_steps) and not skip_cleaning:
        raise UsageError(
            "This tokenizer cleans text before it splits it, which GGUF cannot express. With `skip_cleaning` it is "
            "exported without that, and gives the same ids only for text that is clean already."
        )
    if adds_prefix and not pipeline["model"].get("byte_fallback"):
        raise UsageError("This byte-level tokenizer starts each text with a space, which GGUF cannot express.")
    tokens_by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = [tokens_by_id.get(index, f"[unused {index}]") for index in range(size)]
    special = {
        entry["id"]: kinds.CONTROL if entry["special"] else kinds.USER_DEFINED for entry in pipeline["added_tokens"]
    }
    types = [special.get(index, kinds.NORMAL if index in tokens_by_id else kinds.UNUSED) for index in range(size)]
    if pipeline["model"]["type"] != "BPE":
        raise UsageError(f"Only BPE tokenizers are written as GGUF, not {pipeline['model']['type']}. Use {CONVERTER}.")
    if pipeline["model"].get("byte_fallback") and (marks_spaces or " " in tokens):
        writer.add_tokenizer_model("llama")
        writer.add_add_space_prefix(adds_prefix)
        if marks_spaces:
            writer.add_token_scores(get_merge_scores(tokens, pipeline["model"]["merges"]))
        else:
            # SentencePiece numbers its pieces from the best score down.
            writer.add_token_scores([-float(index) for index in range(size)])
        byte_tokens = {f"<0x{byte:02X}>" for byte in range(256)}
        types = [kinds.BYTE if token in byte_tokens else kind for token, kind in zip(tokens, types, strict=True)]
        if (unknown := get_special_token_id(tokenizer, "unk")) is not None:
            types[unknown] = kinds.UNKNOWN
            writer.add_unk_token_id(unknown)
        tokens = [token.replace(" ", SPACE_MARK) for token in tokens]
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(get_pre_tokenizer_name(pipeline))
        writer.add_token_merges([" ".join(pair) for pair in pipeline["model"]["merges"]])
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_bos_token_id(get_start_token_id(tokenizer))
    if (eos_token_id := get_special_token_id(tokenizer, "eos")) is not None:
        writer.add_eos_token_id(eos_token_id)
    writer.add_add_bos_token(marks_spaces and tokenizer.encode("") == [get_start_token_id(tokenizer)])
    if isinstance(tokenizer.chat_template, str):
        writer.add_chat_template(tokenizer.chat_template)
        if (chat_encoder := get_chat_encoder(tokenizer)) and chat_encoder.end is not None:
            writer.add_eot_token_id(chat_encoder.end)


def require_known_layout(config: PreTrainedConfig) -> None:
    """Reject a config with settings that this writer would ignore."""
    if config.model_type == "llama":
        is_known = config.rope_parameters["rope_type"] == "default" and not config.attention_bias
        is_known = is_known and config.head_dim * config.num_attention_heads == config.hidden_size
    else:
        is_known = config.model_type == "gpt2" and is_plain_gpt2(config)
    if not is_known:
        raise UsageError(
            f"Only a plain Llama or GPT-2 is written as GGUF. For this {config.model_type} model, use {CONVERTER}."
        )


def pad_context_length(context: int) -> int:
    return context + -context % CONTEXT_MULTIPLE


def add_hyperparameters(writer: gguf.GGUFWriter, config: PreTrainedConfig) -> None:
    is_llama = config.model_type == "llama"
    if (activation := config.hidden_act if is_llama else config.activation_function) not in ACTIVATIONS[
        config.model_type
    ]:
        raise UsageError(f"llama.cpp's {config.model_type} has no {activation} activation")
    writer.add_context_length(
        config.max_position_embeddings if is_llama else pad_context_length(config.max_position_embeddings)
    )
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_feed_forward_length(config.intermediate_size if is_llama else config.n_inner or 4 * config.n_embd)
    if is_llama:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
        writer.add_rope_dimension_count(config.head_dim)
    else:
        writer.add_layer_norm_eps(config.layer_norm_epsilon)


def add_weights(writer: gguf.GGUFWriter, stock: ConvertedCheckpoint, requested: gguf.GGMLQuantizationType) -> None:
    config = stock.config
    architecture = gguf.MODEL_ARCH.LLAMA if config.model_type == "llama" else gguf.MODEL_ARCH.GPT2
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in stock.weights.items():
        if name == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            # llama.cpp rotates neighboring channels, not halves.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        elif ".wpe." in name:
            tensor = tensor[torch.arange(pad_context_length(len(tensor))).clamp(max=len(tensor) - 1)]
        elif ".c_" in name:
            tensor = tensor.t()
        kind = requested if tensor.ndim == 2 and ".wpe." not in name else PRECISIONS["f32"][0]
        if tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            kind = PRECISIONS["f16"][0]  # q8_0 needs whole blocks of 32.
        array = gguf.quantize(tensor.contiguous().numpy(), kind)
        writer.add_tensor(str(names.get_name(name, try_suffixes=(".weight", ".bias"))), array, raw_dtype=kind)


def write_gguf(
    stock: ConvertedCheckpoint, tokenizer: PreTrainedTokenizerFast, path: Path, precision: str, skip_cleaning: bool
) -> None:
    require_known_layout(stock.config)
    writer = gguf.GGUFWriter(path, stock.config.model_type)
    writer.add_name(path.stem)
    writer.add_file_type(PRECISIONS[precision][1])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_hyperparameters(writer, stock.config)
    add_tokenizer(writer, tokenizer, stock.config.vocab_size, skip_cleaning)
    add_weights(writer, stock, PRECISIONS[precision][0])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
