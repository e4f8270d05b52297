"""Paths of slmzoo's metric modules, for `evaluate.load`."""

from pathlib import Path

from ..runtime.errors import UsageError


def metric_path(name: str) -> str:
    """Return the path of an `evaluate` module, for `evaluate.load`.

    Args:
        name: "bits_per_byte" or "repetition".

    Returns:
        The module's directory.

    Raises:
        UsageError: If there is no such metric.
    """
    directory = Path(__file__).with_name("metrics") / name
    if not (directory / f"{name}.py").is_file():
        raise UsageError(f"There is no metric {name!r}; choose bits_per_byte or repetition")
    return str(directory)
