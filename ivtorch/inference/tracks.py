"""Scanning with a tracker."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ivtorch.config import USUAL_RATE
from ivtorch.inference.events import LOWEST_THRESHOLD, find_events, referenced
from ivtorch.inference.scans import Scan
from ivtorch.models.streaming import Span
from ivtorch.models.tracker import Tracker

# Seconds. A span hears all that the default features and head reach, before and after the part
# whose scores are kept, so the tracks are those of the recording scored in one piece.
_KEPT, _BEFORE, _AFTER = 256.0, 10.4, 2.4
# A live stream is scored once it has so many new blocks, from a multiple of so many, at which
# every stream's frames begin anew.
_LEAST_NEW_BLOCKS, _ALIGNMENT = 2, 10


class TrackScanner:
    """Scores a recording in long spans, which overlap by as much as a tracker hears."""

    def __init__(self, tracker: Tracker, thresholds: Tensor) -> None:
        self.tracker, self.thresholds, self.sample_rate = tracker, thresholds, tracker.sample_rate
        # Longer spans overlap less, but at a high rate they would take much memory.
        kept = _KEPT if self.sample_rate <= USUAL_RATE else _KEPT / 2
        self._kept, self._before, after = (
            round(x / tracker.block) for x in (kept, _BEFORE, _AFTER)
        )
        self.stride = self._kept * tracker.block_size
        self.size = self.whole = self.stride + (self._before + after) * tracker.block_size

    def score(self, spans: Sequence[Span]) -> list[Tensor]:
        return self.tracker.track_each([span.samples for span in spans])

    def assemble(self, scored: Sequence[Tensor], samples: int) -> Scan:
        tracker, duration = self.tracker, samples / self.sample_rate
        kept = [span[self._before :][: self._kept] for span in scored[:-1]]
        raw = torch.cat([scored[0][: self._before], *kept, scored[-1][self._before :]])
        tracks = referenced(raw.float().numpy(), tracker.block)
        classes = zip(tracks.T, tracker.labels, tracker.pauses.tolist(), strict=True)
        found = [
            find_events(x, label, tracker.block, duration, pause) for x, label, pause in classes
        ]
        # A class without any event is ranked by its peak, below every class that has one.
        best = [
            max((event.score for event in events), default=LOWEST_THRESHOLD + min(0, float(peak)))
            for events, peak in zip(found, tracks.max(0), strict=True)
        ]
        thresholds = self.thresholds.double().clamp(min=LOWEST_THRESHOLD)
        scores = torch.tensor(best, dtype=torch.float64) - thresholds
        return Scan(
            tracker.labels,
            duration,
            torch.from_numpy(tracks),
            (torch.arange(len(tracks), dtype=torch.float64) + 0.5) * tracker.block,
            sorted(event for events in found for event in events),
            thresholds,
            scores.float(),
            scores > 0,
        )


class TrackStream:
    """The tracks of a recording that is still growing, as soon as nothing can change them."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.pending = [np.zeros(0, np.float32)]
        """Audio from the block `_first` on. The caller adds to it."""
        self._first = self._given = 0

    def new(self, last: bool) -> np.ndarray:
        """`(T, K)`: the blocks that have not been given yet."""
        tracker, size = self.tracker, self.tracker.block_size
        before, after = (round(x / tracker.block) for x in (_BEFORE, _AFTER))
        heard = self._first + sum(map(len, self.pending)) // size
        end = max(1, heard) if last else heard - after
        if end - self._given < (1 if last else _LEAST_NEW_BLOCKS):
            return np.zeros((0, len(tracker.labels)), np.float32)
        audio = np.concatenate(self.pending)
        (tracks,) = tracker.track_each([torch.from_numpy(audio)])
        new = tracks[self._given - self._first : end - self._first].float().numpy()
        first = max(0, end - before) // _ALIGNMENT * _ALIGNMENT
        self.pending = [audio[(first - self._first) * size :].copy()]
        self._first, self._given = first, end
        return new
