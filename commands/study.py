"""`slmzoo study`."""

import tempfile
import uuid
from pathlib import Path
from typing import Any

from ..runtime.errors import UsageError
from ..studies.ablation import run_ablation
from ..studies.char_model_comparison import run_ladder
from ..studies.depth_sweep import run_depth_sweep
from ..studies.lr_sweep import run_lr_sweep
from ..training.plan import check_plan_arguments

STUDIES = {"ablation": run_ablation, "sweep": run_lr_sweep, "ladder": run_ladder, "depth": run_depth_sweep}


def study(kind: str, *arguments: Any, **options: Any) -> dict[str, Any]:
    """Start or resume a study.

    Args:
        kind: "ablation", "sweep", "ladder" or "depth".
        *arguments: The positional arguments of that study's function in `slmzoo.studies`.
        **options: Its keyword arguments.

    Returns:
        The content of `study.json`, or with `dry_run=True` a plan.

    Raises:
        UsageError: If `kind` is unknown, or the study rejects its arguments.
    """
    if kind not in STUDIES:
        raise UsageError(f"There is no study {kind!r}; choose from {', '.join(STUDIES)}")
    check_plan_arguments(options.get("dry_run", False), options.get("tflops"))
    if "out" not in options and not options.get("dry_run"):
        raise UsageError("Name the study's directory with `out`")
    options.setdefault("out", Path(tempfile.gettempdir(), uuid.uuid4().hex))  # A plan only looks there for runs.
    return STUDIES[kind](*arguments, **options)
