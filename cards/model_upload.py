"""`model.push_to_hub`, through the same checks and commit as `slmzoo publish`.

The code in stored checkpoints calls `push_saved_model`, so its module, name and parameters are fixed.
"""

import filecmp
import json
import shutil
from pathlib import Path

from huggingface_hub import CommitInfo, HfApi

from ..modeling.hub_upload import CARD_FILE, PLOT_FILE, RUN_RECORD_FILE, write_minimal_card
from .hub_client import UploadPlan, commit_upload, inspect_repo, translate_hub_errors
from .upload_bundle import insert_repo_id, list_file_sizes, serialize_public_record


def add_current_card(directory: Path, source_directory: Path, repo_id: str) -> None:
    """Copy the card, record and plot from `source_directory`, if they describe the weights in `directory`."""
    weights = [parent / "model.safetensors" for parent in (source_directory, directory)]
    if not all(path.exists() for path in [*weights, source_directory / RUN_RECORD_FILE, source_directory / CARD_FILE]):
        return
    if not filecmp.cmp(*weights, shallow=False):
        return
    card = insert_repo_id((source_directory / CARD_FILE).read_text(encoding="utf-8-sig"), repo_id).encode()
    record = json.loads((source_directory / RUN_RECORD_FILE).read_bytes())
    (directory / CARD_FILE).write_bytes(card)
    (directory / RUN_RECORD_FILE).write_text(serialize_public_record(record, card), encoding="utf-8")
    if PLOT_FILE.encode() in card and (source_directory / PLOT_FILE).exists():
        shutil.copyfile(source_directory / PLOT_FILE, directory / PLOT_FILE)


def push_saved_model(
    directory: Path,
    source_directory: Path | None,
    repo_id: str,
    tags: list[str],
    *,
    replace: bool = False,
    private: bool | None = None,
    token: str | None = None,
    revision: str | None = None,
    commit_message: str | None = None,
    commit_description: str | None = None,
    create_pr: bool = False,
) -> CommitInfo:
    """Upload `directory`, which holds a saved model that was loaded from `source_directory`.

    Raises:
        UsageError: If the upload fails, or would overwrite another model or an edited card without `replace`.
    """
    api = HfApi(token=token)
    with translate_hub_errors(repo_id):
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
    if source_directory:
        add_current_card(directory, source_directory, repo_id)
    upload = UploadPlan(repo_id, directory, list_file_sizes(directory), revision=revision)
    inspect_repo(api, upload)
    if not replace:
        upload.require_consent("replace=True")
    # A card that came with a record has the scores of other weights.
    if CARD_FILE not in upload.files and (
        CARD_FILE not in upload.existing_files or RUN_RECORD_FILE in upload.existing_files
    ):
        write_minimal_card(directory, tags)
        upload.files = list_file_sizes(directory)
    return commit_upload(
        api, upload, commit_message or "Upload model", description=commit_description, create_pr=create_pr
    )
