"""Staging a model's files for upload, and publishing for ZooTrainer."""

from collections.abc import Sequence
from pathlib import Path

from huggingface_hub import CommitInfo, HfApi

from ..preprocessing.sources import HUB_ID
from ..records.run_record import RunRecord
from ..records.weights_digest import read_verified_record
from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info
from ..runtime.temporary import create_private_directory
from .hub_client import UploadPlan, commit_upload, inspect_repo, translate_hub_errors, validate_card
from .render import format_family_links
from .three_way_merge import ParsedCard, ThreeWayMerger
from .update import merge_card, render_generated_card
from .upload_bundle import add_onnx, assemble_upload, check_loads, insert_repo_id, list_file_sizes


def build_repo_ids(directories: list[Path], repo: str) -> list[str]:
    """Return one repo id for each directory. In a family, each is `repo` plus the directory's name."""
    owner, _, family = repo.rpartition("/")
    names = [directory.resolve().name for directory in directories]
    repos = [f"{owner}/{name}" if name.startswith(f"{family}-") else f"{repo}-{name}" for name in names]
    repos = repos if len(directories) > 1 else [repo]
    for name in repos:
        repo_name = name.rpartition("/")[2]
        is_invalid = "--" in name or ".." in name or name.endswith(("-", ".", ".git")) or len(repo_name) > 96
        if is_invalid or not name.isascii() or not HUB_ID.fullmatch(name):
            raise UsageError(
                f"{name!r} is not a Hub repo name: write OWNER/NAME in letters, digits and single - _ or ."
            )
    if len(set(repos)) < len(repos):
        raise UsageError("The directories of a family need different names")
    return repos


def render_upload_card(
    directory: Path, record: RunRecord, metadata_overrides: dict[str, object], repo: str, family: dict[str, str]
) -> str:
    """Return the directory's own card, with its repo's name in the snippets and links to the rest of its family."""
    card, _ = merge_card(directory, record, metadata_overrides)
    if len(family) > 1:
        unlinked, linked = (
            ParsedCard.parse(render_generated_card(directory, record, links))
            for links in ("", format_family_links(family, repo))
        )
        card, _ = ThreeWayMerger("mine").cards(unlinked, card, linked)
    return insert_repo_id(str(card), repo)


def stage_uploads(
    directories: list[Path],
    repos: list[str],
    metadata_overrides: dict[str, object],
    temp_directory: Path,
    exports: Sequence[Path] = (),
) -> list[UploadPlan]:
    """Write exactly what will be uploaded below `temp_directory`, and check it offline."""
    records = list(map(read_verified_record, directories))
    family = {name: record.about.summary or record.kind for name, record in zip(repos, records, strict=True)}
    targets = [temp_directory / repo.replace("/", "--") for repo in repos]
    for directory, record, repo, target in zip(directories, records, repos, targets, strict=True):
        assemble_upload(
            directory, record, render_upload_card(directory, record, metadata_overrides, repo, family), target
        )
    if exports:
        add_onnx(exports, targets)
    uploads = [UploadPlan(repo, target, list_file_sizes(target)) for repo, target in zip(repos, targets, strict=True)]
    log_info("Checking that the files load and generate without slmzoo")
    check_loads([upload.folder for upload in uploads])
    return uploads


def publish_trainer_output(
    api: HfApi, directory: Path, repo: str, message: str, revision: str | None, public: bool, replace: bool
) -> CommitInfo:
    """Publish a Trainer's output directory. `public` applies only to a new repo."""
    with translate_hub_errors(repo):
        repo = repo if "/" in repo else f"{api.whoami()['name']}/{repo}"
    with create_private_directory() as temp_directory:
        (upload,) = stage_uploads([directory], build_repo_ids([directory], repo), {}, temp_directory)
        upload.revision = revision
        inspect_repo(api, upload)
        upload.public = upload.public if upload.exists else public
        if not replace:
            upload.require_consent("replace=True")
        validate_card(api, upload)
        return commit_upload(api, upload, message)
