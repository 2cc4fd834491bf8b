"""From a tracker's scores `(T, K)` to events. Every step looks back, as live input needs."""

import math
from collections.abc import Iterator

import numpy as np

from ivtorch.data.activity import runs
from ivtorch.data.clips import Event

EDGE = -0.4
"""An event is a run of blocks above these log odds, a chance of 0.4."""
LOWEST_THRESHOLD = -2.0
"""No event's score is this low."""
CLIP_SECONDS = 6
"""A recording this short may be all sound, and is no reference."""

# The reference is this quantile of the last minute, or at first of the first second.
_QUANTILE, _MEMORY = 0.3, 60
# The score of a background that holds nothing of a class, and the most that is subtracted.
_QUIET, _MOST_SUBTRACTED = -5.0, 5.0
# There is no reference where the opposite quantile reaches this score, which backgrounds do not.
_CERTAIN = 4.5
# After the first seconds, the reference rises by at most this much a second.
_SETTLING, _RISE = 10, 0.05
# The pause that ends an event grows by its first length with every so many seconds of event.
_PATIENCE, _LONGEST_PAUSE = 1.5, 1.0
_NOTCH_BLOCKS = 2.5
# An edge lies where the track has come this share of the way to its peak within so many seconds.
_EDGE_SHARE, _EDGE_REACH = 0.1, 0.8
# A score is this quantile of the event's blocks, and gains with the log of its length.
_SCORE_QUANTILE, _LENGTH_WEIGHT, _LENGTHS = 0.7, 0.6, (0.1, 4.0)


def referenced(tracks: np.ndarray, block: float) -> np.ndarray:
    """The tracks of a whole recording, less its `Reference`."""
    return tracks if len(tracks) * block <= CLIP_SECONDS else Reference(block).subtracted(tracks)


class Reference:
    """What a recording's own background scores.

    Rain scores lukewarm as applause for minutes on end, so each class's recent low quantile is
    brought down to that of a quiet background. Two rules spare a real sound that lasts: the
    reference rises only slowly, and it fades where the class is often certain.
    """

    def __init__(self, block: float) -> None:
        self._second, self._thinning = max(1, round(1 / block)), max(1, round(0.25 / block))
        self._past: np.ndarray | None = None
        self._blocks, self._excess = 0, np.zeros(1, np.float32)

    def subtracted(self, tracks: np.ndarray) -> np.ndarray:
        """The next blocks `(T, K)`, of which the first call needs a second's worth."""
        second, start = self._second, self._blocks
        if not len(tracks):
            return tracks
        known = tracks if self._past is None else np.concatenate([self._past, tracks])
        self._blocks, self._past = start + len(tracks), known[-_MEMORY * second :].copy()
        lost, result = self._blocks - len(known), tracks.copy()
        for now in range(start // second, math.ceil(self._blocks / second)):
            if now * second >= start:
                first, end = max(0, now - _MEMORY) * second, max(1, now) * second
                self._update(known[first - lost : end - lost], now)
            result[max(0, now * second - start) : (now + 1) * second - start] -= self._excess
        return result

    def _update(self, recent: np.ndarray, now: int) -> None:
        ordered = np.sort(recent[:: self._thinning] if now > _SETTLING else recent, 0)
        # An event may well fill most of the first seconds, so those take a lower quantile.
        quantile = _QUANTILE * min(1, now / _SETTLING)
        low, high = (ordered[int(x * len(ordered))] for x in (quantile, 1 - _QUANTILE))
        excess = (low - _QUIET).clip(0, _MOST_SUBTRACTED) * (_CERTAIN - high).clip(0, 1)
        self._excess = np.minimum(excess, self._excess + _RISE) if now > _SETTLING else excess


def find_events(
    track: np.ndarray, label: str, block: float, duration: float, pause: float
) -> list[Event]:
    """Every event in one class's track `(T,)` that any threshold could report, with its score.

    A threshold then keeps or drops each one whole, so it never moves an edge.
    """
    events: list[Event] = []
    for first, end in _stretches(track, block, pause):
        onset = _crossing(track, first, end, block)
        after = _crossing(track[::-1], len(track) - end, len(track) - first, block)
        offset = len(track) * block - after if after else duration
        scores = np.sort(track[first:end])
        length = min(max(offset - onset, _LENGTHS[0]), _LENGTHS[1])
        score = max(EDGE, scores[int(_SCORE_QUANTILE * len(scores))])
        events.append(Event(onset, offset, label, float(score + _LENGTH_WEIGHT * math.log(length))))
    # Training leaves a notch between sounds that touch, and the notch belongs to the first.
    for number, later in enumerate(events[1:]):
        if later.onset - events[number].offset < _NOTCH_BLOCKS * block:
            events[number] = events[number]._replace(offset=later.onset)
    return events


class EventStream:
    """`find_events` for a track that arrives in parts. It keeps only what is still open."""

    def __init__(self, label: str, block: float, pause: float) -> None:
        self.label, self.block, self.pause = label, block, pause
        self._track, self._start = np.zeros(0, np.float32), 0.0

    def push(self, part: np.ndarray, duration: float | None = None) -> list[Event]:
        """The events that nothing can change any more; or all, given the recording's duration."""
        track, block, start = np.concatenate([self._track, part]), self.block, self._start
        stretches = list(_stretches(track, block, self.pause))
        settled = len(stretches) if duration else self._settled(stretches, len(track))
        seconds = duration - start if duration else len(track) * block
        events = find_events(track, self.label, block, seconds, self.pause) if settled else []
        cut = stretches[settled - 1][1] if settled else 0
        cut = max(0, len(track) - 1) if settled == len(stretches) else cut
        self._track, self._start = track[cut:], start + cut * block
        return [
            event._replace(onset=start + event.onset, offset=start + event.offset)
            for event in events[:settled]
        ]

    def _settled(self, stretches: list[tuple[int, int]], blocks: int) -> int:
        """How many have had their pause, and are clear of the next one's moving onset."""
        near, reach = _NOTCH_BLOCKS + 1, round(_EDGE_REACH / self.block)
        for number, (first, end) in enumerate(stretches):
            if number + 1 == len(stretches):
                pause = _ending_pause((end - first) * self.block, self.pause)
                return number + (blocks - end >= near and (blocks - end) * self.block >= pause)
            following = stretches[number + 1][0]
            if following - end < near and blocks < following + reach:
                return number
        return 0


def _ending_pause(seconds: float, pause: float) -> float:
    """After an event that has lasted so long."""
    return min(pause * (1 + seconds / _PATIENCE), _LONGEST_PAUSE)


def _stretches(track: np.ndarray, block: float, pause: float) -> Iterator[tuple[int, int]]:
    """The runs above the edge, joined over their pauses. A long sound may pause for longer."""
    first = end = 0
    for start, stop in runs(track > EDGE).tolist():
        if not end or (start - end) * block >= _ending_pause((end - first) * block, pause):
            if end:
                yield first, end
            first = start
        end = stop
    if end:
        yield first, end


def _crossing(track: np.ndarray, first: int, end: int, block: float) -> float:
    """The time at which the stretch begins, between the middles of two blocks."""
    beginning = track[first : min(end, first + max(1, round(_EDGE_REACH / block)))]
    level = EDGE + _EDGE_SHARE * (beginning.max() - EDGE)
    inside = first + int((beginning >= level).argmax())
    if inside == 0:
        return 0.0
    early = (track[inside] - level) / max(track[inside] - track[inside - 1], 1e-9)
    return float(inside + 0.5 - min(early, 1)) * block
