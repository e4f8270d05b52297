"""`slmzoo card`."""

import os
from pathlib import Path

from ..cards.metadata import validate_metadata
from ..cards.three_way_merge import MergeSide
from ..cards.update import erase_samples, refresh_card
from ..modeling.hub_upload import CARD_FILE
from ..runtime.errors import UsageError


def update_card(
    model: str | os.PathLike[str],
    license: str | None = None,
    language: str | list[str] | None = None,
    no_samples: bool = False,
    prefer: MergeSide | None = None,
) -> Path:
    """Update a directory's model card, keeping the user's edits.

    Args:
        model: The model's directory.
        license: A Hub license id.
        language: One or more ISO 639 codes.
        no_samples: Erase the samples and the example prompt permanently.
        prefer: "mine" or "new": the side that wins a merge conflict.

    Returns:
        The path of the card.

    Raises:
        UsageError: If an edit conflicts with a new metric, or the weights do not match the record.
    """
    if prefer not in (None, "mine", "new"):
        raise UsageError(f"prefer must be mine or new, not {prefer!r}")
    directory = Path(model)
    metadata_overrides = validate_metadata(license, language)
    if no_samples:
        erase_samples(directory, metadata_overrides, prefer)
    else:
        refresh_card(directory, metadata_overrides, prefer)
    return directory / CARD_FILE
