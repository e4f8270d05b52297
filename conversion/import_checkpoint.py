"""Finding, downloading and converting an original author's checkpoint."""

import json
import os
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

from ..inference.loading import load_tokenizer, translate_load_errors
from ..preprocessing.tokenization import adopt_tokenizer
from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info
from ..runtime.state_isolation import preserve_rng_state
from .convert_gdr import convert_gdr
from .convert_gpt2 import convert_gpt2
from .convert_indic_gpt import convert_indic_gpt
from .convert_mor import convert_mor
from .state_dict_utils import ConvertedCheckpoint, read_weights

WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin", "step-*.pt")
SMALL_FILES = (
    "config.json",
    "README.md",
    "tokenizer*.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "*.model",
)


def select_weights_file(paths: list[Path], origin: object) -> Path:
    for pattern in WEIGHT_FILES:
        if matches := [path for path in paths if path.match(pattern)]:
            return max(matches)
    raise UsageError(
        f"{origin} holds none of {', '.join(WEIGHT_FILES)}. If the model is in a subfolder, name that too."
    )


def download_checkpoint(repo: str, subfolder: str) -> Path:
    """Download weights, config and tokenizer, but never code. Return the weights file."""
    with translate_load_errors(repo, "a checkpoint"):
        info = HfApi().model_info(repo)
        paths = [path for file in info.siblings or [] if (path := Path(file.rfilename)).parent == Path(subfolder)]
        requested = [path for path in paths if any(map(path.match, SMALL_FILES))]
        # A subfolder's model is under the repo's license, unless it has a card that names its own.
        requested += [Path("README.md") for file in info.siblings or [] if file.rfilename == "README.md"]
        requested.append(select_weights_file(paths, f"{repo}/{subfolder}".rstrip("/")))
        return Path([hf_hub_download(repo, path.as_posix(), revision=info.sha) for path in requested][-1])


def convert_checkpoint(weights_file: Path) -> ConvertedCheckpoint:
    content = read_weights(weights_file)
    directory = weights_file.parent
    if {"model", "config"} <= content.keys():
        return convert_gdr(content["config"], content["model"])
    try:
        settings = json.loads((directory / "config.json").read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"The weights need a valid config.json beside them ({error})") from error
    if "d_model" in settings and "context_len" in settings:
        return convert_indic_gpt(settings, content, directory)
    if settings.get("model_type") == "gpt2":
        return convert_gpt2(settings, content)
    if "recursi" in str(settings.get("model_type")) and settings["model_type"] != "mixture_of_recursion":
        return convert_mor(settings, content)
    raise UsageError(
        f"Model type {settings.get('model_type')!r} cannot be imported. The importers read the original Mixture of "
        "Recursion, GDR, Hindi and Nepali GPT and GPT-2 formats; Transformers models load as they are."
    )


def find_tokenizer(
    converted: ConvertedCheckpoint, directory: Path, explicit: str | os.PathLike[str] | None
) -> PreTrainedTokenizerFast | None:
    def fits_vocab(tokenizer: PreTrainedTokenizerFast) -> bool:
        return len(tokenizer) <= converted.config.vocab_size

    if explicit:
        if not fits_vocab(tokenizer := adopt_tokenizer(load_tokenizer(explicit))):
            raise UsageError(
                f"{explicit} has {len(tokenizer):,} tokens, more than the model's {converted.config.vocab_size:,}"
            )
        return tokenizer
    if converted.tokenizer is not None:
        return converted.tokenizer if fits_vocab(converted.tokenizer) else None
    local_directory = (
        directory if any((directory / name).exists() for name in ("tokenizer.json", "vocab.json")) else None
    )
    for location in filter(None, (local_directory, converted.published_tokenizer)):
        try:
            if fits_vocab(tokenizer := adopt_tokenizer(load_tokenizer(location))):
                return tokenizer
        except UsageError as error:
            log_info(str(error))
    return None


def build_model(converted: ConvertedCheckpoint) -> PreTrainedModel:
    with preserve_rng_state():
        model = AutoModelForCausalLM.from_config(converted.config, dtype="float32")
    model.load_state_dict(converted.weights)
    return model.eval()
