"""lm-evaluation-harness tasks."""

import copy
import math
import os
from collections.abc import Sequence
from importlib import import_module
from numbers import Real
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ..inference.capabilities import get_capabilities
from ..records.schema import TaskResult
from ..runtime.errors import UsageError, truncate_message
from ..runtime.state_isolation import clone_sharing_weights, preserve_rng_state

# The four tasks of the GDR authors' ablation criteria.
TASK_GROUPS = {"gdr": ("arc_challenge", "boolq", "hellaswag", "winogrande")}


def expand_tasks(tasks: str | Sequence[str | os.PathLike[str]]) -> list[str]:
    names = tasks.split(",") if isinstance(tasks, str) else map(str, tasks)
    return [task for name in names for task in TASK_GROUPS.get(name.strip(), (name.strip(),))]


def run_tasks(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerFast,
    tasks: str | Sequence[str | os.PathLike[str]],
    limit: int | None = None,
    depth: int | None = None,
) -> dict[str, TaskResult]:
    """Evaluate `tasks`: harness task names, names in TASK_GROUPS, or paths of task files."""
    try:
        harness = import_module("lm_eval")
        from lm_eval.models.huggingface import HFLM
        from lm_eval.tasks import TaskManager
    except ImportError as error:
        raise UsageError("Tasks need lm-evaluation-harness: pip install 'lm_eval>=0.4.13'") from error
    if get_capabilities(model).virtual_token_count:
        raise UsageError("The harness does not skip a PEFT prompt's virtual tokens, so its scores would be wrong")
    names: list[Any] = expand_tasks(tasks)
    # Indexing the harness's own thousands of tasks takes seconds, which local files do not need.
    manager = TaskManager(include_defaults=not all(map(os.path.isfile, names)))
    for name in names:
        if not os.path.isfile(name) and name not in manager.all_tasks:
            raise UsageError(f"{name} is neither a harness task nor a task file")
    # The harness sets the tokenizer's pad token, and seeds every random generator.
    eval_model = clone_sharing_weights(model)
    depth_options = {} if depth is None else {"depth": depth}
    eval_model.register_forward_pre_hook(lambda _, inputs, options: (inputs, options | depth_options), with_kwargs=True)
    harness_model = HFLM(eval_model, tokenizer=copy.deepcopy(tokenizer), backend="causal", batch_size=16)  # pyright: ignore[reportCallIssue]
    try:
        with preserve_rng_state():
            report = harness.simple_evaluate(
                harness_model, tasks=names, task_manager=manager, limit=limit, bootstrap_iters=0, log_samples=False
            )
    except Exception as error:  # A task's file and its dataset can fail in any way.
        raise UsageError(f"The harness could not run {', '.join(names)}: {truncate_message(error)}") from error
    return {
        task: TaskResult(extract_metrics(results), report["n-samples"].get(task, {}).get("effective"))
        for task, results in report["results"].items()
    }


def extract_metrics(results: dict[str, object]) -> dict[str, float]:
    """Return the finite metrics as Python floats, because YAML and JSON cannot always serialize NumPy's."""
    return {
        name.removesuffix(",none"): float(value)
        for name, value in results.items()
        if "," in name and "stderr" not in name and isinstance(value, Real) and math.isfinite(value)
    }
