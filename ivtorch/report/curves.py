"""DET and precision-recall plots, and figures against the threshold."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from matplotlib.axes import Axes
from torch import Tensor

from ivtorch.metrics import Curve
from ivtorch.report.canvas import canvas, panels
from ivtorch.report.text import printable
from ivtorch.runtime.ranks import first_only

_CURVES_A_PANEL = 10
_DET_TICKS = torch.tensor([0.001, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95])


@first_only
def plot_det(curves: Mapping[str, Curve], path: Path, title: str) -> None:
    """Misses against false alarms, both on the normal-deviate scale; zero lies on the edge."""

    def deviate(rates: Tensor) -> Tensor:
        return torch.special.ndtri(rates.clamp(5e-4, 0.999))

    ticks, names = deviate(_DET_TICKS), [f"{100 * tick:.2g}" for tick in _DET_TICKS]
    points = {
        name: (deviate(curve.false_alarm_rate), deviate(1 - curve.recall), curve)
        for name, curve in curves.items()
    }
    for axes in _draw(points, path, title, "upper right"):
        axes.set_xticks(ticks, names)
        axes.set_yticks(ticks, names)
        limits = (-3.35, 1.9)
        axes.set(xlabel="false alarms (%)", ylabel="misses (%)", xlim=limits, ylim=limits)


@first_only
def plot_precision_recall(curves: Mapping[str, Curve], path: Path, title: str) -> None:
    points = {name: (curve.recall, curve.precision, curve) for name, curve in curves.items()}
    for axes in _draw(points, path, title, "lower left"):
        axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1.02), ylim=(0, 1.02))


@first_only
def plot_against_threshold(
    levels: Sequence[float], curves: Mapping[str, Sequence[float]], own: Sequence[float], path: Path
) -> None:
    """Curves are sorted into panels by their names. The model's own thresholds are shaded."""
    kinds = {"F1": "F1", "share": ("precision", "recall"), "events": "hour", "seconds": "(s)"}
    with canvas(path, "Events of all labels against one threshold", 11, 7) as figure:
        for axes, (unit, ending) in zip(panels(figure, 4, 2), kinds.items(), strict=True):
            for name in (name for name in curves if name.endswith(ending)):  # type: ignore[arg-type]
                axes.plot(levels, curves[name], label=name)
            axes.axvspan(min(own) - 0.02, max(own) + 0.02, color="0.85", label="the model's")
            if unit == "events":
                axes.set_yscale("symlog", linthresh=10)
                axes.yaxis.set_major_formatter("{x:g}")
            axes.set(
                xlabel="threshold", ylabel=unit, ylim=(0, 1.02 if unit in ("F1", "share") else None)
            )
            axes.legend()
            axes.grid()


def _draw(
    points: Mapping[str, tuple[Tensor, Tensor, Curve]], path: Path, title: str, legend: str
) -> Iterator[Axes]:
    """Yields each panel for its axes to be set. A class without positives has no curve."""
    names = [name for name, (*_, curve) in points.items() if curve.hits[-1] > 0]
    starts = range(0, max(1, len(names)), _CURVES_A_PANEL)
    columns = min(3, len(starts))
    with canvas(path, title, 5.5 * columns, 5.2 * -(-len(starts) // columns)) as figure:
        for axes, start in zip(panels(figure, len(starts), columns), starts, strict=True):
            shown = names[start : start + _CURVES_A_PANEL]
            lines = [axes.plot(*points[name][:2])[0] for name in shown]
            # Given with the lines, a name that starts with an underscore would be left out.
            axes.legend(lines, [f" {printable(name)}" for name in shown], loc=legend)  # type: ignore[call-overload]
            axes.grid()
            yield axes
