"""A trained detector, applied to files: tags, events and i-vectors."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from torch import Tensor

from ivtorch.data.clips import Event
from ivtorch.data.manifest import Entry
from ivtorch.data.recordings import Audio, list_audio, stream_each
from ivtorch.detector import Detector
from ivtorch.inference.scanning import Scan, scan_each
from ivtorch.models.extractor import Extractor
from ivtorch.models.streaming import extract_streamed
from ivtorch.runtime.errors import InputError

Model = TypeVar("Model", Detector, Extractor)
Result = TypeVar("Result")
OnError = Callable[[InputError], object] | None
"""Is told of each unusable file, and the rest go on. Without it, the first one raises."""


class Tags(NamedTuple):
    path: str
    labels: list[str]
    scores: dict[str, float]


class Detections(NamedTuple):
    path: str
    events: list[Event]
    """Timed from the start of the file."""
    scan: Scan
    entry: Entry


def tag(
    detector: Detector, audio: Audio, on_error: OnError = None, root: Path | None = None
) -> Iterator[Tags]:
    """The labels of each file, and every label's score. A manifest's paths start at `root`."""
    return (
        Tags(
            entry.title,
            [label for label, on in zip(scan.labels, scan.present.tolist(), strict=True) if on],
            dict(zip(scan.labels, scan.scores.tolist(), strict=True)),
        )
        for entry, scan in _each(scan_each, detector, list_audio(audio, root), on_error)
    )


def detect(
    detector: Detector, audio: Audio, on_error: OnError = None, root: Path | None = None
) -> Iterator[Detections]:
    """The events in each file."""
    return (
        Detections(entry.name, scan.events(entry.start or 0), scan, entry)
        for entry, scan in _each(scan_each, detector, list_audio(audio, root), on_error)
    )


def embed(
    model: Detector | Extractor, audio: Audio, on_error: OnError = None, root: Path | None = None
) -> dict[str, Tensor]:
    """Each file's i-vector: those of all streams, each of length one, joined."""
    extractor = model.extractor if isinstance(model, Detector) else model
    results = _each(extract_streamed, extractor, list_audio(audio, root), on_error)
    with extractor.unchanged():
        return {entry.title: ivector for entry, ivector in results}


def _each(
    process: Callable[[Model, Iterable[Iterable[Tensor]]], Iterator[Result | InputError]],
    model: Model,
    entries: list[Entry],
    on_error: OnError,
) -> Iterator[tuple[Entry, Result]]:
    results = process(model, stream_each(entries, model.config.sample_rate))
    for entry, result in zip(entries, results, strict=True):
        if not isinstance(result, InputError):
            yield entry, result
        elif on_error:
            on_error(result)
        else:
            raise result
