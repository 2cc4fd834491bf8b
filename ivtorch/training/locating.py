"""Times for the sounds in clips that are only labelled as a whole.

Loudness shows where a clean clip's sound is. In a noisy clip it does not, so a small head also
learns from the clip labels which blocks tell the classes apart.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ivtorch.backends.frames import TemporalConvolutions
from ivtorch.data.activity import PAUSE, RANGE_DB, STEP, Habits, loudness, runs
from ivtorch.data.clips import Clips
from ivtorch.functional.batches import map_batches, pad
from ivtorch.functional.sequences import valid_mask
from ivtorch.models.tracker import Tracker
from ivtorch.runtime import ranks
from ivtorch.runtime.waveforms import Waveform, loaded
from ivtorch.training.phases import Phase

# The locating head learns from at most this many seconds, and from this many blocks in a step.
_SECONDS, _STEP_BLOCKS, _FAR_LONGER = 7200, 2048, 12
_REACH, _HIDDEN, _RATE, _DROPOUT = 0.56, 64, 1.5e-3, 0.3
# This much of a clip's mean vector is subtracted, and with it some of its background.
_CONTRAST = 0.5
# The contrast also leaves a sound's negative in the rest of its clip, and a head could learn to
# find that. So it comes in only after this share of the steps, and over as many again.
_PLAIN_SHARE = 0.25
# A class is heard where its chance is this share of its best in the clip.
_HEARD = 0.12
# A class that is heard in this share of its clips' loud time fills them, and loudness decides.
_FILLING = 0.8

Located = list[list[tuple[float, float, str]]]
"""Each clip's onsets, offsets and labels: plain values, which a checkpoint can hold."""


class Locator:
    """Gives times to the clips that lack them, and keeps the times of the others."""

    def __init__(self, *sets: Clips) -> None:
        self.labels, self.rate = sets[0].labels, sets[0].sample_rate
        timed = [events for clips in sets for events in clips.events or [None] * len(clips)]
        targets = torch.cat([clips.targets for clips in sets]).numpy() > 0
        waveforms = [waveform for clips in sets for waveform in clips.waveforms]
        self.timed = [[event[:3] for event in events or ()] for events in timed]
        self.untimed = [n for n, events in enumerate(timed) if events is None and targets[n].any()]
        self.waveforms, self.present = [waveforms[n] for n in self.untimed], targets[self.untimed]
        self.levels = ranks.shared_map(self._loudness, self.waveforms)
        self.habits = [Habits.of(self._of_class(self.levels, k)) for k in range(len(self.labels))]

    def by_loudness(self) -> Located:
        return self._located([np.ones((1, len(self.labels)))] * len(self.untimed), 1.0)

    def by_head(self, tracker: Tracker, head: nn.Module) -> Located:
        """With the trained locating head."""

        def score(vectors: Tensor) -> Tensor:
            return head.eval()(_contrasted(vectors)[None])[0]

        scores = ranks.shared_list(partial(_through, tracker, score), self.waveforms)
        return self._located([x.float().sigmoid().numpy() for x in scores], tracker.block)

    def _loudness(self, waveform: Waveform) -> np.ndarray:
        return loudness(loaded(waveform).numpy(force=True), self.rate)

    def _of_class(self, values: Sequence[np.ndarray], column: int) -> list[np.ndarray]:
        return [values[n] for n in np.flatnonzero(self.present[:, column]).tolist()]

    def _located(self, chances: Sequence[np.ndarray], block: float) -> Located:
        """From each untimed clip's chances `(T, K)`."""
        located = [list(events) for events in self.timed]
        for column, (label, habits) in enumerate(zip(self.labels, self.habits, strict=True)):
            levels = self._of_class(self.levels, column)
            heard = [
                _heard(chance[:, column], block, len(level))
                for chance, level in zip(self._of_class(chances, column), levels, strict=True)
            ]
            shares = [some[x > -RANGE_DB].mean() for some, x in zip(heard, levels, strict=True)]
            filling = not shares or np.median(shares) >= _FILLING
            clips = np.flatnonzero(self.present[:, column])
            for clip, level, some in zip(clips, levels, heard, strict=True):
                found = habits.sounds(level, use_floor=filling)
                found = found if filling else _narrowed(found, some, habits.clean)
                times = found * len(self.waveforms[clip]) / self.rate / len(level)
                located[self.untimed[clip]] += [
                    (onset, offset, label) for onset, offset in times.tolist()
                ]
        return located


def _narrowed(loud: np.ndarray, heard: np.ndarray, clean: bool) -> np.ndarray:
    """Of the loud stretches, what the class is heard in. A clean clip's stay whole."""
    if clean:
        kept = loud[[heard[first:end].any() for first, end in loud]]
    else:
        kept = runs(heard & _mask(loud, len(heard)))
        kept = kept[kept[:, 1] - kept[:, 0] > 2]
    return kept if len(kept) else loud


def _heard(chance: np.ndarray, block: float, steps: int) -> np.ndarray:
    """For each step of loudness, whether the class is heard."""
    fine = np.interp(
        (np.arange(steps) + 0.5) * STEP, (np.arange(len(chance)) + 0.5) * block, chance
    )
    return _mask(runs(fine >= _HEARD * fine.max(), PAUSE / STEP), steps)


def _mask(stretches: np.ndarray, steps: int) -> np.ndarray:
    mask = np.zeros(steps, bool)
    for first, end in stretches:
        mask[first:end] = True
    return mask


@torch.no_grad()
def _through(
    tracker: Tracker, head: Callable[[Tensor], Tensor], waveforms: Sequence[Waveform]
) -> list[Tensor]:
    """What the head makes of each clip's block vectors, on the CPU."""

    def each(*batch: Tensor) -> list[Tensor]:
        return [head(x).cpu() for x in tracker.vectors(*batch)]

    return map_batches(each, waveforms, tracker.centre.device, tracker)


def _contrasted(vectors: Tensor, share: float = 1.0) -> Tensor:
    return vectors - share * _CONTRAST * vectors.mean(0)


def new_locating_head(tracker: Tracker) -> nn.Module:
    """Its reach is short, so that a block can only be scored for what sounds near it."""
    layers = max(1, round(np.log2(_REACH / tracker.block + 1)))
    sizes = len(tracker.centre), len(tracker.labels)
    return TemporalConvolutions(*sizes, _HIDDEN, [2**layer for layer in range(layers)])


def locating_phase(
    tracker: Tracker,
    head: nn.Module,
    clips: Clips,
    others: Sequence[Waveform],
    steps: int,
    seed: int,
) -> Phase:
    """The head learns the clips' chances `Σ p^1.5 / Σ p^0.5`, between a mean and a peak.

    It also hears other sounds, which a single class needs.
    """
    sample, device = clips.at_most(_SECONDS, seed), tracker.centre.device
    targets = torch.cat([sample.targets, torch.zeros(len(others), len(clips.labels))]).to(device)
    plain = partial(_through, tracker.eval(), nn.Identity())
    vectors = [x.to(device) for x in ranks.shared_list(plain, [*sample.waveforms, *others])]
    size = int(np.clip(_STEP_BLOCKS / np.mean([len(clip) for clip in vectors]), 4, 32))

    typical = np.median([len(clip) for clip in vectors])

    def chances(clips: list[int], contrast: float) -> Tensor:
        batch, lengths = pad([_contrasted(vectors[n], contrast) for n in clips])
        scores = head(nn.functional.dropout1d(batch.mT, _DROPOUT).mT)
        salience = nn.functional.logsigmoid(scores) / 2
        weights = salience.where(valid_mask(scores, lengths)[..., None], -torch.inf).softmax(1)
        return (weights * scores.sigmoid()).sum(1).clamp(1e-6, 1 - 1e-6)

    def loss(step: int) -> Tensor:
        contrast = min(1, max(0, (step / steps - _PLAIN_SHARE) / _PLAIN_SHARE))
        chosen = torch.randint(len(vectors), (size,)).tolist()
        # The others are not padded to the length of a far longer clip.
        long = [n for n in chosen if len(vectors[n]) > _FAR_LONGER * typical]
        usual = [n for n in chosen if n not in long]
        pooled = torch.cat(
            [chances(some, contrast) for some in (usual, *([n] for n in long)) if some]
        )
        return nn.functional.binary_cross_entropy(pooled, targets[usual + long])

    return Phase("locating", steps, head, loss, lambda done: _RATE * min(1, 2 * (1 - done)))
