"""A dry run's plan as text for a terminal."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from ..runtime.formatting import format_bytes, format_duration, format_number
from .formatting import escape_control_characters

if TYPE_CHECKING:
    from ..training.plan import RunPlan

Rows = list[tuple[str, str]]


def list_run_rows(run: dict[str, Any]) -> Rows:
    data_tokens = run["data_tokens"]
    rows = [
        ("Model", run["name"] + (f", in each of {run['count']} runs" if run.get("count", 1) > 1 else "")),
        ("Shape", ", ".join(f"{name}={value}" for name, value in run["shape"].items())),
        ("Parameters", f"{run['parameters']:,}"),
        ("Text", f"about {format_number(data_tokens)} tokens" if data_tokens else "more than the run reads"),
        ("Tokens", format_number(run["tokens"])),
        ("Epochs", f"{run['epochs']:.3g}" if data_tokens else "under 1"),
        ("Steps", f"{run['steps']:,} of {run['batch_size']} sequences of up to {run['sequence_length']} tokens"),
    ]
    if run["teachers"]:
        rows.append(("Teachers", f"{run['teachers']}, trained within these steps and distilled into the model"))
    if run["unused_budget_fraction"] > 0:
        rows.append(
            ("Unused", f"{run['unused_budget_fraction']:.0%} of the budget: more epochs would overfit this text")
        )
    return rows


def list_cost_rows(plan: dict[str, Any]) -> Rows:
    return [
        ("Time", f"about {format_duration(60 * plan['minutes'])} of training, on {plan['hardware']}"),
        ("Compute", f"{plan['flops']:.2g} FLOPs"),
        ("Peak memory", format_bytes(plan["peak_memory_bytes"])),
        ("Disk", format_bytes(plan["disk_bytes"])),
    ]


def show_plan(plan: "RunPlan | dict[str, Any]", as_json: bool) -> None:
    fields = plan if isinstance(plan, dict) else asdict(plan)
    if as_json:
        print(json.dumps(fields, indent=1, ensure_ascii=False))
        return
    runs = fields.get("runs", [fields])
    sections = [list_run_rows(run) for run in runs]
    if differences := fields.get("differences"):
        sections.append([("Differences", ", ".join(differences))])
    sections.append(list_cost_rows(fields))
    if "published_cost" in fields:
        sections[-1].append(("The authors'", fields["published_cost"] or "not stated"))
    blocks = ["\n".join(f"{label:<14}{value}" for label, value in rows) for rows in sections]
    print(escape_control_characters(("\n\n" if len(runs) > 1 else "\n").join(blocks)))
