"""Lossless migrations from each format version of `run.json` to the next."""

from collections.abc import Callable
from typing import Any

Content = dict[str, Any]
BEFORE = " before fine-tuning"


def migrate_version_1_example(content: Content) -> Content:
    """Return the example that the stored card's snippets hold, so that erasing the samples can find it."""
    texts = content["samples"].get("texts", [])
    first_text = next((text for text in texts if text.strip()), "")
    if content["settings"].get("config", {}).get("character_level") or (
        content["settings"].get("recipe", {}).get("precision") == "fp32"
        and not content["settings"]["recipe"]["packing"]
    ):
        return {"prompt": first_text[:1], "texts": texts[:2] or [first_text[:1]] * 2}
    return {"prompt": " ".join(first_text.split()[:2])[:40] or "The"}


def migrate_version_1(content: Content) -> Content:
    migrated: Content = {name: value for name, value in content.items() if value != {}} | {"format_version": 2}
    scores = content["scores"]
    migrated["scores"] = {name: score for name, score in scores.items() if not name.endswith(BEFORE)}
    migrated["base_scores"] = {
        name.removesuffix(BEFORE): score for name, score in scores.items() if name.endswith(BEFORE)
    }
    migrated["example"] = migrate_version_1_example(content)
    if content["settings"]:
        migrated["settings"]["recipe"] = {"warm_start": False, "drop_copies": False} | content["settings"]["recipe"]
    if content["data"]:
        migrated["data"]["version"] = 1
    # Format 1 did not distinguish erased samples from samples that were never generated.
    requested_samples = content["status"] == "finished" and content["settings"].get("recipe", {}).get("samples")
    migrated["samples_erased"] = bool(requested_samples and not content["samples"])
    return migrated


MIGRATIONS: dict[int, Callable[[Content], Content]] = {1: migrate_version_1}
