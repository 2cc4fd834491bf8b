"""Recordings of any length, scored as they are read: their events, and their tags."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ivtorch.detector import Detector
from ivtorch.inference.scans import Scan, Scanner
from ivtorch.inference.spans import SpanScanner, hold_down_silence
from ivtorch.inference.tracks import TrackScanner
from ivtorch.models.tracker import Tracker
from ivtorch.runtime.errors import InputError
from ivtorch.runtime.waveforms import Waveform, load_ahead

Result = TypeVar("Result")
Recordings = Iterable[Iterable[Tensor]]
"""Each in pieces, at the model's rate. How it is cut into them makes no difference."""

# Spans of one or many recordings are scored together once they add up to this.
_BATCH_SECONDS = 128


class Tagged(NamedTuple):
    scores: Tensor
    present: Tensor


@dataclass
class _Recording:
    samples: int = 0
    error: InputError | None = None
    read: bool = False
    scored: list[Any] = field(default_factory=list)


def scan_waveforms(model: Detector | Tracker, waveforms: Iterable[Waveform]) -> Iterator[Scan]:
    """A scan of each waveform `(samples,)`, which is at the model's rate."""
    return _raising(scan_each(model, load_ahead([waveform] for waveform in waveforms)))


def tag_waveforms(detector: Detector, waveforms: Iterable[Waveform]) -> Tagged:
    """The scores and decisions `(N, K)` of the waveforms."""
    results = _raising(tag_each(detector, load_ahead([waveform] for waveform in waveforms)))
    return Tagged(*map(torch.stack, zip(*results, strict=True)))


def scan_each(
    model: Detector | Tracker, recordings: Recordings, thresholds: Tensor | None = None
) -> Iterator[Scan | InputError]:
    """For each recording, its scan or the error that reading it raised.

    `thresholds` `(K,)` take the place of the model's own.
    """
    finder = model if isinstance(model, Tracker) else model.tracker or model
    thresholds = finder.thresholds.cpu() if thresholds is None else thresholds
    if isinstance(finder, Tracker):
        return _scan_with(TrackScanner(finder, thresholds), recordings)
    return _scan_with(SpanScanner(finder, thresholds), recordings)


def tag_each(detector: Detector, recordings: Recordings) -> Iterator[Tagged | InputError]:
    """One about as long as the training clips is scored whole; a longer one by its events."""
    if detector.tracker is None:
        yield from map(_tags_of, scan_each(detector, recordings))
        return
    rate = detector.config.sample_rate
    longest = rate * max(1.5 * float(detector.span), 1.25 * float(detector.longest))
    clips: list[Tensor] = []

    def flush() -> Iterator[Tagged]:
        if clips:
            scores = hold_down_silence(detector.score_each(clips), clips)
            clips.clear()
            yield from map(Tagged, scores, detector.decide(scores))

    for recording in recordings:
        try:
            beginning = _take(pieces := iter(recording), longest)
        except InputError as error:
            yield from flush()
            yield error
            continue
        if 0 < sum(map(len, beginning)) <= longest:
            clips.append(torch.cat(beginning).cpu())
            if sum(map(len, clips)) >= _BATCH_SECONDS * rate:
                yield from flush()
        else:
            yield from flush()
            yield from map(_tags_of, scan_each(detector, [chain(beginning, pieces)]))
    yield from flush()


def _tags_of(scan: Scan | InputError) -> Tagged | InputError:
    return scan if isinstance(scan, InputError) else Tagged(scan.scores, scan.present)


def _take(pieces: Iterator[Tensor], samples: float) -> list[Tensor]:
    """Pieces until they hold more than so many samples, or run out."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        if (samples := samples - len(piece)) < 0:
            break
    return taken


def _raising(results: Iterable[Result | InputError]) -> Iterator[Result]:
    for result in results:
        if isinstance(result, InputError):
            raise result
        yield result


def _scan_with(scanner: Scanner, recordings: Recordings) -> Iterator[Scan | InputError]:
    waiting: deque[_Recording] = deque()
    batch: list[tuple[_Recording, Tensor]] = []

    def flush() -> Iterator[Scan | InputError]:
        if batch:
            owners, spans = zip(*batch, strict=True)
            for owner, scored in zip(owners, scanner.score(spans), strict=True):
                owner.scored.append(scored)
            batch.clear()
        while waiting and waiting[0].read:
            recording = waiting.popleft()
            yield recording.error or scanner.assemble(recording.scored, recording.samples)

    for pieces in recordings:
        waiting.append(recording := _Recording())
        for span in _spans(scanner, pieces, recording):
            batch.append((recording, span))
            if sum(len(span) for _, span in batch) >= _BATCH_SECONDS * scanner.sample_rate:
                yield from flush()
        recording.read = True
    yield from flush()


def _spans(scanner: Scanner, pieces: Iterable[Tensor], recording: _Recording) -> Iterator[Tensor]:
    """The recording's samples are counted, and a reading error is recorded."""
    pending, held = [], 0
    try:
        for piece in pieces:
            pending.append(piece.cpu())
            recording.samples, held = recording.samples + len(piece), held + len(piece)
            while recording.samples > scanner.whole and held >= scanner.size + scanner.stride:
                joined = torch.cat(pending) if pending[1:] else pending[0]
                yield joined[: scanner.size]
                pending, held = [joined[scanner.stride :]], held - scanner.stride
    except InputError as error:
        recording.error = error
        return
    if held:
        yield torch.cat(pending)
    else:
        recording.error = InputError("the recording holds no samples")
