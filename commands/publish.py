"""`slmzoo publish`."""

import os
import shutil
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from huggingface_hub import HfApi, get_token
from xxhash import xxh3_64_hexdigest

from ..cards.hub_client import UploadPlan, commit_upload, inspect_repo, translate_hub_errors, validate_card
from ..cards.metadata import validate_metadata
from ..cards.staging import build_repo_ids, stage_uploads
from ..cards.update import get_dry_run_directory
from ..inference.onnx.constants import is_export
from ..records.weights_digest import read_verified_record
from ..runtime.errors import UsageError
from ..runtime.temporary import create_private_directory
from .card import update_card

PathLike = str | os.PathLike[str]


def to_paths(provided: PathLike | Sequence[PathLike]) -> list[Path]:
    return [Path(provided)] if isinstance(provided, str | os.PathLike) else [Path(entry) for entry in provided]


def create_dry_run_directory(repo: str) -> Path:
    directory = get_dry_run_directory() / xxh3_64_hexdigest(repo.encode())
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(0o700, parents=True)
    return directory


def add_collection(api: HfApi, repo: str, uploads: list[UploadPlan], public: bool) -> None:
    owner, title = repo.split("/")
    with translate_hub_errors(repo):
        collection = api.create_collection(title, namespace=owner, private=not public, exists_ok=True)
        if public and collection.private:
            api.update_collection_metadata(collection.slug, private=False)
        for upload in uploads:
            api.add_collection_item(collection.slug, upload.repo, "model", exists_ok=True)
            upload.collection_url = collection.url


def publish(
    model: PathLike | Sequence[PathLike],
    repo: str,
    *,
    onnx: PathLike | Sequence[PathLike] = (),
    public: bool = False,
    replace: bool = False,
    dry_run: bool = False,
    license: str | None = None,
    language: str | list[str] | None = None,
    token: str | None = None,
) -> list[UploadPlan]:
    """Check a model offline, and upload it to the Hub in one commit.

    Args:
        model: A directory. Several become one repo each, in a collection.
        repo: `OWNER/NAME` of the repo, or of the collection.
        onnx: ONNX exports of these models, to upload with them.
        public: Make the repo public. A new repo is otherwise private.
        replace: Allow overwriting another model, or a card that was edited on the Hub.
        dry_run: Write nothing to the Hub, and leave each upload's files in its `folder`.
        license: A Hub license id for the card.
        language: One or more ISO 639 codes for the card.
        token: A Hub token with write access. The default is the stored one.

    Returns:
        One upload for each model.

    Raises:
        UsageError: If a check or the upload fails.
    """
    directories = to_paths(model)
    repos = build_repo_ids(directories, repo)
    metadata_overrides = validate_metadata(license, language)
    has_token = bool(token or get_token())
    for directory in directories:
        if is_export(directory):
            raise UsageError(
                f"{directory} is an ONNX export. Publish the model that it came from, with `onnx` {directory}."
            )
        read_verified_record(directory)
    if not dry_run and not has_token:
        raise UsageError("There is no Hub token. Run `hf auth login`, or set HF_TOKEN to a token that can write.")
    api = HfApi(token=token)
    with nullcontext(create_dry_run_directory(repo)) if dry_run else create_private_directory() as temp_directory:
        uploads = stage_uploads(directories, repos, metadata_overrides, temp_directory, to_paths(onnx))
        for upload in uploads:
            upload.public = public
            if has_token:  # Without a token, a private repo appears not to exist.
                inspect_repo(api, upload, allows_failure=dry_run)
            if replace:
                upload.conflict = None
        if dry_run:
            return uploads
        # Validate every upload before creating any repo.
        for upload in uploads:
            upload.require_consent("`replace`")
            validate_card(api, upload)
        for directory, upload in zip(directories, uploads, strict=True):
            if metadata_overrides:
                update_card(directory, license, language)
            commit_upload(api, upload, "Publish with slmzoo", make_public=public)
    if len(uploads) > 1:
        add_collection(api, repo, uploads, public)
    return uploads
