"""A search's three steps: learn from a sample, look through all the audio, and rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ivtorch.data.entries import Entry
from ivtorch.data.examples import laid_into
from ivtorch.data.pieces import stream_each
from ivtorch.data.scenes import Scene, block_targets
from ivtorch.data.silence import is_silent
from ivtorch.functional.batches import map_batches
from ivtorch.inference.files import OnError
from ivtorch.inference.similarity import Metric, relevance
from ivtorch.inference.stretches import PAUSE, Stretch, cut_stretches, pooled, usual_change
from ivtorch.models.streaming import Span, scan_with
from ivtorch.models.tracker import Tracker
from ivtorch.runtime.errors import InputError
from ivtorch.runtime.progress import track

CANDIDATES = 4000
"""The most stretches that are kept and ranked. It bounds the memory, and the number of rows."""

# Scenes of all examples together. The metric is fitted to so many sounds, in so many scenes each.
_EXAMPLE_SCENES, _SOUNDS, _VARIANTS, _SCENES_AT_ONCE = 60, 150, 4, 12
# In blocks: a span, which has one background, and the width and step of the metric's windows.
_SPAN, _WINDOWS = 400, (15, 5)
# So much of its surroundings' mean is subtracted from a sound's. In a scene, which is short, the
# sound's own blocks have only this weight in that mean.
_CONTRAST, _OWN_WEIGHT = 0.4, 0.3
# A row takes in the stretches beside it that have this share of its score. Once it has lasted so
# many seconds, its sound is its own background and scores less, and any positive score will do.
_JOINING_SHARE, _LASTING = 0.5, 8.0
# A stretch of background is seldom what is looked for, and starts a row with this much less.
_BACKGROUND_COST = 0.7


class Occurrence(NamedTuple):
    """One row of a search, timed in seconds from the start of the file."""

    path: str
    onset: float
    offset: float
    label: str
    score: float


@dataclass
class Place:
    """Where a span lies, which is known once its recording has been read to the end."""

    number: int
    """Among the spans of all recordings."""
    entry: Entry | None = None
    start: float = 0.0
    end: float = 0.0
    """Of the recording."""


class Candidate(NamedTuple):
    """A stretch that was kept, with its vector after the metric."""

    place: Place
    stretch: Stretch
    vector: Tensor
    match: float
    """The mean cosine with the examples."""


class Searcher:
    """Learns from a sample of the audio how to compare its sounds.

    Args:
        tracker: A new one, for its block vectors. It is standardised here.
        parts: The sizes of a block vector's parts, which are to count alike.
        sounds: The examples.
        sample: Pieces of the audio.
        rng: For the scenes.
    """

    def __init__(
        self,
        tracker: Tracker,
        parts: Sequence[int],
        sounds: Sequence[Tensor],
        sample: Sequence[Tensor],
        rng: np.random.Generator,
    ) -> None:
        self.tracker, self.sample, self.rng = tracker, sample, rng
        # In a sample of steady noise alone, the least wobble would look like a sound.
        scenes = laid_into(sounds, sample, 1, tracker.sample_rate, rng)
        pieces = [*sample, *(scene.waveform for scene in scenes)]
        spans = self.vectors(pieces)
        tracker.standardise(torch.cat(spans))
        for span in spans:
            span.sub_(tracker.centre.cpu()).div_(tracker.scale.cpu())
        self._change = usual_change(spans)
        self.metric = self._fit_metric(pieces, spans, parts)
        self.examples = self.describe(sounds)

    @torch.no_grad()
    def vectors(self, waveforms: Sequence[Tensor]) -> list[Tensor]:
        """Each one's block vectors `(T, E)`, on the CPU."""
        tracker = self.tracker
        spans = map_batches(tracker.vectors, waveforms, tracker.centre.device, tracker)
        return [x.float().cpu() for x in spans]

    def stretches(self, span: Tensor, vectors: Tensor) -> Iterator[tuple[Stretch, Tensor, Tensor]]:
        """Those that are not silent, each with its samples and its vector before the metric."""
        size, surroundings = self.tracker.block_size, vectors.mean(0)
        for stretch in cut_stretches(vectors, self._change):
            first, end, _ = stretch
            if not is_silent((samples := span[first * size : end * size]).numpy()):
                yield stretch, samples, vectors[first:end].mean(0) - _CONTRAST * surroundings

    def describe(self, sounds: Sequence[Tensor]) -> Tensor:
        """Examples as they would be heard in this audio, each several times: `(M, E)`."""
        return self.metric(self.in_scenes(sounds))

    def in_scenes(self, sounds: Sequence[Tensor], times: int | None = None) -> Tensor:
        """Each sound's vectors before the metric, in so many scenes: `(N · times, E)`."""
        times = times or max(1, _EXAMPLE_SCENES // len(sounds))
        scenes = laid_into(sounds, self.sample, times, self.tracker.sample_rate, self.rng)
        rest = iter(track(scenes, "Scenes", times * len(sounds)))
        rows: list[Tensor] = []
        while some := list(islice(rest, _SCENES_AT_ONCE)):
            rows += map(self._of_scene, some, self.vectors([scene.waveform for scene in some]))
        return torch.stack(rows)

    def scan(self, entries: Sequence[Entry], on_error: OnError) -> list[Candidate]:
        """The stretches that match best, in the order of the recordings and of time."""
        scanner, rate = _Scanner(self), self.tracker.sample_rate
        results = scan_with(scanner, stream_each(entries, rate))
        for entry, result in zip(entries, results, strict=True):
            if isinstance(result, InputError):
                if not on_error:
                    raise result
                on_error(result)
                continue
            (places, samples), start = result, entry.start or 0.0
            for number, place in enumerate(places):
                place.entry, place.end = entry, start + samples / rate
                place.start = start + number * scanner.stride / rate
        # A recording that failed half way has left candidates too.
        read = [candidate for candidate in scanner.best() if candidate.place.entry]
        return sorted(read, key=lambda candidate: (candidate.place.number, candidate.stretch))

    def rank(self, found: Sequence[Candidate], examples: Tensor, label: str) -> list[Occurrence]:
        """The rows of a `scan`, best first."""
        if not found:
            return []
        vectors = torch.stack([candidate.vector for candidate in found])
        gains = torch.tensor([candidate.stretch.gain for candidate in found])
        places = torch.tensor([candidate.place.number for candidate in found])
        scores = relevance(vectors, examples, gains, places).tolist()
        return list(occurrences(found, scores, self.tracker.block, label))

    def _fit_metric(
        self, pieces: Sequence[Tensor], spans: Sequence[Tensor], parts: Sequence[int]
    ) -> Metric:
        """The sample's own clearest sounds show how any sound changes with its surroundings."""
        found = [x for pair in zip(pieces, spans, strict=True) for x in self.stretches(*pair)]
        stretches, sounds, rows = zip(*sorted(found, key=lambda x: -x[0].gain), strict=True)
        clear, vectors = max(1, sum(x.gain > 0 for x in stretches)), torch.stack(rows)
        variants = self.in_scenes(sounds[: min(clear, _SOUNDS)], _VARIANTS)
        return Metric(
            variants.unflatten(0, (-1, _VARIANTS)),
            vectors[clear:],
            torch.cat([pooled(span, *_WINDOWS) for span in spans]),
            vectors[:clear].mean(0),
            parts,
        )

    def _of_scene(self, scene: Scene, vectors: Tensor) -> Tensor:
        events = [event._replace(label="") for event in scene.events]
        shares = block_targets(events, [""], len(vectors), self.tracker.block)[:, 0]
        weights = torch.stack([shares, 1 - (1 - _OWN_WEIGHT) * shares])
        own, surroundings = nn.functional.normalize(weights, p=1) @ vectors
        return own - _CONTRAST * surroundings


class _Scanner:
    """Keeps the best candidates of all recordings, so that a long one gathers no vectors."""

    def __init__(self, searcher: Searcher) -> None:
        self.searcher, self.sample_rate = searcher, searcher.tracker.sample_rate
        self.size = self.stride = self.whole = _SPAN * searcher.tracker.block_size
        self._query, self._spans = searcher.examples.mean(0), 0
        self._candidates: list[Candidate] = []

    def score(self, spans: Sequence[Span]) -> list[Place]:
        searcher, waveforms = self.searcher, [span.samples for span in spans]
        places = [Place(self._spans + number) for number in range(len(spans))]
        self._spans += len(spans)
        found = [
            (place, stretch, vector)
            for place, *span in zip(places, waveforms, searcher.vectors(waveforms), strict=True)
            for stretch, _, vector in searcher.stretches(*span)
        ]
        vectors = searcher.metric(torch.stack([x for *_, x in found])) if found else ()
        for (place, stretch, _), vector in zip(found, vectors, strict=True):
            match = float(vector @ self._query)
            self._candidates.append(Candidate(place, stretch, vector.clone(), match))
        if len(self._candidates) > 2 * CANDIDATES:
            self._candidates = self.best()
        return places

    def assemble(self, scored: Sequence[Place], samples: int) -> tuple[Sequence[Place], int]:
        return scored, samples

    def best(self) -> list[Candidate]:
        return sorted(self._candidates, key=lambda candidate: -candidate.match)[:CANDIDATES]


def occurrences(
    found: Sequence[Candidate], scores: Sequence[float], block: float, label: str
) -> Iterator[Occurrence]:
    """Best first, each grown over the candidates beside it, so that a sound has only one row."""
    onsets = [x.place.start + x.stretch.first * block for x in found]
    offsets = [min(x.place.start + x.stretch.end * block, x.place.end) for x in found]
    # Whether each touches the next. The last value also serves as that before the first.
    touches = [
        one.place.entry is other.place.entry and onsets[n + 1] - offsets[n] < (PAUSE - 0.5) * block
        for n, (one, other) in enumerate(pairwise(found))
    ] + [False]
    own = np.array(scores) - _BACKGROUND_COST * np.array([not x.stretch.gain for x in found])
    free = np.ones(len(found), bool)

    def joins(other: int, edge: int, peak: int, lasted: float) -> bool:
        if not (touches[min(other, edge)] and free[other]):
            return False
        if scores[other] > max(0, _JOINING_SHARE * scores[peak] * (lasted < _LASTING)):
            return True
        # Spans cut sounds anywhere, and a score is no guide to a part of a sound.
        cut = found[other].place is not found[edge].place
        return cut and found[other].match > _JOINING_SHARE * found[edge].match > 0

    for peak in np.argsort(-own, kind="stable").tolist():
        if free[peak] and (entry := found[peak].place.entry):
            first = last = peak
            while True:
                lasted = offsets[last] - onsets[first]
                if joins(first - 1, first, peak, lasted):
                    first -= 1
                elif joins(last + 1, last, peak, lasted):
                    last += 1
                else:
                    break
            # What touches a row is most often the rest of its sound.
            free[first - touches[first - 1] : last + touches[last] + 1] = False
            yield Occurrence(entry.name, onsets[first], offsets[last], label, float(own[peak]))
