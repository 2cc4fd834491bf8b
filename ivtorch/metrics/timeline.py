"""Every figure of timed events, at any threshold, over a set of recordings."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from ivtorch.metrics.events import Timed
from ivtorch.metrics.matching import (
    Pairs,
    collar_matches,
    covered,
    durations,
    overlap_matches,
    segments,
    time_counts,
)

# PSDS as in the first scenario of DCASE's task 4: both intersection criteria, and the false
# positives an hour up to which the area is taken.
_PSDS_SHARE, _PSDS_RATE = 0.7, 100.0
# Seconds between recordings, so that no event of one lies near an event of the next.
_APART = 2


class Timeline:
    """The found and the true events of some recordings, which are laid end to end.

    Args:
        labels: The K classes. Events of any other are left out.
        recordings: For each recording, three things: all events that any threshold would report,
            with their scores; the true events; and its length in seconds.
    """

    def __init__(
        self, labels: Sequence[str], recordings: Iterable[tuple[Timed, Timed, float]]
    ) -> None:
        self.labels, self.hours, start = list(labels), 0.0, 0
        found: dict[str, list[tuple[float, float, float]]] = {label: [] for label in labels}
        true: dict[str, list[tuple[float, float, float]]] = {label: [] for label in labels}
        for *sides, seconds in recordings:
            for events, by_label in zip(sides, (found, true), strict=True):
                for onset, offset, label, score in events:
                    by_label.get(label, []).append((start + onset, start + offset, score))
            end = max([seconds, *(event[1] for events in sides for event in events)])
            start, self.hours = start + math.ceil(end) + _APART, self.hours + seconds / 3600
        scored = [np.array(found[label]).reshape(-1, 3) for label in labels]
        self.found, self.scores = [x[:, :2] for x in scored], [x[:, 2] for x in scored]
        self.true = [np.array(true[label]).reshape(-1, 3)[:, :2] for label in labels]
        self.false = [covered(*sides) <= 0 for sides in zip(self.found, self.true, strict=True)]
        """For each found event, whether it touches no true event of its class."""

    def figures(self, thresholds: Tensor | float) -> dict[str, tuple[Tensor, Tensor]]:
        """Each figure by class `(K,)`, and of all classes, for the events above the thresholds.

        An F1 of all classes is their mean, without those that are neither present nor found.
        What cannot be measured, such as the recall of an absent class, is NaN.
        """
        levels = torch.as_tensor(thresholds).expand(len(self.labels)).tolist()
        kept = [scores > level for scores, level in zip(self.scores, levels, strict=True)]
        found = [events[some] for events, some in zip(self.found, kept, strict=True)]
        sides = list(zip(found, self.true, strict=True))
        overlaps = [overlap_matches(*both) for both in sides]
        sizes = torch.tensor([[len(x) for x in both] for both in sides], dtype=torch.float64).T
        counts = {
            "frame_f1": _columns(time_counts(*both) for both in sides),
            "segment_f1": _columns(time_counts(*(segments(x, 1) for x in both)) for both in sides),
            "overlap_f1": _with_hits(overlaps, sizes),
            "collar_f1": _with_hits([collar_matches(*both) for both in sides], sizes),
        }
        merits = {name: 2 * hits / (ours + theirs) for name, (hits, ours, theirs) in counts.items()}
        false = _columns([x[some].sum()] for x, some in zip(self.false, kept, strict=True))[0]
        touched = _columns([int((covered(true, ours) > 0).sum())] for ours, true in sides)[0]
        errors = [
            torch.from_numpy(np.abs(ours[pairs.found] - true[pairs.true]))
            for (ours, true), pairs in zip(sides, overlaps, strict=True)
        ]
        return {
            "true_events": (sizes[1], sizes[1].sum()),
            "found_events": (sizes[0], sizes[0].sum()),
            "precision": (1 - false / sizes[0], 1 - false.sum() / sizes[0].sum()),
            "recall": (touched / sizes[1], touched.sum() / sizes[1].sum()),
            **{name: (merit, merit.nanmean()) for name, merit in merits.items()},
            "false_events_an_hour": (false / self.hours, false.sum() / self.hours),
            **{
                name: (
                    torch.stack([x[:, n].median() for x in errors]),
                    torch.cat(errors)[:, n].median(),
                )
                for n, name in enumerate(("onset_error", "offset_error"))
            },
        }

    def wrong_seconds(self) -> float:
        """Those that are found but not true, or true but not found, over all classes."""
        hits, found, true = np.sum(list(map(time_counts, self.found, self.true)), 0)
        return float(found + true - 2 * hits)

    def psds(self) -> float:
        """The polyphonic sound detection score of Bilen et al., over all thresholds.

        It is the area under `mean − deviation` of the present classes' recall, against false
        positives an hour. NaN if no class is present.
        """
        curves = [self._psd_curve(k) for k, true in enumerate(self.true) if len(true)]
        if not curves:
            return math.nan
        rates = np.unique(np.concatenate([rates for rates, _ in curves]).clip(max=_PSDS_RATE))
        recalls = np.array(
            [recall[np.searchsorted(at, rates, "right") - 1] for at, recall in curves]
        )
        heights = (recalls.mean(0) - recalls.std(0)).clip(0)
        return float(heights @ np.diff(rates, append=_PSDS_RATE) / _PSDS_RATE)

    def _psd_curve(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Each count of false positives as a rate, and the best recall that it allows."""
        found, scores, true = self.found[column], self.scores[column], self.true[column]
        relevant = covered(found, true) >= _PSDS_SHARE * durations(found)
        pairs = Pairs.within(found, true)
        pairs = pairs.where(relevant[pairs.found])
        pairs = pairs.where(np.argsort(-scores[pairs.found], kind="stable"))
        missing, detected_at = _PSDS_SHARE * durations(true), np.full(len(true), -np.inf)
        for ours, theirs, seconds in zip(*pairs, pairs.shared(found, true), strict=True):
            missing[theirs] -= seconds
            if missing[theirs] <= 0:
                detected_at[theirs] = max(detected_at[theirs], scores[ours])
        bars = np.append(np.sort(scores[~relevant])[::-1], -np.inf)
        recalls = 1 - np.searchsorted(np.sort(detected_at), bars, "right") / len(true)
        return np.arange(len(bars)) / self.hours, recalls

    def thresholds_for_precision(self, wanted: float, lowest: Tensor) -> Tensor:
        """For each class the lowest threshold, from `lowest` up, that reaches this precision."""
        thresholds = lowest.clone()
        for column, (scores, false) in enumerate(zip(self.scores, self.false, strict=True)):
            order = np.argsort(-scores)[: (scores > float(lowest[column])).sum()]
            precisions = np.append(1, 1 - false[order].cumsum() / np.arange(1, len(order) + 1))
            kept = np.flatnonzero(precisions >= wanted)[-1]
            if kept < len(order):
                thresholds[column] = scores[order[kept]] + 1e-4
        return thresholds

    def thresholds_for_false_rate(self, wanted: float, present: Tensor, lowest: Tensor) -> Tensor:
        """The present thresholds, all moved alike to allow this many false events an hour."""
        classes = zip(self.scores, self.false, present.tolist(), strict=True)
        margins = np.sort(np.concatenate([scores[false] - at for scores, false, at in classes]))
        allowed = math.floor(wanted * self.hours)
        if allowed >= len(margins):
            return lowest.clone()
        return (present + margins[-1 - allowed] + 1e-4).maximum(lowest)


def _columns(rows: Iterable[Sequence[float]]) -> Tensor:
    return torch.tensor(list(rows), dtype=torch.float64).T


def _with_hits(matches: Sequence[Pairs], sizes: Tensor) -> Tensor:
    return torch.cat([_columns([len(pairs.found)] for pairs in matches), sizes])
