"""A trained detector, applied to files or to audio in memory: tags, events and i-vectors."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from ivtorch.data.clips import Event
from ivtorch.data.manifest import Entry
from ivtorch.data.pieces import stream_each
from ivtorch.data.recordings import Audio, list_audio
from ivtorch.data.silence import without_padding
from ivtorch.detector import Detector
from ivtorch.inference.scanning import scan_each, tag_each
from ivtorch.inference.scans import Scan
from ivtorch.models.extraction import recording_ivectors
from ivtorch.models.extractor import Extractor
from ivtorch.models.streaming import Recordings
from ivtorch.runtime.errors import InputError, require

Model = TypeVar("Model", Detector, Extractor)
Result = TypeVar("Result")
Threshold = float | Mapping[str, float] | None
"""For all labels, or for those that are named."""
OnError = Callable[[InputError], object] | None
"""Is told of each unusable file, and the rest go on. Without it, the first one raises."""


class Tags(NamedTuple):
    """What `tag` found in one file: its labels, and the score of every label."""

    path: str
    labels: list[str]
    scores: dict[str, float]


class Detections(NamedTuple):
    """What `detect` found in one file. Its `scan` has the score tracks."""

    path: str
    events: list[Event]
    """Timed from the start of the file."""
    scan: Scan
    entry: Entry


def tag(
    detector: Detector,
    audio: Audio,
    on_error: OnError = None,
    root: Path | None = None,
    *,
    sample_rate: int | None = None,
) -> Iterator[Tags]:
    """The labels of each file, and every label's score.

    A file that is much longer than the training clips has the labels that `detect` finds in it.

    Args:
        detector: As `train` or `load` returned it.
        audio: Files, folders or manifests. Or a tensor or array, a `(waveform, rate)` pair, or a
            list or `Dataset` of those, which results call `audio[0]`, `audio[1]` and so on.
        on_error: Is told of each unusable file, and the rest go on. Without it, the first raises.
        root: Where a manifest's paths start, if not beside it.
        sample_rate: Of waveforms that come without their rate.
    """
    labels = detector.labels
    return (
        Tags(
            entry.title,
            [label for label, on in zip(labels, present.tolist(), strict=True) if on],
            dict(zip(labels, scores.tolist(), strict=True)),
        )
        for entry, (scores, present) in _each(
            tag_each, detector, list_audio(audio, root, sample_rate), on_error
        )
    )


def detect(
    detector: Detector,
    audio: Audio,
    on_error: OnError = None,
    root: Path | None = None,
    threshold: Threshold = None,
    *,
    sample_rate: int | None = None,
) -> Iterator[Detections]:
    """The events in each file, each scored by how far it exceeds its class's threshold.

    `threshold` replaces the model's own, for all labels or for those named. A higher one only
    removes events. The other arguments are those of `tag`.
    """
    scan = partial(scan_each, thresholds=event_thresholds(detector, threshold))
    return (
        Detections(entry.name, found.events(entry.start or 0), found, entry)
        for entry, found in _each(scan, detector, list_audio(audio, root, sample_rate), on_error)
    )


def event_thresholds(detector: Detector, given: Threshold) -> Tensor:
    """`(K,)`: the model's own, but for those that are given."""
    thresholds = dict(zip(detector.labels, detector.event_thresholds.tolist(), strict=True))
    if given is not None:
        thresholds |= given if isinstance(given, Mapping) else dict.fromkeys(thresholds, given)
    for label in list(thresholds)[len(detector.labels) :]:
        raise InputError(f"the model has no label {label!r}, only {detector.labels}")
    values = torch.tensor(list(thresholds.values()), dtype=torch.float32)
    require(values.isfinite().all(), "a threshold must be a finite number")
    return values


def embed(
    model: Detector | Extractor,
    audio: Audio,
    on_error: OnError = None,
    root: Path | None = None,
    *,
    sample_rate: int | None = None,
) -> dict[str, Tensor]:
    """Each file's i-vector: those of all streams, each of length one, joined. See `tag`."""
    extractor = model.extractor if isinstance(model, Detector) else model
    results = _each(_ivectors, extractor, list_audio(audio, root, sample_rate), on_error)
    with extractor.unchanged():
        return {entry.title: ivector for entry, ivector in results}


def _ivectors(extractor: Extractor, recordings: Recordings) -> Iterator[Tensor | InputError]:
    if extractor.config.trim_padding:
        recordings = (without_padding(x, extractor.config.sample_rate) for x in recordings)
    return recording_ivectors(extractor, recordings)


def _each(
    process: Callable[[Model, Recordings], Iterator[Result | InputError]],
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
