"""Labelled clips."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ivtorch.data.splits import deal
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import Waveform


class Event(NamedTuple):
    """One occurrence of a class, in seconds."""

    onset: float
    offset: float
    label: str
    score: float = 1.0


def kinds_of(targets: Tensor) -> np.ndarray:
    """`(N, K+1)` booleans, background being the last class."""
    present = targets.numpy() > 0
    return np.column_stack([present, ~present.any(1)])


@dataclass(frozen=True)
class Clips:
    """Mono clips with a set of labels each.

    Args:
        waveforms: N tensors `(samples,)` of any lengths, or `Deferred` ones.
        targets: `(N, K)`, one where a clip has a label and zero elsewhere.
        labels: The K names.
        sample_rate: The rate in hertz.
        groups: Each clip's source; a source never straddles a split. By default, its own.
        events: Each clip's timed labels, or None for a clip that is only labelled as a whole.
    """

    waveforms: Sequence[Waveform]
    targets: Tensor
    labels: Sequence[str]
    sample_rate: int
    groups: Sequence[str] | None = None
    events: Sequence[Sequence[Event] | None] | None = None

    def __post_init__(self) -> None:
        shape = (len(self), len(self.labels))
        require(self.targets.shape == shape, f"targets must be {shape}: clips by labels")
        require(self.groups is None or len(self.groups) == len(self), "give one group a clip")
        require(self.events is None or len(self.events) == len(self), "give events for each clip")

    def __len__(self) -> int:
        return len(self.waveforms)

    @property
    def one_label_each(self) -> bool:
        return bool((self.targets.sum(1) == 1).all())

    @property
    def seconds(self) -> np.ndarray:
        return np.array([len(waveform) for waveform in self.waveforms]) / self.sample_rate

    @property
    def timed_events(self) -> list[list[Event]]:
        """Each clip's by onset; none for a clip without times."""
        return [sorted(events or ()) for events in self.events or [None] * len(self)]

    def at_most(self, seconds: float, seed: int) -> "Clips":
        """All clips if they fit in that time. Else the classes, and background, take turns."""
        if self.seconds.sum() <= seconds:
            return self
        shuffled = np.random.default_rng(seed).permutation(len(self))
        kinds = kinds_of(self.targets)[shuffled]
        turns = np.where(kinds, kinds.cumsum(0), len(self)).min(1)
        order = shuffled[turns.argsort(kind="stable")]
        elapsed = self.seconds[order].cumsum() - self.seconds[order]
        return self.subset(np.sort(order[elapsed < seconds]))

    def subset(self, indices: Iterable[int]) -> "Clips":
        chosen = [int(index) for index in indices]
        return replace(
            self,
            waveforms=[self.waveforms[index] for index in chosen],
            targets=self.targets[chosen],
            groups=None if self.groups is None else [self.groups[index] for index in chosen],
            events=None if self.events is None else [self.events[index] for index in chosen],
        )

    def folds(self, count: int, seed: int) -> np.ndarray:
        """Each clip's fold: groups stay whole, and classes and background are spread evenly."""
        group = self._group_numbers()
        amounts = np.zeros((group.max() + 1, len(self.labels) + 1))
        np.add.at(amounts, group, kinds_of(self.targets))
        return deal(amounts, count, np.random.default_rng(seed))[group]

    def held_out(self, folds: int, seed: int) -> np.ndarray:
        """A mask of about one clip in `folds`. No class, nor background, loses its last source."""
        fold, present = self.folds(folds, seed), kinds_of(self.targets)
        # The largest fold is never held out: one big source must not become the validation set.
        sizes = np.bincount(fold, minlength=folds).astype(float)
        sizes[sizes.argmax()] = np.inf
        held = fold == np.abs(sizes - len(self) / folds).argmin()
        lost = held & present[:, ~present[~held].any(0)].any(1)
        return held & ~np.isin(self._group_numbers(), self._group_numbers()[lost])

    def _group_numbers(self) -> np.ndarray:
        if self.groups is None:
            return np.arange(len(self))
        return np.unique(np.asarray(self.groups), return_inverse=True)[1]
