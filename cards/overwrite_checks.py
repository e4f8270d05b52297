"""What an upload would overwrite in a Hub repo."""

import json
from pathlib import Path
from typing import Any

from ..modeling.hub_upload import CARD_FILE, CONFIG_FILE, ONNX_CONFIG_FILE, ONNX_GRAPHS, RUN_RECORD_FILE
from .upload_bundle import hash_card

INSPECTED_FILES = (CARD_FILE, RUN_RECORD_FILE, CONFIG_FILE)
SHAPE_FIELDS = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")


def get_run_identity(record: dict[str, Any]) -> object:
    """Return the fields that stay the same when a run is extended or scored again."""
    if record.get("settings"):
        identity_fields = ("preset", "size", "seed", "base_weights")
        return [record["settings"].get(name) for name in identity_fields], (record.get("data") or {}).get("fingerprint")
    return record.get("run_id") or record.get("weights_digest")


def is_same_run(local: dict[str, Any], remote: dict[str, Any]) -> bool:
    """Compare two records. A setting that only one of them has came with a later release, and is ignored."""

    def settings_agree(group: str) -> bool:
        local_settings, remote_settings = (
            (record.get("settings") or {}).get(group) or {} for record in (local, remote)
        )
        return all(remote_settings.get(name, value) == value for name, value in local_settings.items())

    return get_run_identity(local) == get_run_identity(remote) and settings_agree("recipe") and settings_agree("config")


def parse_json_object(content: bytes | None) -> dict[str, Any]:
    try:
        return dict(json.loads(content or "{}"))
    except (ValueError, TypeError):
        return {}


def find_overwrite_conflict(staged: Path, present: list[str], remote_files: dict[str, bytes]) -> str | None:
    """Return why `staged` must not overwrite a repo, or None. `remote_files` holds the repo's INSPECTED_FILES."""
    local = parse_json_object((staged / RUN_RECORD_FILE).read_bytes() if (staged / RUN_RECORD_FILE).exists() else None)
    remote = parse_json_object(remote_files.get(RUN_RECORD_FILE))
    card = remote_files.get(CARD_FILE)
    if any(name.endswith((".safetensors", ".bin", ".pt", ".gguf", ".onnx")) for name in present):
        # With no record on either side, new weights of the same shape are taken for an update.
        config = parse_json_object((staged / CONFIG_FILE).read_bytes())
        remote_config = parse_json_object(remote_files.get(CONFIG_FILE))
        has_same_shape = all(config.get(name) == remote_config.get(name) for name in SHAPE_FIELDS)
        if not (is_same_run(local, remote) if local or remote else has_same_shape):
            return "holds another model"
        if local.get("settings") and local.get("training", {}).get("steps", 0) < remote.get("training", {}).get(
            "steps", 0
        ):
            return "holds a later state of this run"
    if card and (staged / CARD_FILE).exists():
        known_digests = (remote.get("card_digest"), hash_card((staged / CARD_FILE).read_bytes()))
        if hash_card(card) not in known_digests:
            return "has a card that was written or edited on the Hub"
    return None


def list_outdated_graphs(staged: Path, present: list[str], remote_files: dict[str, bytes]) -> list[str]:
    """Return the repo's ONNX files, unless they are known to be of the staged weights and nothing replaces them."""
    local_digest = parse_json_object(
        (staged / RUN_RECORD_FILE).read_bytes() if (staged / RUN_RECORD_FILE).exists() else None
    ).get("weights_digest")
    is_current = local_digest and local_digest == parse_json_object(remote_files.get(RUN_RECORD_FILE)).get(
        "weights_digest"
    )
    if ONNX_CONFIG_FILE not in present or (is_current and not (staged / ONNX_CONFIG_FILE).exists()):
        return []
    return [name for name in (ONNX_CONFIG_FILE, *ONNX_GRAPHS) if name in present and not (staged / name).exists()]
