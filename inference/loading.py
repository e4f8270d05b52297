"""Loading any causal language model, with errors that name the fix."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerFast

from ..modeling.hub_upload import get_pipeline_tag
from ..preprocessing.sources import HUB_ID
from ..runtime.device import get_device
from ..runtime.errors import UsageError, truncate_message
from ..runtime.state_isolation import get_eval_model, preserve_rng_state
from .capabilities import get_capabilities, get_context_length
from .onnx import require_onnx_runtime
from .onnx.constants import is_export

if TYPE_CHECKING:
    from .onnx.model import OnnxForCausalLM

CLASSIFIER_TASK = "text-classification"
ModelName = str | os.PathLike[str]
ModelAndTokenizer = tuple[PreTrainedModel, PreTrainedTokenizerFast]


def get_display_name(name: ModelName) -> str:
    """Return a Hub id, or the last component of a local path."""
    return Path(name).resolve().name if os.path.exists(name) else os.fspath(name)


def get_hub_id(name: ModelName) -> str | None:
    name = os.fspath(name)
    return name if HUB_ID.fullmatch(name) and not os.path.exists(name) else None


def get_model_directory(model: PreTrainedModel) -> Path | None:
    """Return the local directory that the model was loaded from."""
    return Path(model.name_or_path) if model.name_or_path and os.path.isdir(model.name_or_path) else None


@contextmanager
def translate_load_errors(name: str, what: str) -> Iterator[None]:
    # A mistyped path into a directory that exists must not be sent to the Hub.
    if not os.path.isdir(name) and "/" in name and (Path(name).parent.exists() or not HUB_ID.fullmatch(name)):
        raise UsageError(f"{name}: no such directory")
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        reason = truncate_message(error)
        if "trust_remote_code" in str(error):
            reason = "it brings its own code. If you trust that code, pass `trust_remote_code`."
        raise UsageError(f"Cannot load {what} from {name}: {reason}") from error


def is_classifier(name: ModelName) -> bool:
    """Return whether `name` is a sequence classifier or its export. Loading reports why a config is unreadable."""
    with suppress(UsageError), translate_load_errors(os.fspath(name), "a config"):
        return get_pipeline_tag(PreTrainedConfig.get_config_dict(os.fspath(name))[0]) == CLASSIFIER_TASK
    return False


def load_tokenizer(name: ModelName, trust_remote_code: bool = False) -> PreTrainedTokenizerFast:
    name = os.fspath(name)
    if os.path.isdir(name) and not any(Path(name).glob("*token*")) and not any(Path(name).glob("vocab*")):
        raise UsageError(f"{name} has no tokenizer. Import it again with `tokenizer`, or save one there.")
    with translate_load_errors(name, "a tokenizer"):
        tokenizer: Any = AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    return tokenizer


def load_model(name: ModelName, trust_remote_code: bool = False) -> PreTrainedModel:
    """Load a model in fp32 on the CPU."""
    name = os.fspath(name)
    if os.path.isdir(name) and not Path(name, "config.json").exists():
        hint = ". Its run writes one on ending or on Ctrl-C." if Path(name, "run.json").exists() else ""
        raise UsageError(f"{name} has no config.json, so it is not a model directory{hint}")
    if is_export(name):
        raise UsageError(
            f"{name} is an ONNX export, which can only generate and be scored. Use the model that it came from."
        )
    with translate_load_errors(name, "a model"), preserve_rng_state():
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    model, report = loaded
    if (pipeline_tag := get_pipeline_tag(vars(model.config))) != "text-generation":
        raise UsageError(
            f"{name} is a classifier, not a causal language model. Run it with "
            + ("`slmzoo classify`" if pipeline_tag == CLASSIFIER_TASK else f"transformers.pipeline({pipeline_tag!r})")
            + ", or use the model that it was fine-tuned from."
        )
    if report["missing_keys"]:
        raise UsageError(f"{name} lacks weights that its model needs: {', '.join(sorted(report['missing_keys'])[:5])}")
    return model


def check_vocab_size(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> None:
    rows = model.config.get_text_config().vocab_size
    # Text never encodes to the pad token, for which a list model has no embedding.
    # Its stock export pads with another token.
    added_tokens = tokenizer.added_tokens_decoder
    has_extra_pad = rows in added_tokens and (rows == tokenizer.pad_token_id or added_tokens[rows].content == "<pad>")
    if max(len(tokenizer), max(added_tokens, default=0) + 1) > rows + has_extra_pad:
        raise UsageError(
            f"The tokenizer has {len(tokenizer):,} tokens, more than the model's {rows:,}. After adding tokens, call "
            "model.resize_token_embeddings(len(tokenizer)) and save the model too."
        )


def load(name: ModelName, trust_remote_code: bool = False, int8: bool = False) -> ModelAndTokenizer:
    """Load a causal language model and its tokenizer, in fp32 on the best device.

    Args:
        name: A directory, a Hub id, or an ONNX export, which runs in ONNX Runtime on the CPU.
        trust_remote_code: Allow a model that brings its own code.
        int8: Run the model's 8-bit graph in ONNX Runtime.

    Returns:
        The model and the tokenizer.

    Raises:
        UsageError: If either cannot be loaded, or they do not match.
    """
    if int8 or is_export(name):
        require_onnx_runtime()
    reload_model = partial(load_model, os.path.abspath(name) if os.path.isdir(name) else name, trust_remote_code)
    if is_export(name) and is_classifier(name):
        raise UsageError(f"{name} is a classifier, not a causal language model. Run it with `slmzoo classify`.")
    if is_export(name):
        from .onnx.model import open_export

        model = open_export(Path(name), int8)
    elif int8:
        from .onnx.int8_cache import load_int8_model

        model = load_model(name, trust_remote_code)
        model = load_int8_model(reload_model, model, get_context_length(model.config))
    else:
        model = move_to_device(load_model(name, trust_remote_code), get_device())
    check_vocab_size(model, tokenizer := load_tokenizer(name, trust_remote_code))
    return model, tokenizer


def move_to_device(model: PreTrainedModel, device: torch.device) -> PreTrainedModel:
    return model.to(device)  # pyright: ignore[reportArgumentType]


def ensure_loaded(
    model: ModelName | ModelAndTokenizer, trust_remote_code: bool = False, int8: bool = False
) -> ModelAndTokenizer:
    if not isinstance(model, tuple):
        return load(model, trust_remote_code, int8)
    if int8 and get_capabilities(model[0]).onnx_precision != "int8":
        raise UsageError("For a model that is already loaded, give int8=True to slmzoo.load")
    check_vocab_size(*model)
    return get_eval_model(model[0]), model[1]


def check_depth(model: PreTrainedModel, depth: int | None) -> None:
    if depth is not None and not get_capabilities(model).max_depth:
        raise UsageError("`depth` needs a looped or routed model")
    if depth is not None and hasattr(model.config, "check_depth"):
        try:
            model.config.check_depth(depth)
        except ValueError as error:
            raise UsageError(str(error)) from error
    elif depth is not None and not 1 <= depth <= model.config.max_depth:
        # A checkpoint's own copy of the code may lack `check_depth`.
        raise UsageError(f"`depth` must be from 1 to {model.config.max_depth}")
    if depth is not None and get_capabilities(model).onnx_precision:
        cast("OnnxForCausalLM", model).sessions.open(depth)  # An export rejects any depth but its own.
