"""Events from audio that is still arriving."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import takewhile
from queue import Queue
from threading import Thread
from typing import BinaryIO

import numpy as np
from torch import Tensor

from ivtorch.data.audio import blocks_of, checked, convert_blocks, stream_file_object
from ivtorch.data.clips import Event
from ivtorch.data.decoding.blocks import Block
from ivtorch.detector import Detector
from ivtorch.inference.events import CLIP_SECONDS, LOWEST_THRESHOLD, EventStream, Reference
from ivtorch.inference.files import Threshold, event_thresholds
from ivtorch.inference.tracks import TrackStream
from ivtorch.runtime.errors import InputError, require

# Until a stream has lasted this many seconds, nothing is overdue, and it may yet be a mere clip.
_HELD_SECONDS = 3.6
_WAITING_PIECES = 1000


class Listener:
    """Push chunks of audio, and get each event within four seconds of its end.

    The events are those that `detect` finds in the same audio as a file. Memory stays flat.

    Args:
        detector: A detector that has a tracker.
        sample_rate: The rate of the chunks in hertz. The default is the model's rate.
        threshold: Replaces the model's thresholds, as it does in `detect`.
    """

    def __init__(
        self, detector: Detector, sample_rate: int | None = None, threshold: Threshold = None
    ) -> None:
        self._events = _Events(detector, threshold)
        self._rate = sample_rate or detector.config.sample_rate
        self._closed = False
        self._blocks: deque[Block] = deque()
        self._pieces = convert_blocks(self._supply(), detector.config.sample_rate)

    def push(self, chunk: np.ndarray | Tensor) -> list[Event]:
        """Takes `(samples,)` or `(samples, channels)`, and returns the events that they end."""
        require(not self._closed, "the listener is closed")
        if not len(chunk):
            return []
        # The caller may fill the same buffer again.
        blocks = [x._replace(samples=x.samples.copy()) for x in blocks_of(chunk, self._rate)]
        self._blocks += [checked(block) for block in blocks]
        pieces = list(takewhile(lambda piece: len(piece) or self._blocks, self._pieces))
        return self._events.push(pieces)

    def close(self) -> list[Event]:
        """The events that are left when the audio ends."""
        was_open, self._closed = not self._closed, True
        return self._events.push(list(self._pieces), last=True) if was_open else []

    def _supply(self) -> Iterator[Block]:
        """An empty block passes through the conversion, and says that it has had all there is."""
        while self._blocks:
            yield (block := self._blocks.popleft())
            while not (self._blocks or self._closed):
                yield block._replace(samples=block.samples[:0])


def listen(
    detector: Detector, file: BinaryIO, threshold: Threshold = None, name: str = "the stream"
) -> Iterator[Event]:
    """Each event in a WAV or another streamable format, from a pipe, as soon as it is complete."""
    events, queue = (
        _Events(detector, threshold),
        Queue[np.ndarray | Exception | None](_WAITING_PIECES),
    )

    def read() -> None:
        try:
            for piece in stream_file_object(file, detector.config.sample_rate, name):
                queue.put(piece.numpy())
            queue.put(None)
        except Exception as error:
            queue.put(error)

    def follow() -> Iterator[Event]:
        # The reader never keeps a recorder waiting, and all that has piled up is scored at once.
        Thread(target=read, daemon=True).start()
        ended = False
        while not ended:
            items = [queue.get() for _ in range(max(1, queue.qsize()))]
            pieces = [item for item in items if isinstance(item, np.ndarray)]
            ended = len(pieces) < len(items)
            yield from events.push(pieces, ended)
        if isinstance(items[-1], Exception):
            raise items[-1]
        require(events.samples, f"{name}: holds no samples")

    return follow()


class _Events:
    """From mono samples at the model's rate."""

    def __init__(self, detector: Detector, threshold: Threshold) -> None:
        if (tracker := detector.tracker) is None:
            raise InputError("live input needs a model with a tracker: train it again")
        self.tracker, self.tracks, self.samples = tracker, TrackStream(tracker), 0
        thresholds = event_thresholds(detector, threshold).double().clamp(min=LOWEST_THRESHOLD)
        self.thresholds = dict(zip(tracker.labels, thresholds.tolist(), strict=True))
        self.beginning: list[np.ndarray] | None = []
        """All tracks so far, while the stream may still end as a clip, which has no reference."""
        self._begin()

    def _begin(self) -> None:
        tracker, self.reference = self.tracker, Reference(self.tracker.block)
        pairs = zip(tracker.labels, tracker.pauses.tolist(), strict=True)
        self.classes = [EventStream(label, tracker.block, pause) for label, pause in pairs]

    def push(self, pieces: list[np.ndarray], last: bool = False) -> list[Event]:
        self.samples += sum(map(len, pieces))
        seconds, block = self.samples / self.tracker.sample_rate, self.tracker.block
        self.tracks.pending += pieces
        if not self.samples or (seconds < _HELD_SECONDS and not last):
            return []
        tracks, duration = self.tracks.new(last), seconds if last else None
        if (
            last
            and self.beginning is not None
            and math.floor(seconds / block) * block <= CLIP_SECONDS
        ):
            self._begin()
            return self._found(np.concatenate([*self.beginning, tracks]), duration)
        found = self._found(self.reference.subtracted(tracks), duration)
        if self.beginning is not None:
            still = not found and seconds <= CLIP_SECONDS + block
            self.beginning = [*self.beginning, tracks] if still else None
        return found

    def _found(self, tracks: np.ndarray, duration: float | None) -> list[Event]:
        pairs = zip(self.classes, tracks.T, strict=True)
        return sorted(
            event._replace(score=event.score - self.thresholds[event.label])
            for stream, track in pairs
            for event in stream.push(track, duration)
            if event.score > self.thresholds[event.label]
        )
