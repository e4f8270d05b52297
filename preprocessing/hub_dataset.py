"""Hub datasets, streamed."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from xxhash import xxh3_128_hexdigest

from ..runtime.atomic_io import get_cache_directory, write_text
from ..runtime.errors import UsageError, truncate_message
from ..runtime.logging_utils import log_info
from .column_selection import NumberedRows
from .json_parquet_reader import read_dataset_rows
from .sources import Source


class HubUnavailableError(UsageError):
    """The Hub did not answer, or answered with a temporary error."""


def call_with_offline_fallback[Value](purpose: object, sources: list[Source], compute: Callable[[], Value]) -> Value:
    """Return `compute()`, or while the Hub is unavailable its last result for the same `purpose` and `sources`.

    `purpose` and the result must be JSON values.
    """
    if not any(source.is_hub for source in sources):
        return compute()
    key = json.dumps([purpose, [[source.location, source.options()] for source in sources]])
    path = get_cache_directory() / "hub" / f"{xxh3_128_hexdigest(key.encode())}.json"
    try:
        result = compute()
    except HubUnavailableError:
        if not path.exists():
            raise
        log_info("The Hub is unavailable, so the cached state of its dataset is used.")
        return json.loads(path.read_bytes())
    with suppress(OSError, UsageError):  # The cache may be read-only.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_text(path, json.dumps(result))
    return result


def is_outage(error: BaseException | None) -> bool:
    while error is not None:
        if status := getattr(vars(error).get("response"), "status_code", None):
            return status == 429 or status >= 500
        # By name, since the supported clients use different HTTP libraries.
        if any(base.__name__ in ("TransportError", "ConnectionError", "TimeoutError") for base in type(error).__mro__):
            return True
        error = error.__cause__ or error.__context__
    return False


@contextmanager
def translate_dataset_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The two clients and their transports share no base class.
        reason = truncate_message(error)
        error_class = HubUnavailableError if is_outage(error) else UsageError
        raise error_class(
            f"{source.location} is no local file, and reading it from the Hub failed: {reason}"
        ) from error


def pin_revision(source: Source) -> Source:
    """Resolve the revision to a commit, so that a changed dataset is read again and a resumed run's is not."""
    if not source.is_hub:
        return source
    from huggingface_hub import dataset_info

    def fetch_revision() -> str | None:
        with translate_dataset_errors(source):
            return dataset_info(source.location, revision=source.revision).sha

    return replace(source, revision=call_with_offline_fallback("revision", [source], fetch_revision))


def stream_hub_rows(source: Source) -> NumberedRows:
    from datasets import load_dataset

    with translate_dataset_errors(source):
        rows = load_dataset(
            source.location, source.config, split=source.split, revision=source.revision, streaming=True
        )
        yield from read_dataset_rows(rows, source.column)
