"""The recipes' figures."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ivtorch.report.canvas import canvas, panels
from ivtorch.report.results import SUMMARY, Results
from ivtorch.report.text import printable
from ivtorch.runtime.ranks import first_only


@first_only
def plot_f1_by_class(results: Results, path: Path, title: str) -> None:
    """Huang's Figure 3: a panel for each class, with each system's F1 in each condition."""
    labels = results.distinct("label", metric="f1")
    columns = max(min(3, len(labels)), math.isqrt(len(labels)))
    size = max(9, 3.8 * columns), 2.6 * math.ceil(len(labels) / columns) + 1
    with canvas(path, title, *size) as figure:
        for axes, label in zip(panels(figure, len(labels), columns), labels, strict=True):
            _bars(axes, results, label, "f1", printable(label))
        _legend(figure)


@first_only
def plot_f1_averages(results: Results, path: Path, title: str) -> None:
    """Huang's Figure 4: micro and macro F1."""
    names = {"micro_f1": "micro F1", "macro_f1": "macro F1", "macro_pr_f1": "macro F1 by Eq. 8"}
    with canvas(path, title, 11.4, 3.8) as figure:
        for axes, metric in zip(panels(figure, 3, 3), names, strict=True):
            _bars(axes, results, SUMMARY, metric, names[metric])
        _legend(figure)


@first_only
def plot_by_condition(results: Results, metric: str, path: Path, title: str) -> None:
    """Elizalde's Figures 1 and 2: one figure of merit for each event and system."""
    with canvas(path, title, max(8, 0.8 * len(results.distinct("condition"))), 4.2) as figure:
        _bars(figure.add_subplot(), results, SUMMARY, metric, "", metric.replace("_", " "))
        _legend(figure)


def _bars(
    axes: Axes, results: Results, label: str, metric: str, title: str, unit: str = "F1"
) -> None:
    systems, conditions = results.distinct("system"), results.distinct("condition")
    places, width = np.arange(len(conditions)), 0.8 / len(systems)
    for number, system in enumerate(systems):
        where = {"system": system, "label": label, "metric": metric}
        heights = [results.mean(condition=condition, **where) for condition in conditions]
        axes.bar(places + (number + 0.5) * width - 0.4, heights, width, label=system)
    axes.set_xticks(places, list(map(printable, conditions)))
    axes.set(title=title, ylim=(0, 1), ylabel=unit)
    axes.grid(axis="y")


def _legend(figure: Figure) -> None:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=7)


@first_only
def plot_confusion(counts: np.ndarray, labels: Sequence[str], path: Path, title: str) -> None:
    """`counts[true, predicted]`, with every number but zero written in its cell."""
    side = 4 + 0.16 * len(labels)
    with canvas(path, title, side, side) as figure:
        axes = figure.add_subplot(xlabel="predicted", ylabel="true")
        axes.imshow(np.sqrt(counts), cmap="Blues")
        names = [printable(label) for label in labels]
        axes.set_xticks(range(len(labels)), names, rotation=90, fontsize=8)
        axes.set_yticks(range(len(labels)), names, fontsize=8)
        for row, column in zip(*counts.nonzero(), strict=True):
            count = counts[row, column]
            colour = "white" if count > 0.35 * counts.max() else "black"
            axes.text(column, row, f"{count:.0f}", ha="center", va="center", size=7, color=colour)
