"""Scoring MED trials, and finding the seconds behind a detection."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from ivtorch.experiments.nist import (
    Trial,
    read_detections,
    read_reference,
    read_thresholds,
    read_trials,
)
from ivtorch.metrics import Curve
from ivtorch.metrics.detection import detection_metrics
from ivtorch.report.text import Cell, print_table
from ivtorch.runtime import ranks
from ivtorch.runtime.waveforms import Waveform, load_ahead

POOLED = "pooled"
_COUNTS, _RATES = (
    ["targets", "non_targets", "false_alarms", "misses"],
    ["p_fa", "p_miss", "ndc", "min_ndc"],
)
_STRETCH_SECONDS, _STRETCHES, _VIDEOS_AT_ONCE = 3, 3, 16


@dataclass(frozen=True)
class ScoredTrials:
    """A MED submission: each trial's score, and each event's threshold."""

    trials: Sequence[Trial]
    scores: Tensor
    """`(N,)`, in float64."""
    thresholds: Mapping[str, float]

    @property
    def detected(self) -> Tensor:
        return self.scores > self.scores.new_tensor([self.thresholds[t.event] for t in self.trials])

    def conditions(self, targets: Tensor, least_targets: int | None) -> dict[str, Tensor]:
        """Masks of each event's trials and, pooled, of those of the events with enough targets."""
        numbers = {event: number for number, event in enumerate(self.thresholds)}
        events = torch.tensor([numbers[trial.event] for trial in self.trials])
        masks = {event: events == number for event, number in numbers.items()}
        enough = [m for m in masks.values() if least_targets and targets[m].sum() >= least_targets]
        return masks | ({POOLED: torch.stack(enough).any(0)} if enough else {})

    def figures(
        self, targets: Tensor, least_targets: int | None = None
    ) -> dict[str, dict[str, Tensor]]:
        detected, conditions = self.detected, self.conditions(targets, least_targets)
        return {
            k: detection_metrics(self.scores[m], targets[m], detected[m])
            for k, m in conditions.items()
        }

    def curves(self, targets: Tensor, least_targets: int | None = None) -> dict[str, Curve]:
        conditions = self.conditions(targets, least_targets)
        return {name: Curve.of(self.scores[m], targets[m]) for name, m in conditions.items()}

    def evidence(
        self, score: Callable[[list[Tensor]], Tensor], audio: Mapping[str, Waveform], rate: int
    ) -> Iterator[list[Cell]]:
        """For each detection, the three-second stretches that score highest when heard alone.

        `score` gives a column for each event, in the order of the thresholds.
        """
        found = [
            (self.trials[n], float(self.scores[n])) for n in self.detected.nonzero()[:, 0].tolist()
        ]
        clips = list(dict.fromkeys(trial.clip for trial, _ in found))

        def stretches(mine: list[str]) -> list[tuple[list[float], Tensor]]:
            groups = (
                mine[at : at + _VIDEOS_AT_ONCE] for at in range(0, len(mine), _VIDEOS_AT_ONCE)
            )
            results = []
            for videos in load_ahead([audio[clip] for clip in group] for group in groups):
                cut = [
                    x.tensor_split(max(1, round(len(x) / rate / _STRETCH_SECONDS))) for x in videos
                ]
                scores = score([piece for pieces in cut for piece in pieces])
                for pieces, own in zip(cut, scores.split(list(map(len, cut))), strict=True):
                    edges = torch.tensor([0, *map(len, pieces)]).cumsum(0) / rate
                    results.append(([round(edge, 2) for edge in edges.tolist()], own.clone()))
            return results

        by_clip = dict(zip(clips, ranks.shared_list(stretches, clips), strict=True))
        yield ["TrialID", "ClipID", "EventID", "Score", "start", "end", "stretch_score"]
        for trial, value in found:
            edges, scores = by_clip[trial.clip]
            own = scores[:, list(self.thresholds).index(trial.event)]
            for best in own.argsort(descending=True, stable=True)[:_STRETCHES].tolist():
                yield [*trial, value, edges[best], edges[best + 1], float(own[best])]


def score_med(
    ref: str | Path, trials: str | Path, detections: str | Path, thresholds: str | Path
) -> dict[str, dict[str, Tensor]]:
    """Each event's figures, from NIST's four tables."""
    listed = read_trials(Path(trials))
    scores = torch.tensor(read_detections(Path(detections), listed), dtype=torch.float64)
    limits = read_thresholds(Path(thresholds), sorted({trial.event for trial in listed}))
    return ScoredTrials(listed, scores, limits).figures(
        torch.tensor(read_reference(Path(ref), listed))
    )


def print_nist_table(figures: Mapping[str, Mapping[str, Tensor]]) -> None:
    rows = (
        [event, *(f"{x[name]:.0f}" for name in _COUNTS), *(f"{x[name]:.4f}" for name in _RATES)]
        for event, x in figures.items()
    )
    print_table("NDC = P_miss + 12.4875 P_fa", ["event", *_COUNTS, *_RATES], rows)
