"""What validation recordings decide for a tracker: its pauses and thresholds, and its figures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from ivtorch.data.clips import Event
from ivtorch.detector import EVENT_PREFIX
from ivtorch.inference.events import find_events, referenced
from ivtorch.metrics import Timeline
from ivtorch.metrics.matching import collar_matches, overlap_matches
from ivtorch.models.tracker import Tracker

_PAUSES = (0.3, 0.15, 0.6, 0.0)
# Another pause than the first must gain this much F1.
_PAUSE_GAIN = 0.07
# A threshold is sought between these, with F1 smoothed over this width.
_CANDIDATES, _WIDTH = np.linspace(-1, 6, 71), 0.4
# A threshold must gain this much F1 for each squared step from the usual one. Few or easy
# validation scenes would otherwise put it anywhere.
_PRIOR, _PRIOR_CENTRE = 0.02, 2.6
# A class's own threshold counts as much as the shared one when it has this many sources.
_SHARED_WEIGHT = 20
# A false event counts as so many misses: real recordings hold far more background than these.
_FALSE_WEIGHT = 6.0
_FIGURES = ("overlap_f1", "collar_f1", "precision", "recall", "false_events_an_hour")


class Tracked(NamedTuple):
    """A validation recording."""

    tracks: np.ndarray
    events: Sequence[Event]
    seconds: float


def calibrate_tracker(
    tracker: Tracker,
    recordings: Sequence[Tracked],
    sources: Sequence[int],
) -> dict[str, float]:
    """Set the tracker's buffers, and return its figures. `sources` counts each class's."""
    tracks = [referenced(recording.tracks, tracker.block) for recording in recordings]

    def timeline(pauses: Sequence[float]) -> Timeline:
        def found(track: np.ndarray, seconds: float) -> list[Event]:
            classes = zip(track.T, tracker.labels, pauses, strict=True)
            return [e for x, k, p in classes for e in find_events(x, k, tracker.block, seconds, p)]

        pairs = zip(tracks, recordings, strict=True)
        return Timeline(
            tracker.labels, ((found(x, r.seconds), r.events, r.seconds) for x, r in pairs)
        )

    merits = np.array([_merits(timeline([pause] * len(sources)), 1.0).max(1) for pause in _PAUSES])
    merits[0] += _PAUSE_GAIN
    pauses = np.array(_PAUSES)[merits.argmax(0)].tolist()
    tracker.pauses.copy_(torch.tensor(pauses))

    merits = _merits(chosen := timeline(pauses), _FALSE_WEIGHT)
    heard = merits.any(1)
    merits -= _PRIOR * np.square(_CANDIDATES - _PRIOR_CENTRE) * merits.any(1, keepdims=True)
    own = _CANDIDATES[merits.argmax(1)]
    shared = float(_CANDIDATES[merits.sum(0).argmax()] if heard.any() else _PRIOR_CENTRE)
    trust = np.array(sources) / (np.array(sources) + _SHARED_WEIGHT) * heard
    tracker.thresholds.copy_(torch.from_numpy(shared + (own - shared) * trust))
    figures = chosen.figures(tracker.thresholds.cpu())
    return {
        EVENT_PREFIX + name: float(x) for name in _FIGURES if not (x := figures[name][1]).isnan()
    }


def _merits(timeline: Timeline, false_weight: float) -> np.ndarray:
    """Each class's smoothed F1 at each candidate threshold, `(K, candidates)`.

    A hit counts half for its overlap and half for its edges.
    """
    merits = []
    for found, scores, true, false in zip(
        timeline.found, timeline.scores, timeline.true, timeline.false, strict=True
    ):
        kept = (1 + np.tanh((scores[:, None] - _CANDIDATES) / (2 * _WIDTH))) / 2
        hits = sum(
            kept[match(found, true).found].sum(0) for match in (overlap_matches, collar_matches)
        )
        merits.append(hits / (np.where(false, false_weight, 1) @ kept + len(true) + 1e-9))
    return np.array(merits)
