"""`slmzoo plot`."""

import os
from collections.abc import Sequence
from pathlib import Path

from ..records.run_record import RunRecord, read_record
from ..runtime.atomic_io import stage_directory
from ..runtime.errors import UsageError
from ..studies.curves import AXES, draw_curves

IMAGE_EXTENSIONS = (".png", ".svg", ".pdf")


def ensure_flops(record: RunRecord, directory: Path) -> RunRecord:
    """Measure FLOPs per token if the record lacks them, as in an unfinished run or format 1."""
    if record.training.forward_flops_per_token is None:
        from ..evaluation.flops import estimate_flops_per_token
        from ..inference.loading import load_model

        record.training.forward_flops_per_token = estimate_flops_per_token(
            load_model(directory), record.training.sequence_length or 1
        )
    return record


def plot(runs: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str], *, against: str = "tokens") -> Path:
    """Plot several runs' loss curves together.

    Args:
        runs: The runs' directories.
        out: A PNG, SVG or PDF file.
        against: The x axis: "tokens", "time" or "flops".

    Returns:
        `out`, as a path.

    Raises:
        UsageError: If a run has no curve, or an argument is invalid.
    """
    target = Path(out)
    directories = [Path(runs)] if isinstance(runs, str | os.PathLike) else [Path(run) for run in runs]
    if against not in AXES:
        raise UsageError(f"against must be one of {', '.join(AXES)}, not {against!r}")
    if target.suffix.lower() not in IMAGE_EXTENSIONS:
        raise UsageError(f"`out` must end in {', '.join(IMAGE_EXTENSIONS)}")
    names = [directory.resolve().name for directory in directories]
    records = {}
    for name, directory in zip(names, directories, strict=True):
        record = read_record(directory)
        if not record.curve or record.data is None:
            raise UsageError(f"{directory} has no training curve from `train` or `finetune` to plot")
        records[name if names.count(name) == 1 else str(directory)] = (
            ensure_flops(record, directory) if against == "flops" else record
        )
    with stage_directory(target.parent) as staging:
        draw_curves(records, against, staging / target.name)
    return target
