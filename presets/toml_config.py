"""`--config FILE`: a command's options from TOML."""

import tomllib
from pathlib import Path
from typing import Any

from ..runtime.errors import UsageError, suggest_name

OPTION_TYPES: dict[str, type | tuple[type, ...]] = {
    **dict.fromkeys(("preset", "out", "size", "recipe", "tokenizer", "license"), str),
    **dict.fromkeys(("data", "language"), (str, list)),
    **dict.fromkeys(("max_steps", "seed"), int),
    "minutes": (int, float),
    "set": dict,
}


def read_options(path: Path) -> dict[str, Any]:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UsageError(f"{path} cannot be read as TOML: {error}") from error
    options = {name.lower().replace("-", "_").replace("licence", "license"): value for name, value in content.items()}
    for name, value in options.items():
        if name not in OPTION_TYPES:
            raise UsageError(
                f"{path}: `train` has no option {name!r}. {suggest_name(name, list(OPTION_TYPES))} "
                "Settings go under [set]."
            )
        if isinstance(value, bool) or not isinstance(value, OPTION_TYPES[name]):
            raise UsageError(f"{path}: {name} cannot be {value!r}")
    return options


def merge_options(file_options: dict[str, Any], explicit: dict[str, Any]) -> dict[str, Any]:
    """Return the file's options, overridden by the command's. A budget of either kind replaces the file's."""
    if explicit.keys() & {"max_steps", "minutes"}:
        file_options = {name: value for name, value in file_options.items() if name not in ("max_steps", "minutes")}
    return file_options | explicit | {"set": file_options.get("set", {}) | dict(explicit.get("set", {}))}
