"""Where a clip's sound is, by its loudness alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

STEP = 0.02
"""Seconds in which loudness is measured."""
RANGE_DB = 20.0
"""A clip's sound is where it is this near to its peak."""
PAUSE = 0.3
"""A pause of fewer seconds is part of the sound."""

# A burst begins this near to the peak. It ends at any dip, or where its tail fades to the second
# level, which may take so many steps. It must reach the third level, for more than three steps.
_BURST_DB, _TAIL_DB, _TAIL_STEPS, _BURST_PEAK_DB = -25.0, -40.0, 10, -15.0
_ABOVE_FLOOR_DB = 6.0


def loudness(samples: np.ndarray, rate: int) -> np.ndarray:
    """The level of each step, in decibels relative to the loudest."""
    steps = max(1, round(len(samples) / rate / STEP))
    edges = np.arange(steps + 1) * len(samples) // steps
    power = np.add.reduceat(np.square(samples - samples.mean(), dtype=float), edges[:-1])
    power = power / np.diff(edges) + 1e-30
    return 10 * np.log10(power / power.max() + 1e-12)


def runs(active: np.ndarray, least_pause: float = 0) -> np.ndarray:
    """The first step and the end of each run of true values, `(N, 2)`, short pauses closed."""
    edges = np.flatnonzero(np.diff(active, prepend=False, append=False))
    long_enough = np.repeat(edges[2::2] - edges[1:-1:2] >= least_pause, 2)
    return np.concatenate([edges[:1], edges[1:-1][long_enough], edges[-1:]]).reshape(-1, 2)


class Habits(NamedTuple):
    """What most clips of a class are like. One clip alone would often mislead."""

    clean: bool = False
    """They fall quiet between their sounds."""
    uncut: bool = False
    """They are quiet for a while before their first sound."""
    floored: bool = False
    """They lie on a steady floor of noise for half of the time, and their sound rises from it."""

    @staticmethod
    def of(levels: Sequence[np.ndarray]) -> "Habits":
        def one(level: np.ndarray) -> list[Any]:
            floor, median = np.quantile(level, [0.1, 0.5])
            lead = (level > -RANGE_DB).argmax() * STEP
            return [floor < -30, lead > 0.5, median - floor < 4 and median < -8]

        return (
            Habits(*(np.mean([one(x) for x in levels], 0) > 0.5).tolist()) if levels else Habits()
        )

    def sounds(self, level: np.ndarray, use_floor: bool = True) -> np.ndarray:
        """The steps of each sound, `(N, 2)`; at least one.

        A clip that was cut to its sound shows what its user takes for one event, short pauses
        and all. An uncut one does not, and there each burst is an event of its own.
        """
        floor = min(np.quantile(level, 0.1) + _ABOVE_FLOOR_DB, -_ABOVE_FLOOR_DB)
        if self.clean and self.uncut and len(bursts := _bursts(level, floor)):
            return bursts
        least = max(-RANGE_DB, floor) if self.floored and use_floor else -RANGE_DB
        return runs(level > least, PAUSE / STEP)


def _bursts(level: np.ndarray, floor: float) -> np.ndarray:
    found = runs(level > max(_BURST_DB, floor), 2)
    found = found[[b - a > 3 and level[a:b].max() > _BURST_PEAK_DB for a, b in found]]
    for burst, limit in zip(found, [*found[1:, 0], len(level)], strict=False):
        tail = level[burst[1] : min(limit, burst[1] + _TAIL_STEPS)]
        burst[1] += np.append(tail <= max(_TAIL_DB, floor), True).argmax()
    return found
