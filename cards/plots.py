"""Plots in one style, drawn without a display."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ..records.run_record import RunRecord

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@contextmanager
def create_chart(
    path: Path, x_label: str, y_label: str, title: str | None = None, with_svg: bool = False
) -> Iterator["Axes"]:
    """Yield axes, and save them to `path`. `with_svg` also saves an SVG file of the same name."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    with rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(7, 3.8), layout="constrained")
        axes = figure.subplots()
        axes.set(xlabel=x_label, ylabel=y_label, title=title or "")
        axes.grid(alpha=0.25)
        yield axes
        for axis in (axes.xaxis, axes.yaxis):
            if axis.get_scale() == "log":  # Its usual labels are math text, which is off so that names stay text.
                axis.set_major_formatter("{x:g}")
                axis.set_minor_formatter("")
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, fontsize="small")
        figure.savefig(path, dpi=110, metadata={"Software": None} if path.suffix == ".png" else None)
        if with_svg:
            figure.savefig(path.with_suffix(".svg"), metadata={"Date": None})


def smooth_curve(values: list[float]) -> list[float]:
    """Return means over a centered window, which narrows at the ends to preserve the initial drop."""
    radii = (min(len(values) // 25, index // 3, len(values) - 1 - index) for index in range(len(values)))
    return [float(np.mean(values[index - radius : index + radius + 1])) for index, radius in enumerate(radii)]


def plot_losses(record: RunRecord, path: Path) -> None:
    unit = "example" if record.settings and record.settings.task else "token"
    with create_chart(path, "Step", f"Nats per {unit}") as axes:
        steps = [point.step for point in record.curve]
        losses = [point.text_loss for point in record.curve]
        axes.plot(steps, losses, color="C0", alpha=0.25, marker="." if len(losses) < 10 else "")
        axes.plot(steps, smooth_curve(losses), color="C0", label="Training, smoothed")
        if points := record.validation_curve:
            label = f"Validation during training, last {points[-1].loss:.3f}"
            axes.plot(
                [point.step for point in points], [point.loss for point in points], "o-", ms=4, color="C1", label=label
            )
        if (score := record.scores.get("validation")) and (step := record.training.kept_step):
            label = f"Validation of the kept weights, {score.nats_per_token:.3f}, as in the table"
            axes.plot(step, score.nats_per_token, "*", ms=11, color="C3", label=label)
