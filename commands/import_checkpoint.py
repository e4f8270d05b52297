"""`slmzoo import`."""

import os
from pathlib import Path

from huggingface_hub import ModelCard

from ..cards.metadata import LICENSES, validate_metadata
from ..cards.update import save_with_card
from ..conversion.import_checkpoint import (
    build_model,
    convert_checkpoint,
    download_checkpoint,
    find_tokenizer,
    select_weights_file,
)
from ..inference.loading import get_display_name
from ..preprocessing.sources import HUB_ID
from ..records.run_record import RunRecord
from ..records.schema import ModelMetadata
from ..runtime.atomic_io import require_empty, stage_directory
from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info


def read_license(directory: Path) -> str | None:
    readme = directory / "README.md"
    license_id = ModelCard.load(readme, ignore_metadata_errors=True).data.get("license") if readme.exists() else None
    return license_id if license_id in LICENSES else None


def import_checkpoint(
    source: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    subfolder: str = "",
    tokenizer: str | os.PathLike[str] | None = None,
    license: str | None = None,
    language: str | list[str] | None = None,
) -> RunRecord:
    """Convert an original author's checkpoint.

    Args:
        source: A directory, a weights file, or `owner/name[/subfolder]` on the Hub.
        out: An empty directory.
        subfolder: The model's subdirectory in `source`.
        tokenizer: A tokenizer's directory or Hub id. The default is the checkpoint's or the published one.
        license: A Hub license id for the card.
        language: One or more ISO 639 codes for the card.

    Returns:
        The model's record.

    Raises:
        UsageError: If the checkpoint has an unknown format, key or setting.
    """
    target = Path(out)
    path = Path(source, subfolder)
    metadata_overrides = validate_metadata(license, language)
    require_empty(target)
    repo = "/".join(path.parts[:2])
    if path.exists():
        weights_file = select_weights_file(list(path.iterdir()), path) if path.is_dir() else path
        weights_file = (
            select_weights_file(list(path.parent.iterdir()), path) if path.name == "config.json" else weights_file
        )
        metadata = ModelMetadata(origin=get_display_name(path))
    elif HUB_ID.fullmatch(repo) and not Path(path.parts[0]).exists():
        weights_file = download_checkpoint(repo, "/".join(path.parts[2:]))
        root = weights_file.parents[len(path.parts) - 2]
        metadata = ModelMetadata(
            origin=path.as_posix(), base_model=repo, license=read_license(weights_file.parent) or read_license(root)
        )
    else:
        raise UsageError(f"{path}: no such file or directory (a Hub model is written owner/name)")

    try:
        converted = convert_checkpoint(weights_file)
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"Cannot import {source}: {error}") from error
    loaded_tokenizer = find_tokenizer(converted, weights_file.parent, tokenizer)
    config = converted.config
    if loaded_tokenizer is None:
        log_info("No tokenizer fits these weights, so only the weights were converted. --tokenizer names one.")
    else:
        config.bos_token_id = config.eos_token_id = loaded_tokenizer.eos_token_id
        config.pad_token_id = loaded_tokenizer.pad_token_id
        loaded_tokenizer.model_max_length = config.max_position_embeddings
    model = build_model(converted)
    metadata.language = [converted.language] if converted.language else None
    record = RunRecord("imported", about=metadata, parameters=model.num_parameters())
    with stage_directory(target) as staging:
        model.save_pretrained(staging)
        if loaded_tokenizer is not None:
            loaded_tokenizer.save_pretrained(staging)
        save_with_card(staging, record, metadata_overrides)
    return record
