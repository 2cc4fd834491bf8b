"""F1 of timed events, as Mesaros, Heittola and Virtanen's sed_eval defines it."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric

from ivtorch.metrics.f1 import f1_metrics
from ivtorch.metrics.matching import collar_matches, segments, time_counts
from ivtorch.runtime import ranks

Timed = Sequence[tuple[float, float, str, float]]
"""One recording's events: onset, offset, label and score."""


class _TimedF1(Metric):
    """The figures of `F1`, from counts of segments or events."""

    full_state_update = False
    higher_is_better = True
    counts: Tensor

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__(distributed_available_fn=ranks.together)
        self.labels = list(labels)
        self.add_state("counts", torch.zeros(3, len(labels), dtype=torch.long), "sum")

    @abstractmethod
    def count(self, found: np.ndarray, true: np.ndarray) -> tuple[float, float, float]:
        """How many of one class's items are matched, found and true."""

    def update(self, found: Timed, true: Timed) -> None:
        """The events of one recording."""
        for column, label in enumerate(self.labels):
            intervals = [[e[:2] for e in events if e[2] == label] for events in (found, true)]
            hits, found_count, true_count = self.count(*(np.reshape(x, (-1, 2)) for x in intervals))
            outcomes = [hits, found_count - hits, true_count - hits]
            self.counts[:, column] += self.counts.new_tensor(outcomes)

    def compute(self) -> dict[str, Tensor]:
        return f1_metrics(self.counts.cpu().double())


class SegmentF1(_TimedF1):
    """The F1 of segments of `seconds`. A class is active in each that one of its events touches."""

    def __init__(self, labels: Sequence[str], seconds: float = 1.0) -> None:
        super().__init__(labels)
        self.seconds = seconds

    def count(self, found: np.ndarray, true: np.ndarray) -> tuple[float, float, float]:
        return time_counts(segments(found, self.seconds), segments(true, self.seconds))


class EventF1(_TimedF1):
    """The F1 of events, as sed_eval defines it.

    Events are matched one to one if their onsets are within `collar` seconds, and their offsets
    within that or `length_share` of the true event's length. The defaults are DCASE's."""

    def __init__(
        self, labels: Sequence[str], collar: float = 0.2, length_share: float = 0.2
    ) -> None:
        super().__init__(labels)
        self.collar, self.length_share = collar, length_share

    def count(self, found: np.ndarray, true: np.ndarray) -> tuple[float, float, float]:
        matches = collar_matches(found, true, self.collar, self.length_share)
        return len(matches.found), len(found), len(true)
