"""Downloading files from URLs, with a cache that is revalidated by conditional requests."""

import hashlib
import json
import shutil
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import xxhash

from ..runtime.atomic_io import get_cache_directory, stage_directory
from ..runtime.errors import UsageError
from ..runtime.logging_utils import log_info
from .sources import Source

VALIDATORS = {"ETag": "If-None-Match", "Last-Modified": "If-Modified-Since"}
METADATA_FILE = ".receipt.json"


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # pyright: ignore[reportArgumentType]


def get_conditional_headers(cached_path: Path) -> dict[str, str] | None:
    """Return the headers that revalidate the file `cached_path`, or None if it is missing or damaged."""
    try:
        metadata = json.loads(cached_path.with_name(METADATA_FILE).read_bytes())
        return dict(metadata["conditions"]) if metadata["digest"] == hash_file(cached_path) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def download_file(source: Source) -> Path:
    directory = get_cache_directory() / "downloads" / hashlib.sha256(source.location.encode()).hexdigest()[:16]
    cached_path = directory / (source.name.strip(".") or "download")
    conditional_headers = get_conditional_headers(cached_path)
    try:
        response = urlopen(Request(source.location, headers=conditional_headers or {}), timeout=30)
    except (OSError, HTTPException, ValueError) as error:
        status = None
        if isinstance(error, HTTPError):
            status = error.code
            error.close()
        if conditional_headers is None or (status and 400 <= status < 500):
            raise UsageError(f"Could not fetch {source.name} ({error}). Pass a copy with `data`.") from error
        if status != 304:
            log_info(f"Could not check whether {source.name} has changed ({error}), so the cached file is used.")
        return cached_path
    with response, stage_directory(directory) as staging:
        with (staging / cached_path.name).open("wb") as file:
            try:
                shutil.copyfileobj(response, file, 2**20)
                is_complete = not response.length
            except (HTTPException, ConnectionError, TimeoutError):
                is_complete = False
        if not is_complete:
            raise UsageError(f"The connection dropped while fetching {source.name}. Run the command again.")
        conditional_headers = {
            request_header: response.headers[response_header]
            for response_header, request_header in VALIDATORS.items()
            if response.headers[response_header]
        }
        metadata = {"digest": hash_file(staging / cached_path.name), "conditions": conditional_headers}
        (staging / METADATA_FILE).write_text(json.dumps(metadata), encoding="utf-8")
    return cached_path
