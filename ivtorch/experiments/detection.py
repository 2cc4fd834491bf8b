"""A test of finding events: what a detector may learn from, and the recordings it is scored on."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ivtorch.data.clips import Clips, Event
from ivtorch.detector import Detector
from ivtorch.inference.scanning import scan_waveforms
from ivtorch.inference.scans import Scan
from ivtorch.metrics import Timeline
from ivtorch.models.tracker import Tracker
from ivtorch.report.timeline import plot_timeline
from ivtorch.runtime import ranks
from ivtorch.runtime.waveforms import Waveform, loaded

Metrics = list[dict[str, Tensor]]
"""Each is by class `(K,)`, or of all classes."""


class Recording(NamedTuple):
    waveform: Waveform
    events: list[Event]
    name: str


class DetectionTest(ABC):
    title: str
    labels: Sequence[str]
    sample_rate: int
    conditions: dict[str, Clips]
    """The training sets, by name."""
    recordings: Sequence[Recording]

    @abstractmethod
    def measure(self, model: Detector | Tracker) -> Metrics:
        """At the model's own thresholds."""

    def plot_worst(self, model: Detector | Tracker, path: Path) -> None:
        """The recording with the most seconds wrongly found or missed."""

        def wrong_seconds(scan: Scan, recording: Recording) -> float:
            return Timeline(self.labels, [(scan.events(), recording.events, 1)]).wrong_seconds()

        pairs = zip(scan_all(model, self.recordings), self.recordings, strict=True)
        scan, worst = max(pairs, key=lambda pair: wrong_seconds(*pair))
        if ranks.first():
            title = f"The worst recording: {worst.name}. Black bars are the true events."
            plot_timeline(
                scan, [loaded(worst.waveform)], self.sample_rate, path, title, 0, worst.events
            )


def scan_all(model: Detector | Tracker, recordings: Sequence[Recording]) -> list[Scan]:
    waveforms = [recording.waveform for recording in recordings]
    return ranks.shared_list(lambda mine: list(scan_waveforms(model, mine)), waveforms)


def event_metrics(
    model: Detector | Tracker, recordings: Sequence[Recording], *names: str
) -> Metrics:
    """Those of `Timeline.figures` that are named, and `psds` if it is."""
    scans = scan_all(model, recordings)
    pairs = zip(scans, recordings, strict=True)
    timeline = Timeline(model.labels, ((s.candidates, r.events, s.duration) for s, r in pairs))
    found = timeline.figures(scans[0].thresholds)
    by_class, overall = ({name: found[name][n] for name in names if name in found} for n in (0, 1))
    return [
        by_class,
        overall | ({"psds": torch.tensor(timeline.psds())} if "psds" in names else {}),
    ]


EVENT_METRICS = (
    *("precision", "recall", "frame_f1", "segment_f1", "overlap_f1", "collar_f1"),
    *("psds", "onset_error", "offset_error"),
)
