"""How well `detect` does on recordings whose events are timed, or that hold none."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ivtorch.data.clips import Event
from ivtorch.data.entries import Entry
from ivtorch.data.manifest import Manifest
from ivtorch.data.pieces import stream_each
from ivtorch.detector import Detector
from ivtorch.inference.events import LOWEST_THRESHOLD
from ivtorch.inference.scanning import scan_each
from ivtorch.metrics import Timeline
from ivtorch.metrics.events import Timed
from ivtorch.report.curves import plot_against_threshold
from ivtorch.report.results import SUMMARY
from ivtorch.report.text import Cell, print_table, write_csv
from ivtorch.runtime.errors import InputError, require

OUTPUTS = ["events.csv", "thresholds.csv", "thresholds.png"]
_STEPS = 41
_SHOWN = {
    "true_events": "true",
    "found_events": "found",
    "precision": "precision",
    "recall": "recall",
    "frame_f1": "frame F1",
    "segment_f1": "segment F1",
    "overlap_f1": "overlap F1",
    "collar_f1": "collar F1",
    "false_events_an_hour": "false an hour",
    "onset_error": "onset error (s)",
    "offset_error": "offset error (s)",
}


@dataclass(frozen=True)
class EventEvaluation:
    """The found and the true events of some recordings, and the metrics that follow."""

    timeline: Timeline
    thresholds: Tensor
    """`(K,)`: the model's."""
    lowest: Tensor
    """`(K,)`: below these, no further event would be found."""

    @property
    def figures(self) -> dict[str, tuple[Tensor, Tensor]]:
        """At the model's thresholds: each figure by class `(K,)`, and of all classes."""
        return self.timeline.figures(self.thresholds)

    @property
    def has_events(self) -> bool:
        return any(map(len, self.timeline.true))

    def thresholds_for(self, precision: float | None, false_rate: float | None) -> Tensor:
        """Those that give each class this precision, or all so many false events an hour."""
        if precision is None:
            # Background alone cannot show what a lower threshold would gain.
            lowest = self.lowest if self.has_events else self.thresholds
            return self.timeline.thresholds_for_false_rate(false_rate or 0, self.thresholds, lowest)
        require(self.has_events, "a precision can only be measured on timed labels")
        absent = torch.tensor([not len(true) for true in self.timeline.true])
        lowest = torch.where(absent, self.thresholds, self.lowest)
        return self.timeline.thresholds_for_precision(precision, lowest)

    def print(self) -> None:
        names = list(_SHOWN) if self.has_events else ["found_events", "false_events_an_hour"]
        rows = [
            [label, *("" if np.isnan(x) else int(x) if n.endswith("events") else x for n, x in row)]
            for label, row in self._by_label(self.figures, names)
        ]
        title = f"Events in {60 * self.timeline.hours:.1f} minutes"
        title += f", PSDS {self.timeline.psds():.3f}" if self.has_events else " of background"
        print_table(title, ["label", *(_SHOWN[name] for name in names)], rows)

    def write(self, folder: Path) -> None:
        events, table, plot = (folder / name for name in OUTPUTS)
        by_label = self._by_label(self.figures, list(_SHOWN))
        rows: list[list[Cell]] = [[label, *figure] for label, row in by_label for figure in row]
        write_csv(
            events, [["label", "metric", "value"], *rows, [SUMMARY, "psds", self.timeline.psds()]]
        )

        highest = np.concatenate([self.thresholds.numpy(), *self.timeline.scores]).max()
        levels = np.linspace(float(self.lowest.min()), highest + 0.01, _STEPS).round(2).tolist()
        sweep = [self.timeline.figures(level) for level in levels]
        rows = [
            [level, label, *(value for _, value in row)]
            for level, figures in zip(levels, sweep, strict=True)
            for label, row in self._by_label(figures, list(_SHOWN))
        ]
        write_csv(table, [["threshold", "label", *_SHOWN], *rows])
        curves = {shown: [float(x[name][1]) for x in sweep] for name, shown in _SHOWN.items()}
        plot_against_threshold(levels, curves, self.thresholds.tolist(), plot)

    def _by_label(
        self, figures: dict[str, tuple[Tensor, Tensor]], names: list[str]
    ) -> Iterator[tuple[str, list[tuple[str, float]]]]:
        columns = [[*figures[name][0].tolist(), float(figures[name][1])] for name in names]
        for label, *values in zip([*self.timeline.labels, SUMMARY], *columns, strict=True):
            yield label, list(zip(names, values, strict=True))


def known_recordings(manifest: Manifest) -> dict[Entry, list[Entry]]:
    """The audio whose every event is known, with its timed rows. Background has none."""
    known: dict[Entry, list[Entry]] = {}
    for rows in manifest.by_file().values():
        if any(row.event for row in rows):
            whole = rows[0]._replace(start=None, end=None, event=False)
            known[whole] = [row for row in rows if row.labels]
        else:
            labelled = {(row.start, row.end) for row in rows if row.labels}
            places = {(row.start, row.end): row for row in rows}
            known |= {row: [] for place, row in places.items() if place not in labelled}
    return known


def true_events(rows: list[Entry], duration: float) -> list[Event]:
    """A row that is listed twice is one event."""
    ends = ((row, min(row.end or duration, duration)) for row in rows)
    return sorted({Event(row.start or 0, end, label) for row, end in ends for label in row.labels})


def evaluate_events(
    detector: Detector, recordings: dict[Entry, list[Entry]], skip_bad: bool
) -> EventEvaluation | None:
    """Of the recordings that can be read, if any can."""
    thresholds = detector.event_thresholds.cpu()
    lowest = torch.full_like(thresholds, LOWEST_THRESHOLD) if detector.tracker else thresholds
    scans = scan_each(detector, stream_each(list(recordings), detector.config.sample_rate))
    results: list[tuple[Timed, Timed, float]] = []
    for rows, scan in zip(recordings.values(), scans, strict=True):
        if isinstance(scan, InputError):
            require(skip_bad, str(scan))
            continue
        results.append((scan.candidates, true_events(rows, scan.duration), scan.duration))
    return (
        EventEvaluation(Timeline(detector.labels, results), thresholds, lowest) if results else None
    )
