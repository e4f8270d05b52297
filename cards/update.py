"""Updating a directory's card from its record, with the user's edits."""

import json
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from ..modeling.hub_upload import CARD_FILE, PLOT_FILE
from ..records.run_record import RECORD_FILE, RunRecord, read_record
from ..records.schema import ModelMetadata
from ..records.weights_digest import hash_weight_files, read_verified_record
from ..runtime.atomic_io import get_cache_directory, stage_directory, write_text
from ..runtime.dataclass_utils import from_json
from ..runtime.errors import UsageError, truncate_message
from .config_summary import describe_architecture
from .metadata import to_list
from .plots import plot_losses
from .render import render_card
from .three_way_merge import MergeSide, ParsedCard, ThreeWayMerger, is_code_block

# The card as last generated. Any difference from README.md is the user's edit.
MERGE_BASE_FILE = ".generated-card.json"
SAMPLES_HEADING = "## Samples"
# In cards of format 1: a claim that nothing checked, and a mark that edits no longer need.
OUTDATED_SENTENCES = (
    "The weights were chosen on validation text, so the test row is the unbiased one.",
    "<!-- Your notes: whatever follows this line is kept when the card is made again. -->",
)


class MergeConflictError(UsageError):
    """The user's edit and a new metric changed the same part of a card."""


def read_text(path: Path) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig") if path.exists() else None
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it so, and its edits will be kept") from error


def render_generated_card(directory: Path, record: RunRecord, family: str = "") -> str:
    record.architecture = describe_architecture(directory, record)
    return render_card(record, (directory / "tokenizer_config.json").exists(), family)


def read_merge_base(directory: Path) -> ParsedCard:
    """Return the stored merge base. Without one, as in format 1 or a Hub download, generate it from the record."""
    with suppress(OSError, ValueError):
        return from_json(ParsedCard, json.loads((directory / MERGE_BASE_FILE).read_bytes()))
    return ParsedCard.parse(
        render_generated_card(directory, read_record(directory)) if (directory / RECORD_FILE).exists() else ""
    )


def write_merge_base(base: ParsedCard, directory: Path) -> None:
    write_text(directory / MERGE_BASE_FILE, json.dumps(asdict(base), ensure_ascii=False))


def save_merge_base(directory: Path) -> None:
    """Store the merge base. Call this before the record changes without the card."""
    if (directory / CARD_FILE).exists() and (directory / "config.json").exists():
        read_card(directory)  # A broken header should stop a run at its start, not at its end.
        write_merge_base(read_merge_base(directory), directory)


def read_card(directory: Path) -> ParsedCard | None:
    if (text := read_text(directory / CARD_FILE)) is None:
        return None
    for sentence in OUTDATED_SENTENCES:
        text = text.replace(sentence, "")
    return ParsedCard.parse(text, directory / CARD_FILE)


def adopt_header(
    metadata: ModelMetadata, edited: ParsedCard, base: ParsedCard, metadata_overrides: dict[str, object]
) -> None:
    """Copy a license or language that the user wrote in the header to `metadata`, unless an option overrides it."""
    for name in ("license", "language"):
        written = edited.header.get(name)
        if name in metadata_overrides:
            edited.header[name] = metadata_overrides[name]
        elif written != base.header.get(name):
            values = None if written is None else [value for value in to_list(written) if isinstance(value, str)]
            setattr(metadata, name, values[0] if values and name == "license" else values or None)
            base.header[name] = None


def merge_card(
    directory: Path,
    record: RunRecord,
    metadata_overrides: dict[str, object] | None = None,
    prefer: MergeSide | None = None,
) -> tuple[ParsedCard, ParsedCard]:
    """Return the card for `record` with the user's edits, and its merge base.

    Raise MergeConflictError on a conflict.
    """
    vars(record.about).update(metadata_overrides or {})
    if (edited := read_card(directory)) is None:
        generated = ParsedCard.parse(render_generated_card(directory, record))
        return generated, generated
    base = read_merge_base(directory)
    adopt_header(record.about, edited, base, metadata_overrides or {})
    merger = ThreeWayMerger(prefer)
    card, next_base = merger.cards(base, edited, ParsedCard.parse(render_generated_card(directory, record)))
    if merger.conflicts:
        edited_text, new = merger.conflicts[0]
        raise MergeConflictError(
            f"Your edit of {directory / CARD_FILE} collides with a new figure. You wrote "
            f"{truncate_message(edited_text, 150)!r}, "
            f"where the card would now have {truncate_message(new or 'nothing', 150)!r}. The card is unchanged and "
            "all results are saved. Settle it with `slmzoo card DIR --prefer mine` or `--prefer new`."
        )
    return card, next_base


def save_with_card(
    directory: Path,
    record: RunRecord,
    metadata_overrides: dict[str, object] | None = None,
    prefer: MergeSide | None = None,
) -> None:
    """Write the card, and then `record` with the digest of the directory's weights."""
    record.weights_digest, _ = hash_weight_files(directory)
    try:
        card, base = merge_card(directory, record, metadata_overrides, prefer)
    except UsageError:
        # Results must not be lost to a problem in the card.
        if (directory / RECORD_FILE).exists():
            write_merge_base(read_merge_base(directory), directory)
            record.save(directory)
        raise
    write_card(directory, record, card, base)


def write_card(directory: Path, record: RunRecord, card: ParsedCard, base: ParsedCard) -> None:
    with stage_directory(directory) as staging:
        (staging / CARD_FILE).write_text(str(card), encoding="utf-8", newline="\n")
        write_merge_base(base, staging)
        if record.curve:
            plot_losses(record, staging / PLOT_FILE)
    record.save(directory)


def get_sample_openings(record: RunRecord) -> list[str]:
    texts = record.samples.texts if record.samples else []
    return [line[:40] for text in texts for line in text.strip().splitlines()[:1]]


def remove_samples(
    directory: Path, record: RunRecord, card: ParsedCard, base: ParsedCard
) -> tuple[ParsedCard, ParsedCard]:
    """Erase the samples and the example from the record, and from the card wherever they stand."""
    prefixes = get_sample_openings(record)
    example = record.example
    record.samples = None
    record.example = None
    record.samples_erased = True
    card, base = ThreeWayMerger("mine").cards(base, card, ParsedCard.parse(render_generated_card(directory, record)))
    base.sections.pop(SAMPLES_HEADING, None)

    def is_sample(unit: str, heading: str) -> bool:
        # A card from the Hub has samples that its record does not know.
        lines = unit.split("\n")[1:2] if is_code_block(unit) and not unit.startswith("```python") else []
        return any(heading == SAMPLES_HEADING or line.strip().startswith(tuple(prefixes)) for line in lines)

    for heading, units in card.sections.items():
        retained = [unit for unit in units if not is_sample(unit, heading)]
        if example:  # In a snippet that the user has changed.
            retained = [
                unit.replace(repr(example.texts), "[]").replace(f"({example.prompt!r},", "('',") for unit in retained
            ]
        card.sections[heading] = retained
    return card, base


def get_dry_run_directory() -> Path:
    return get_cache_directory() / "uploads"


def delete_dry_runs(record: RunRecord) -> None:
    """Delete the dry-run uploads of models that were trained on the same data, whose cards have samples."""
    for path in get_dry_run_directory().glob(f"*/*/{RECORD_FILE}"):
        if record.data and path.exists() and record.data.fingerprint.encode() in path.read_bytes():
            shutil.rmtree(path.parent)


def erase_samples(directory: Path, metadata_overrides: dict[str, object], prefer: MergeSide | None) -> None:
    """Erase the samples from the run in `directory`, from its archived states and from its dry-run uploads."""
    record = read_verified_record(directory)
    prefixes = get_sample_openings(record)
    card, base = remove_samples(directory, record, *merge_card(directory, record, metadata_overrides, prefer))
    if any(len(prefix) > 20 and prefix in str(card) for prefix in prefixes):
        raise UsageError(f"Your own text in {directory / CARD_FILE} quotes a sample. Remove that, and run this again.")
    delete_dry_runs(record)
    write_card(directory, record, card, base)
    for archived_record in directory.glob(f"finished-*/{RECORD_FILE}"):
        erase_samples(archived_record.parent, {}, "mine")


def write_export_card(source_directory: Path, export_directory: Path, record: RunRecord) -> None:
    """Write the card and record of a Transformers export: the source's, with its edits and without its samples."""
    if (source_directory / CARD_FILE).exists():
        shutil.copyfile(source_directory / CARD_FILE, export_directory / CARD_FILE)
        write_merge_base(read_merge_base(source_directory), export_directory)
    record.weights_digest, _ = hash_weight_files(export_directory)
    card, base = remove_samples(export_directory, record, *merge_card(export_directory, record, prefer="new"))
    write_card(export_directory, record, card, base)
    # It holds whatever the user deleted from the card.
    (export_directory / MERGE_BASE_FILE).unlink()


def refresh_card(directory: Path, metadata_overrides: dict[str, object], prefer: MergeSide | None = None) -> None:
    record = read_verified_record(directory)
    write_card(directory, record, *merge_card(directory, record, metadata_overrides, prefer))
