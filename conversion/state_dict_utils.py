"""Reading foreign weight files safely, and renaming their keys."""

import pickle
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedTokenizerFast

from ..runtime.errors import UsageError

StateDict = dict[str, Tensor]


@dataclass
class ConvertedCheckpoint:
    config: PreTrainedConfig
    weights: StateDict
    # Where the matching tokenizer may be found, if not beside the weights.
    published_tokenizer: str | None = None
    tokenizer: PreTrainedTokenizerFast | None = None
    language: str | None = None


def read_weights(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise UsageError(f"{path} is not a file of plain tensors; pickled objects are never loaded") from error
    except (SafetensorError, RuntimeError, EOFError, OSError, KeyError, IndexError) as error:
        raise UsageError(f"{path} cannot be read as weights: {str(error)[:200]}") from error
    if not isinstance(content, dict):
        raise UsageError(f"{path} does not hold named weights")
    return content


def format_key_list(names: Iterable[str]) -> str:
    ordered = sorted(names)
    return ", ".join(ordered[:12]) + (f" and {len(ordered) - 12} more" if len(ordered) > 12 else "")


def check_settings(settings: dict[str, Any], required: str, optional: str = "") -> None:
    """Reject unknown settings by name, because they might change what the model computes."""
    if missing := set(required.split()) - settings.keys():
        raise UsageError(f"The checkpoint's config lacks {format_key_list(missing)}")
    if unknown := settings.keys() - {*required.split(), *optional.split()}:
        raise UsageError(
            f"The checkpoint's config has settings that this importer does not know: {format_key_list(unknown)}"
        )


def rename_weights(weights: StateDict, rules: dict[str, str], config: PreTrainedConfig) -> StateDict:
    """Apply each of `rules` in turn, decide whether the head is tied, and require exactly the model's keys."""
    renamed = {}
    originals = {}
    for original, tensor in weights.items():
        name = original
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        if name:
            renamed[name] = tensor
            originals[name] = original
    head = renamed.get("lm_head.weight")
    embedding = renamed.get("model.embed_tokens.weight")
    config.tie_word_embeddings = head is None or (embedding is not None and torch.equal(head, embedding))
    with torch.device("meta"):
        expected = AutoModelForCausalLM.from_config(config).state_dict()
    if config.tie_word_embeddings and embedding is not None:
        renamed["lm_head.weight"] = embedding
    if unknown := renamed.keys() - expected.keys():
        raise UsageError(
            "The checkpoint has keys that this importer does not know: "
            f"{format_key_list(originals[name] for name in unknown)}"
        )
    if missing := expected.keys() - renamed.keys():
        raise UsageError(f"The checkpoint lacks the weights for {format_key_list(missing)}")
    if misshapen := [originals.get(name, name) for name in expected if renamed[name].shape != expected[name].shape]:
        raise UsageError(
            f"These weights do not have the shape that the config gives them: {format_key_list(misshapen)}"
        )
    return renamed
