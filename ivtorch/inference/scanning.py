"""Recordings of any length, scored as they are read: their events, and their tags."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ivtorch.data.silence import without_padding
from ivtorch.detector import Detector
from ivtorch.inference.scans import Scan
from ivtorch.inference.spans import SpanScanner
from ivtorch.inference.tracks import TrackScanner
from ivtorch.models.streaming import Recordings, Span, raising, scan_with
from ivtorch.models.tracker import Tracker
from ivtorch.runtime.errors import InputError
from ivtorch.runtime.waveforms import Waveform, load_ahead


class Tagged(NamedTuple):
    """Scores and decisions: `(K,)` of one recording, or `(N, K)` of several."""

    scores: Tensor
    present: Tensor


def scan_waveforms(model: Detector | Tracker, waveforms: Iterable[Waveform]) -> Iterator[Scan]:
    """A scan of each waveform `(samples,)`, which is at the model's rate."""
    return raising(scan_each(model, load_ahead([waveform] for waveform in waveforms)))


def tag_waveforms(detector: Detector, waveforms: Iterable[Waveform]) -> Tagged:
    """The scores and decisions `(N, K)` of the waveforms."""
    results = raising(tag_each(detector, load_ahead([waveform] for waveform in waveforms)))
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
        return scan_with(TrackScanner(finder, thresholds), recordings, finder)
    return scan_with(SpanScanner(finder, thresholds), recordings, finder)


def tag_each(detector: Detector, recordings: Recordings) -> Iterator[Tagged | InputError]:
    """One about as long as the training clips is scored whole; a longer one by its events."""
    if detector.config.trim_padding:
        recordings = (without_padding(x, detector.config.sample_rate) for x in recordings)
    if detector.tracker:
        return scan_with(_Tagger(detector, detector.tracker), recordings, detector)
    scans = scan_each(detector, recordings)
    return (x if isinstance(x, InputError) else Tagged(x.scores, x.present) for x in scans)


class _Tagger:
    def __init__(self, detector: Detector, tracker: Tracker) -> None:
        self.detector, self.tracks = detector, TrackScanner(tracker, tracker.thresholds.cpu())
        self.sample_rate, self.size = tracker.sample_rate, self.tracks.size
        seconds = max(1.5 * float(detector.span), 1.25 * float(detector.longest))
        self.longest = round(seconds * self.sample_rate)
        self.stride, self.whole = self.tracks.stride, max(self.longest, self.tracks.whole)

    def score(self, spans: Sequence[Span]) -> list[Tensor]:
        """A clip's scores `(K,)`, and the tracks `(T, K)` of anything longer."""
        short = [span.whole and len(span.samples) <= self.longest for span in spans]
        pairs = list(zip(spans, short, strict=True))
        scores = iter(self.detector.score_each([x.samples for x, clip in pairs if clip]))
        tracks = iter(self.tracks.score([x for x, clip in pairs if not clip]))
        return [next(scores if clip else tracks) for clip in short]

    def assemble(self, scored: Sequence[Tensor], samples: int) -> Tagged:
        if samples <= self.longest:
            return Tagged(scored[0], self.detector.decide(scored[0]))
        scan = self.tracks.assemble(scored, samples)
        return Tagged(scan.scores, scan.present)
