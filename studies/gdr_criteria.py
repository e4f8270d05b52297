"""The GDR authors' own tests of their hypothesis."""

import math
from statistics import fmean
from typing import Any

from ..evaluation.lm_eval_tasks import TASK_GROUPS

GDR_PAIRS = (("gdr-d", "gdr-b"), ("gdr-d", "gdr-c"), ("gdr-d-nogeo", "gdr-b"))


def check_seed_gate(d: list[float], b: list[float]) -> str:
    wins = sum(d_loss < b_loss for d_loss, b_loss in zip(d, b, strict=True))
    return f"{'passed' if wins == len(d) else 'failed'}: D beat B on {wins} of {len(d)} seeds, and must on all"


def check_geometry_gate(d_minus_b: float, nogeo_minus_b: float) -> str:
    if d_minus_b > 0 and nogeo_minus_b <= 0.25 * d_minus_b:
        finding = "the geometric product is to blame"
    else:
        finding = "the grades are to blame" if nogeo_minus_b > 0 else "there is no loss to explain"
    return f"{finding}: D - B = {d_minus_b:+.4f}, D-nogeo - B = {nogeo_minus_b:+.4f}"


def check_benchmark_gate(accuracy: dict[str, dict[str, float]], d_minus_a: float) -> str:
    """Check the benchmark criterion. `accuracy` is keyed by arm and then by task."""
    leads = sum(
        accuracy["gdr-d"][task] - max(accuracy["gdr-b"][task], accuracy["gdr-c"][task]) >= 0.02 - 1e-9
        for task in TASK_GROUPS["gdr"]
    )
    excess = math.exp(d_minus_a) - 1
    return (
        f"{'passed' if leads >= 2 and excess <= 0.03 else 'failed'}: D leads B and C by 2 points on {leads} of 4 tasks "
        f"(2 needed), with perplexity {excess:+.1%} against A's (+3% allowed)"
    )


def check_gdr_gates(runs: dict[str, list[dict[str, Any]]]) -> dict[str, str]:
    """Check the criteria whose arms the study has, each with two or more seeds and no diverged run."""
    losses = {arm: [run["held_out"] for run in results] for arm, results in runs.items()}
    means = {arm: fmean(values) for arm, values in losses.items() if None not in values and len(values) > 1}
    gates = {}
    if {"gdr-b", "gdr-d"} <= means.keys():
        gates["Seed gate"] = check_seed_gate(losses["gdr-d"], losses["gdr-b"])
        if "gdr-d-nogeo" in means:
            gates["Geometry gate"] = check_geometry_gate(
                means["gdr-d"] - means["gdr-b"], means["gdr-d-nogeo"] - means["gdr-b"]
            )
        if {"gdr-a", "gdr-c"} <= means.keys() and set(TASK_GROUPS["gdr"]) <= runs["gdr-d"][0]["tasks"].keys():
            accuracy = {
                arm: {
                    task: fmean(run["tasks"][task]["metrics"]["acc"] for run in runs[arm])
                    for task in TASK_GROUPS["gdr"]
                }
                for arm in ("gdr-b", "gdr-c", "gdr-d")
            }
            gates["Benchmark gate"] = check_benchmark_gate(accuracy, means["gdr-d"] - means["gdr-a"])
    return gates
