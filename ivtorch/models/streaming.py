"""Recordings of any length and number, worked through in batches of spans, in bounded memory."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from ivtorch.runtime.errors import InputError
from ivtorch.runtime.threads import side_by_side, stop_if_abandoned

Recordings = Iterable[Iterable[Tensor]]
"""Each in pieces, at the model's rate. How it is cut into them makes no difference."""

# Spans of one or many recordings are scored together once they add up to this.
_BATCH_SECONDS = 128


class Span(NamedTuple):
    """A stretch of a recording that is scored in one piece."""

    samples: Tensor
    whole: bool
    """Whether it is all of its recording."""


class Scanner[Scored, Whole](Protocol):
    """Scores a recording in spans, which may overlap, and puts their results together."""

    sample_rate: int
    size: int
    """Samples in a span. The last takes the remainder too."""
    stride: int
    whole: int
    """A recording of up to this many samples is one span."""

    def score(self, spans: Sequence[Span]) -> Sequence[Scored]:
        """Spans of any recordings."""

    def assemble(self, scored: Sequence[Scored], samples: int) -> Whole:
        """All spans of one recording, in order."""


@dataclass
class _Recording:
    samples: int = 0
    error: InputError | None = None
    scored: list[Any] = field(default_factory=list)


class _Batch(NamedTuple):
    spans: list[Span]
    owners: list[_Recording]
    ended: list[_Recording]
    """Those that have no span in a later batch."""


def scan_with[Result](
    scanner: Scanner[Any, Result], recordings: Recordings, model: nn.Module | None = None
) -> Iterator[Result | InputError]:
    """For each recording, its result or the error that reading it raised.

    If scoring only runs this `model`, batches are scored side by side while the next are read.
    """

    def score(batch: _Batch) -> tuple[_Batch, Sequence[Any]]:
        stop_if_abandoned()
        return batch._replace(spans=[]), scanner.score(batch.spans) if batch.spans else []

    for batch, scores in side_by_side(score, _batches(scanner, recordings), model):
        for owner, scored in zip(batch.owners, scores, strict=True):
            owner.scored.append(scored)
        for recording in batch.ended:
            yield recording.error or scanner.assemble(recording.scored, recording.samples)


def _batches(scanner: Scanner, recordings: Recordings) -> Iterator[_Batch]:
    batch, samples = _Batch([], [], []), 0
    for pieces in recordings:
        for span in _spans(scanner, pieces, recording := _Recording()):
            batch.spans.append(span)
            batch.owners.append(recording)
            if (samples := samples + len(span.samples)) >= _BATCH_SECONDS * scanner.sample_rate:
                yield batch
                batch, samples = _Batch([], [], []), 0
        batch.ended.append(recording)
    yield batch


def raising[Result](results: Iterable[Result | InputError]) -> Iterator[Result]:
    for result in results:
        if isinstance(result, InputError):
            raise result
        yield result


def _spans(scanner: Scanner, pieces: Iterable[Tensor], recording: _Recording) -> Iterator[Span]:
    """The recording's samples are counted, and a reading error is recorded."""
    pending, held = [], 0
    try:
        for piece in pieces:
            pending.append(piece.cpu())
            recording.samples, held = recording.samples + len(piece), held + len(piece)
            while recording.samples > scanner.whole and held >= scanner.size + scanner.stride:
                yield Span(_joined(_split(pending, scanner.size)[0]), False)
                pending, held = _split(pending, scanner.stride)[1], held - scanner.stride
    except InputError as error:
        recording.error = error
        return
    if held:
        yield Span(_joined(pending), held == recording.samples)
    else:
        recording.error = InputError("the recording holds no samples")


def _split(pieces: list[Tensor], place: int) -> tuple[list[Tensor], list[Tensor]]:
    """The pieces before and after a place that lies inside them. Nothing is copied."""
    number = 0
    while place > len(pieces[number]):
        place, number = place - len(pieces[number]), number + 1
    cut = pieces[number]
    return [*pieces[:number], cut[:place]], [cut[place:], *pieces[number + 1 :]]


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat(pieces) if pieces[1:] else pieces[0]
