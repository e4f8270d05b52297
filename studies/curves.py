"""Runs' loss curves on one pair of axes."""

import math
from pathlib import Path

import numpy as np

from ..cards.plots import create_chart, smooth_curve
from ..records.run_record import RunRecord
from ..records.schema import LogEntry

AXES = {"tokens": "Training tokens", "time": "Seconds of training", "flops": "Training FLOPs"}


# The backward pass costs twice the forward one.
TRAINING_FLOPS_MULTIPLIER = 3


def get_x_value(record: RunRecord, point: LogEntry, against: str) -> float:
    if against == "time":
        return point.seconds or 0
    tokens = point.step * (record.training.tokens or 0) / record.training.steps
    return (
        tokens
        if against == "tokens"
        else TRAINING_FLOPS_MULTIPLIER * tokens * (record.training.forward_flops_per_token or math.nan)
    )


def compute_bits_per_byte_factors(record: RunRecord) -> tuple[float, float]:
    """Return the factors from nats per token to bits per byte, for training and for validation text."""
    data = record.data
    score = record.scores.get("validation")
    training = data.tokens / data.bytes / math.log(2) if data else math.nan
    return training, score.tokens / score.bytes / math.log(2) if score else training


def draw_curves(records: dict[str, RunRecord], against: str, path: Path) -> None:
    """Plot each run in bits per byte, which is comparable across tokenizers."""
    records_with_curves = {name: record for name, record in records.items() if record.curve}
    with create_chart(path, AXES[against], "Bits per byte", "Validation as points, training as faint lines") as axes:
        visible_losses = []
        for index, (name, record) in enumerate(records_with_curves.items()):
            training, validation = compute_bits_per_byte_factors(record)
            losses = smooth_curve([point.text_loss * training for point in record.curve])
            axes.plot(
                [get_x_value(record, point, against) for point in record.curve], losses, color=f"C{index}", alpha=0.3
            )
            points = record.validation_curve
            x_values = [get_x_value(record, point, against) for point in points]
            scores = [point.loss * validation for point in points]
            # A label that starts with an underscore would be left out of the legend.
            axes.plot(x_values, scores, "o-", ms=3, color=f"C{index}", label=f" {name}")
            visible_losses += [value for value in losses[len(losses) // 10 :] + scores if math.isfinite(value)]
        if visible_losses:  # Exclude the high initial losses, which would dominate the y axis.
            axes.set_ylim(0.98 * min(visible_losses), 1.02 * max(visible_losses))


def draw_seed_curves(records: dict[str, list[RunRecord]], against: str, path: Path) -> None:
    """Plot each arm's validation curve as the mean over its seeds, in a band from the best seed to the worst."""
    title = "Validation: the mean over seeds, and their range"
    with create_chart(path, AXES[against], "Bits per byte", title, with_svg=True) as axes:
        for index, (arm, arm_records) in enumerate(records.items()):
            curves = [
                (
                    [get_x_value(record, point, against) for point in record.validation_curve],
                    [point.loss * compute_bits_per_byte_factors(record)[1] for point in record.validation_curve],
                )
                for record in arm_records
                if record.validation_curve and record.status == "finished"
            ]
            if not curves:
                continue
            # Under a time budget the seeds validate at different points, so all are read at the first one's.
            x_values = curves[0][0]
            scores = np.array([np.interp(x_values, *curve) for curve in curves])
            axes.fill_between(x_values, scores.min(0), scores.max(0), color=f"C{index}", alpha=0.2, linewidth=0)
            axes.plot(x_values, scores.mean(0), "o-", ms=3, color=f"C{index}", label=f" {arm}")
