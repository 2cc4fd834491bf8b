"""Which found events answer to which true ones. Events are `(N, 2)`: onsets and offsets."""

from typing import NamedTuple

import numpy as np


class Pairs(NamedTuple):
    """The found and true events that lie near each other."""

    found: np.ndarray
    true: np.ndarray

    @staticmethod
    def within(found: np.ndarray, true: np.ndarray, reach: float = 0.0) -> "Pairs":
        """All that overlap, or would if they were `reach` seconds longer at each end."""
        order = np.argsort(true[:, 0], kind="stable")
        latest_offsets = np.maximum.accumulate(true[order, 1])
        first = np.searchsorted(latest_offsets, found[:, 0] - reach)
        counts = (np.searchsorted(true[order, 0], found[:, 1] + reach, "right") - first).clip(0)
        rows = np.repeat(np.arange(len(found)), counts)
        places = np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        pairs = Pairs(rows, order[first[rows] + places])
        return pairs.where(pairs.shared(found, true) >= -reach)

    def where(self, kept: np.ndarray) -> "Pairs":
        return Pairs(self.found[kept], self.true[kept])

    def shared(self, found: np.ndarray, true: np.ndarray) -> np.ndarray:
        """The seconds that each pair has in common."""
        ours, theirs = found[self.found], true[self.true]
        return np.minimum(ours[:, 1], theirs[:, 1]) - np.maximum(ours[:, 0], theirs[:, 0])

    def one_to_one(self) -> "Pairs":
        """As many as can be kept if no event is in two."""
        from scipy.sparse import csr_array
        from scipy.sparse.csgraph import maximum_bipartite_matching

        if not len(self.found):
            return self
        edges = (self.found.astype(np.int32), self.true.astype(np.int32))
        partners = maximum_bipartite_matching(
            csr_array((np.ones(len(self.found)), edges)), "column"
        )
        return Pairs(np.flatnonzero(partners >= 0), partners[partners >= 0])


def durations(events: np.ndarray) -> np.ndarray:
    return events[:, 1] - events[:, 0]


def collar_matches(
    found: np.ndarray, true: np.ndarray, collar: float = 0.2, length_share: float = 0.2
) -> Pairs:
    """Onsets lie within `collar`; offsets within that, or `length_share` of the true length."""
    pairs = Pairs.within(found, true, collar)
    errors = np.abs(found[pairs.found] - true[pairs.true])
    offset_collars = np.maximum(collar, length_share * durations(true)[pairs.true])
    return pairs.where((errors[:, 0] <= collar) & (errors[:, 1] <= offset_collars)).one_to_one()


def overlap_matches(found: np.ndarray, true: np.ndarray) -> Pairs:
    """At least half of each event lies in the other."""
    pairs = Pairs.within(found, true)
    longer = np.maximum(durations(found)[pairs.found], durations(true)[pairs.true])
    return pairs.where(pairs.shared(found, true) >= longer / 2).one_to_one()


def union(events: np.ndarray) -> np.ndarray:
    """The same time, as events that do not overlap."""
    if not len(events):
        return events
    events = events[np.argsort(events[:, 0], kind="stable")]
    reached = np.maximum.accumulate(events[:, 1])
    starts = np.flatnonzero(np.append(True, events[1:, 0] > reached[:-1]))
    return np.column_stack([events[starts, 0], reached[np.append(starts[1:], 0) - 1]])


def covered(events: np.ndarray, others: np.ndarray) -> np.ndarray:
    """The seconds of each event that lie in any of the others."""
    pairs = Pairs.within(events, others := union(others))
    return np.bincount(pairs.found, pairs.shared(events, others), len(events))


def time_counts(found: np.ndarray, true: np.ndarray) -> tuple[float, float, float]:
    """The seconds that are both found and true, those found, and those true."""
    found, true = union(found), union(true)
    return covered(found, true).sum(), durations(found).sum(), durations(true).sum()


def segments(events: np.ndarray, seconds: float) -> np.ndarray:
    """Each event, widened to the segments that it touches, and timed in segments."""
    return np.column_stack([np.floor(events[:, 0] / seconds), np.ceil(events[:, 1] / seconds)])
