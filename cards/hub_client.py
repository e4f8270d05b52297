"""The Hub client: inspecting a repo, and committing to it."""

import hashlib
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from huggingface_hub import CommitInfo, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

from ..modeling.hub_upload import CARD_FILE
from ..runtime.errors import UsageError, truncate_message
from ..runtime.logging_utils import log_info
from .overwrite_checks import INSPECTED_FILES, find_overwrite_conflict, list_outdated_graphs
from .upload_bundle import list_stale_files


@dataclass
class UploadPlan:
    repo: str
    # The staged files. The directory is deleted afterwards, except in a dry run.
    folder: Path
    # Sizes in bytes, by name.
    files: dict[str, int]
    # Whether anyone could see it.
    public: bool = False
    # Whether the repo is there already; None if the Hub was not asked.
    exists: bool | None = None
    existing_files: list[str] = field(default_factory=list)
    replaced: list[str] = field(default_factory=list)
    deleted: list[str] = field(default_factory=list)
    # What the upload would overwrite, which needs `replace`.
    conflict: str | None = None
    # The branch, and its commit when it was inspected.
    revision: str | None = None
    parent: str | None = None
    # None after a dry run.
    url: str | None = None
    changed: bool = False
    collection_url: str | None = None

    def require_consent(self, option: str) -> None:
        if self.conflict:
            raise UsageError(
                f"Nothing was uploaded: {self.repo} {self.conflict}. Choose another repo, or pass {option}."
            )


def iterate_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def describe_hub_error(error: Exception, repo: str) -> str:
    retry_hint = "Running the same command again finishes the job."
    response = next((vars(cause)["response"] for cause in iterate_causes(error) if "response" in vars(cause)), None)
    if response is None:
        # By name, since the supported clients use different HTTP libraries.
        class_names = {error_class.__name__ for cause in iterate_causes(error) for error_class in type(cause).__mro__}
        is_connection_error = not class_names.isdisjoint({"TransportError", "ConnectionError", "TimeoutError"})
        message = f"The upload to {repo} did not finish ({truncate_message(error, 300)})."
        return f"{message} {retry_hint}" if is_connection_error else message
    server_message = next(
        filter(None, (getattr(cause, "server_message", None) for cause in iterate_causes(error))), None
    )
    status = response.status_code
    detail = f" It said: {truncate_message(server_message, 300)}" if server_message else ""
    if status == 401:
        return f"The Hub did not accept your token. Run `hf auth login` with a token that can write.{detail}"
    if status == 403:
        return f"The Hub rejected the write to {repo}, for the token's permissions or a storage limit.{detail}"
    if status == 429:
        return f"The Hub is limiting your requests. Wait a few minutes. {retry_hint}{detail}"
    if status >= 500:
        return f"The upload to {repo} did not finish (the Hub's error {status}). {retry_hint}{detail}"
    if status == 412:
        return f"{repo} changed during the upload, so nothing was committed. Look at it before you publish again."
    return f"The Hub rejected the upload to {repo} (status {status}).{detail}"


@contextmanager
def translate_hub_errors(repo: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # The client, its HTTP library and its upload workers share no base class.
        raise UsageError(describe_hub_error(error, repo)) from error


def differs_from_remote(path: Path, remote: RepoSibling) -> bool:
    with path.open("rb") as file:
        if remote.lfs:
            return hashlib.file_digest(file, "sha256").hexdigest() != remote.lfs.sha256
        return hashlib.sha1(b"blob %d\0%b" % (path.stat().st_size, file.read())).hexdigest() != remote.blob_id


def read_repo(api: HfApi, upload: UploadPlan) -> None:
    try:
        try:
            info = api.model_info(upload.repo, revision=upload.revision, files_metadata=True)
        except RevisionNotFoundError:  # A new branch starts from the main one.
            info = api.model_info(upload.repo, files_metadata=True)
    except RepositoryNotFoundError:
        upload.exists = False
        return
    present = {file.rfilename: file for file in info.siblings or []}
    with tempfile.TemporaryDirectory() as temp_directory:
        paths = (
            api.hf_hub_download(upload.repo, name, revision=info.sha, local_dir=temp_directory)
            for name in INSPECTED_FILES
            if name in present
        )
        remote = {Path(path).name: Path(path).read_bytes() for path in paths}
    upload.exists = True
    upload.public = upload.public or not info.private
    upload.parent = info.sha
    upload.conflict = find_overwrite_conflict(upload.folder, list(present), remote)
    upload.replaced = [
        name for name in upload.files if name in present and differs_from_remote(upload.folder / name, present[name])
    ]
    upload.deleted = list_stale_files(present, upload.files)
    upload.existing_files = list(present)
    upload.deleted += list_outdated_graphs(upload.folder, list(present), remote)


def inspect_repo(api: HfApi, upload: UploadPlan, allows_failure: bool = False) -> None:
    """Fill in what `upload` would change in its repo. With `allows_failure`, an unreachable Hub is only logged."""
    try:
        with translate_hub_errors(upload.repo):
            read_repo(api, upload)
    except UsageError as error:
        if not allows_failure:
            raise
        log_info(f"Could not look at {upload.repo}. {error}")


def validate_card(api: HfApi, upload: UploadPlan) -> None:
    """Validate the card on the Hub, whose rules may be newer. `ModelCard.validate` takes no endpoint or token."""
    body = {"repoType": "model", "content": (upload.folder / CARD_FILE).read_text(encoding="utf-8")}
    with translate_hub_errors(upload.repo):
        response = get_session().post(
            f"{api.endpoint}/api/validate-yaml", json=body, headers=build_hf_headers(token=api.token)
        )
        if response.status_code == 400:
            reasons = "; ".join(str(entry.get("message")) for entry in response.json().get("errors", []))
            raise UsageError(
                f"Nothing was uploaded: the Hub rejects the card's header ({reasons or response.text[:300]})"
            )
        hf_raise_for_status(response)


def commit_upload(
    api: HfApi,
    upload: UploadPlan,
    message: str,
    make_public: bool = False,
    description: str | None = None,
    create_pr: bool = False,
) -> CommitInfo:
    """Commit `upload`. A new repo gets `upload.public`; an existing one becomes public only with `make_public`."""
    if upload.public:
        log_info(f"Uploading to {upload.repo}, which {'will be' if make_public else 'is'} public: anyone can read it.")
    operations = [
        *(CommitOperationAdd(name, upload.folder / name) for name in upload.files),
        *map(CommitOperationDelete, upload.deleted),
    ]
    with translate_hub_errors(upload.repo):
        if not upload.exists:
            api.create_repo(upload.repo, private=not upload.public)
        if upload.revision and not upload.revision.startswith("refs/pr") and not create_pr:
            api.create_branch(upload.repo, branch=upload.revision, exist_ok=True)
        result = api.create_commit(
            upload.repo,
            operations,
            commit_message=message,
            commit_description=description,
            create_pr=create_pr,
            revision=upload.revision,
            parent_commit=upload.parent,
        )
        if make_public and upload.exists:
            api.update_repo_settings(upload.repo, private=False)
    upload.url = f"{api.endpoint}/{upload.repo}"
    upload.changed = result.oid != upload.parent
    return result
