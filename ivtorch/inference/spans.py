"""Scanning without a tracker, as the papers do: in spans that are scored like training clips."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ivtorch.data.activity import runs
from ivtorch.data.clips import Event
from ivtorch.detector import Detector
from ivtorch.inference.scans import Scan
from ivtorch.models.streaming import Span

# A window belongs to an event if its score is within this share of its span's best,
# or within the least drop of it.
_PEAK_SHARE = 0.5
_LEAST_DROP = 1.0
# Windows cannot resolve a pause of fewer seconds, so it does not end an event.
_LEAST_GAP = 0.75


class SpanScanner:
    """Spans overlap by half, and lie on the windows' grid."""

    def __init__(self, detector: Detector, thresholds: Tensor) -> None:
        self.detector, self.thresholds = detector, thresholds
        # A higher threshold only drops events, so they are formed at the lower of the two.
        self._floor = thresholds.minimum(detector.thresholds.cpu())
        config = detector.config
        self.sample_rate = config.sample_rate
        self._hop = round(config.window_hop * config.sample_rate)
        width = round((config.window or config.window_hop) / config.window_hop)
        hops = max(2 * width, round(float(detector.span) / config.window_hop))
        self.size, self.stride = hops * self._hop, hops // 2 * self._hop
        longest = round(float(detector.longest) * config.sample_rate) + self._hop
        self.whole = max(self.size + self.stride, longest)

    @torch.no_grad()
    def score(self, spans: Sequence[Span]) -> list[tuple[Tensor, Tensor]]:
        """Each span's scores `(K,)`, and how far its windows stand out `(W, K)`."""
        detector, clips = self.detector, [span.samples for span in spans]
        judged = detector.judge_each(clips)
        scores = torch.stack([x.scores for x in judged]) + detector.thresholds.cpu() - self._floor
        if detector.config.window is None:
            counts = [max(1, round(len(clip) / self._hop)) for clip in clips]
            windows = scores.new_zeros(sum(counts), scores.shape[1]).split(counts)
        else:
            windows = tuple(detector.margins(x.windows) for x in judged)
        passing = detector.decide(scores) & (scores > 0)
        tracks = []
        for margins, score, passes in zip(windows, scores, passing, strict=True):
            peak = margins.amax(0)
            drop = ((1 - _PEAK_SHARE) * peak).clamp(min=_LEAST_DROP)
            tracks.append(margins - peak + torch.where(passes, drop, score.clamp(max=0)))
        return list(zip(scores, tracks, strict=True))

    def assemble(self, scored: Sequence[tuple[Tensor, Tensor]], samples: int) -> Scan:
        labels, step = self.detector.labels, self.stride // self._hop
        tracks = torch.empty((len(scored) - 1) * step + len(scored[-1][1]), len(labels))
        span_scores, end = torch.empty_like(tracks), 0
        for number, (scores, span_tracks) in enumerate(scored):
            # Two spans share their overlap at its middle: near its edge, a span hears only slivers.
            first = number * step
            start, end = (first + end) // 2, first + len(span_tracks)
            tracks[start:end], span_scores[start:end] = span_tracks[start - first :], scores
        duration, hop = samples / self.sample_rate, self._hop / self.sample_rate
        times = torch.arange(len(tracks), dtype=torch.float64) * hop
        times = (times + (self.detector.config.window or hop) / 2).clamp(max=duration)
        classes = zip(labels, tracks.T, span_scores.T.double() + self._floor[:, None], strict=True)
        found = [_events(*one, times.numpy(), duration) for one in classes]
        margins = torch.stack([scores for scores, _ in scored]) - (self.thresholds - self._floor)
        return Scan(
            labels,
            duration,
            tracks,
            times,
            sorted(event for events in found for event in events),
            self.thresholds,
            margins.amax(0),
            self.detector.decide(margins).any(0),
        )


def _events(
    label: str, standing: Tensor, span_scores: Tensor, times: np.ndarray, duration: float
) -> list[Event]:
    """The runs of positive windows, their edges where the track crosses zero."""
    events: list[Event] = []
    track = standing.numpy()
    for first, end in runs(track > 0):
        onset, offset = 0.0, duration
        if first > 0:
            onset = np.interp(0, track[[first - 1, first]], times[[first - 1, first]])
        if end < len(track):
            offset = np.interp(0, track[[end, end - 1]], times[[end, end - 1]])
        score = float(span_scores[first:end].max())
        if events and onset - events[-1].offset < _LEAST_GAP:
            earlier = events.pop()
            onset, score = earlier.onset, max(score, earlier.score)
        events.append(Event(float(onset), float(offset), label, score))
    return events
