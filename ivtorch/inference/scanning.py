"""Recordings of any length: scored in spans like the training clips, in bounded memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ivtorch.data.clips import Event
from ivtorch.detector import Detector
from ivtorch.runtime.errors import InputError
from ivtorch.runtime.waveforms import Waveform, load_ahead

# Spans of one or many recordings are scored together once they add up to this.
_BATCH_SECONDS = 160
# A window belongs to an event if its score is within this share of its span's best,
# or within the least drop of it.
_PEAK_SHARE = 0.5
_LEAST_DROP = 1.0
# Windows cannot resolve a pause of fewer seconds, so it does not end an event.
_LEAST_GAP = 0.75
# Features ignore the level, and would hear rounding noise as a sound. A span whose samples lie
# within three steps of 16 bits is silence, and its scores are held down.
_SILENT_RANGE, _SILENT_SCORE = 1e-4, -10.0


@dataclass(frozen=True)
class Scan:
    """What a detector made of one recording."""

    scores: Tensor
    """`(K,)`: each class's best over the spans."""
    present: Tensor
    """`(K,)`: whether any span has the class."""
    tracks: Tensor
    """`(W, K)`: how far each window stands out; positive inside an event."""
    span_scores: Tensor
    """`(W, K)`: the scores of the span in which each window is most central."""
    times: Tensor
    """`(W,)`: the middle of each window, in seconds."""
    duration: float
    labels: list[str]

    def events(self, start: float = 0.0) -> list[Event]:
        """The runs of positive windows by onset, their edges where the track crosses zero.

        `start` is the time at which the recording begins.
        """
        events: list[Event] = []
        times = self.times.numpy() + start
        for column, label in enumerate(self.labels):
            track = self.tracks[:, column].numpy()
            changes = np.flatnonzero(np.diff(track > 0, prepend=False, append=False))
            for first, end in changes.reshape(-1, 2):
                onset, offset = start, start + self.duration
                if first > 0:
                    onset = np.interp(0, track[[first - 1, first]], times[[first - 1, first]])
                if end < len(track):
                    offset = np.interp(0, track[[end, end - 1]], times[[end, end - 1]])
                score = float(self.span_scores[first:end, column].max())
                if events and events[-1].label == label and onset - events[-1].offset < _LEAST_GAP:
                    earlier = events.pop()
                    onset, score = earlier.onset, max(score, earlier.score)
                events.append(Event(float(onset), float(offset), label, score))
        return sorted(events)


@dataclass
class _Recording:
    samples: int = 0
    error: InputError | None = None
    read: bool = False
    # For each span: its first window's number, its scores, and its windows' tracks.
    spans: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)


def scan_waveforms(detector: Detector, waveforms: Iterable[Waveform]) -> Iterator[Scan]:
    """A scan of each waveform `(samples,)`, which is at the detector's rate."""
    for result in scan_each(detector, load_ahead([waveform] for waveform in waveforms)):
        if isinstance(result, InputError):
            raise result
        yield result


def scan_each(
    detector: Detector, recordings: Iterable[Iterable[Tensor]]
) -> Iterator[Scan | InputError]:
    """A result for each recording, given in pieces: its scan, or the error that reading it raised.

    How a recording is cut into pieces makes no difference.
    """
    waiting: deque[_Recording] = deque()
    batch: list[tuple[_Recording, int, Tensor]] = []

    def flush() -> Iterator[Scan | InputError]:
        if batch:
            owners, firsts, spans = zip(*batch, strict=True)
            for owner, first, *scored in zip(owners, firsts, *_score(detector, spans), strict=True):
                owner.spans.append((first, scored[0], scored[1]))
            batch.clear()
        while waiting and waiting[0].read:
            recording = waiting.popleft()
            yield recording.error or _assemble(detector, recording)

    for pieces in recordings:
        waiting.append(recording := _Recording())
        for first, span in _spans(detector, pieces, recording):
            batch.append((recording, first, span))
            if sum(len(span) for *_, span in batch) >= _BATCH_SECONDS * detector.config.sample_rate:
                yield from flush()
        recording.read = True
    yield from flush()


def _spans(
    detector: Detector, pieces: Iterable[Tensor], recording: _Recording
) -> Iterator[tuple[int, Tensor]]:
    """Half-overlapping spans on the windows' grid, each with the number of its first window.

    A recording no longer than the training clips is one span. A reading error is recorded.
    """
    config = detector.config
    hop = round(config.window_hop * config.sample_rate)
    width = round((config.window or config.window_hop) / config.window_hop)
    hops = max(2 * width, round(float(detector.span) / config.window_hop))
    size, stride = hops * hop, hops // 2
    whole = max(size + stride * hop, round(float(detector.longest) * config.sample_rate) + hop)
    pending, first = torch.zeros(0), 0
    try:
        for piece in pieces:
            recording.samples += len(piece)
            pending = torch.cat([pending, piece.cpu()])
            while recording.samples > whole and len(pending) >= size + stride * hop:
                yield first, pending[:size]
                pending, first = pending[stride * hop :], first + stride
    except InputError as error:
        recording.error = error
        return
    if len(pending):
        yield first, pending
    else:
        recording.error = InputError("the recording holds no samples")


@torch.no_grad()
def _score(detector: Detector, spans: tuple[Tensor, ...]) -> tuple[Tensor, list[Tensor]]:
    """The spans' scores `(B, K)`, and the tracks `(W, K)` of each."""
    embeddings = detector.extractor.embed_each(spans)
    pooled, by_window = zip(
        *(head.score(head.inputs(embeddings)) for head in detector.each_head()), strict=True
    )
    scores = (detector.fuse(pooled) - detector.thresholds).cpu()
    silent = torch.tensor([span.max() - span.min() < _SILENT_RANGE for span in spans])
    scores[silent] = scores[silent].clamp(max=_SILENT_SCORE)
    if detector.config.window is None:
        hop = detector.config.window_hop * detector.config.sample_rate
        windows = [scores.new_zeros(max(1, round(len(x) / hop)), scores.shape[1]) for x in spans]
    else:
        windows = list(
            detector.margins(by_window[-1]).cpu().split(embeddings.window_counts.tolist())
        )
    tracks = []
    for margins, score, passes in zip(windows, scores, detector.decide(scores), strict=True):
        peak = margins.amax(0)
        drop = ((1 - _PEAK_SHARE) * peak).clamp(min=_LEAST_DROP)
        tracks.append(margins - peak + torch.where(passes, drop, score.clamp(max=0)))
    return scores, tracks


def _assemble(detector: Detector, recording: _Recording) -> Scan:
    config = detector.config
    last, _, last_tracks = recording.spans[-1]
    tracks = torch.empty(last + len(last_tracks), len(detector.labels))
    span_scores, end = torch.empty_like(tracks), 0
    for first, scores, span_tracks in recording.spans:
        # Two spans share their overlap at its middle: near its edge, a span hears only slivers.
        start, end = (first + end) // 2, first + len(span_tracks)
        tracks[start:end], span_scores[start:end] = span_tracks[start - first :], scores
    duration = recording.samples / config.sample_rate
    hop = round(config.window_hop * config.sample_rate) / config.sample_rate
    times = torch.arange(len(tracks), dtype=torch.float64) * hop + (config.window or hop) / 2
    return Scan(
        span_scores.amax(0),
        detector.decide(torch.stack([scores for _, scores, _ in recording.spans])).any(0),
        tracks,
        span_scores,
        times.clamp(max=duration),
        duration,
        detector.labels,
    )
