"""`slmzoo reproduce`."""

import os
from pathlib import Path
from typing import Any

from ..preprocessing.sources import DataArgument
from ..records.schema import TrainingBudget
from ..runtime.errors import UsageError
from ..studies.publications import PUBLICATIONS
from ..studies.reproduction import Experiment, run_reproduction
from ..training.plan import check_plan_arguments


def reproduce(
    name: str,
    data: DataArgument | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    minutes: float | None = None,
    seeds: int | None = None,
    dry_run: bool = False,
    tflops: float | None = None,
) -> dict[str, Any]:
    """Run a write-up's own experiment, with its published sizes, data and recipe. The same call resumes it.

    Args:
        name: "mor", "gdr", "hindi", "nepali", "c4" or "names".
        data: Other data than the write-up's, as for `train`.
        out: The directory of the runs and the report. The default is `runs/reproduce-NAME`.
        minutes: Scale the experiment down to this much training time in all.
        seeds: For "gdr", the number of seeds. The default is the authors' five.
        dry_run: Return a plan instead, with the authors' own cost, and write nothing.
        tflops: With `dry_run`, plan for a machine that sustains this many TFLOP/s.

    Returns:
        The content of `study.json`, whose `figures` hold ours beside the published ones; or the plan.

    Raises:
        UsageError: If an argument or the data is invalid, or `out` holds another study.
    """
    if name not in PUBLICATIONS:
        raise UsageError(f"There is no reproduction {name!r}; choose from {', '.join(PUBLICATIONS)}")
    publication = PUBLICATIONS[name]
    if seeds is not None and publication.experiment != "ablation":
        raise UsageError(f"`seeds` is for an ablation, and {name} is not one")
    check_plan_arguments(dry_run, tflops)
    budget = TrainingBudget(minutes=minutes)
    experiment = Experiment(publication, data, Path(out or f"runs/reproduce-{name}"), 5 if seeds is None else seeds)
    if not dry_run:
        return run_reproduction(name, experiment, budget.minutes)
    plan = experiment.execute(experiment.choose_scale(budget.minutes, tflops), True, tflops)
    return plan | {"study": "reproduction", "published_cost": publication.cost}
