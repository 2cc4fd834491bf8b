"""A trained detector, applied to files or to audio in memory: tags, events and i-vectors."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ivtorch.data.clips import Event
from ivtorch.data.entries import Entry
from ivtorch.data.pieces import stream_each
from ivtorch.data.recordings import Audio, list_audio
from ivtorch.data.silence import without_padding
from ivtorch.detector import Detector
from ivtorch.inference.scanning import scan_each, tag_each
from ivtorch.inference.scans import Scan
from ivtorch.models.extraction import recording_ivectors, window_ivectors
from ivtorch.models.extractor import Extractor
from ivtorch.models.streaming import Recordings
from ivtorch.runtime.errors import InputError, require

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
        detector: A detector, as `train` or `load` returned it.
        audio: Files, folders or manifests. It may also be a tensor or array, a `(waveform, rate)`
            pair, or a list or `Dataset` of those. Results call these `audio[0]`, `audio[1]` and so
            on.
        on_error: A function that is given the error of each unusable file, after which the rest go
            on. Without it, the first error is raised.
        root: The folder in which a manifest's paths start, if that is not its own.
        sample_rate: The rate in hertz of waveforms that come without one.
    """
    labels, entries = detector.labels, _list_for(detector, audio, root, sample_rate)
    return (
        Tags(
            entry.title,
            [label for label, on in zip(labels, present.tolist(), strict=True) if on],
            dict(zip(labels, scores.tolist(), strict=True)),
        )
        for entry, (scores, present) in _each(tag_each, detector, entries, on_error)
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
    entries = _list_for(detector, audio, root, sample_rate)
    return (
        Detections(entry.name, found.events(entry.start or 0), found, entry)
        for entry, found in _each(scan, detector, entries, on_error)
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
    window: float | None = None,
    hop: float | None = None,
) -> dict[str, Tensor]:
    """Each file's vector, which joins the i-vectors of all streams, each at length one.

    Args:
        model: A detector, or an extractor by itself.
        audio: Audio in any form that `tag` takes. Kaldi's lists give a vector for each utterance,
            under its id.
        on_error: A function that is given the error of each unusable file, after which the rest go
            on. Without it, the first error is raised.
        root: The folder in which a manifest's paths start, if that is not its own.
        sample_rate: The rate in hertz of waveforms that come without one.
        window: A length in seconds. If it is given, each sliding window has a vector, under a name
            such as `a.wav#t=1.5,3`. A file's last window runs on to its end.
        hop: The seconds from one window to the next. The default is half a window.
    """
    extractor = model.extractor if isinstance(model, Detector) else model
    require(window is not None or hop is None, "a hop needs a window")
    entries, vectors = _list_for(extractor, audio, root, sample_rate), {}
    with extractor.unchanged():
        if window is None:
            return {entry.title: x for entry, x in _each(_ivectors, extractor, entries, on_error)}
        sliding = partial(window_ivectors, window=window, hop=window / 2 if hop is None else hop)
        for entry, windows in _each(sliding, extractor, entries, on_error):
            # Times count from the start of what the name stands for.
            lead = 0 if entry.key else entry.start or 0
            for start, end, vector in windows:
                part = entry._replace(start=lead + start, end=lead + end)
                vectors[(entry.key or entry.name) + part.fragment] = vector
    return vectors


def _list_for(
    model: Detector | Extractor, audio: Audio, root: Path | None, sample_rate: int | None
) -> list[Entry]:
    """The audio, or the frames, that this model reads."""
    return list_audio(audio, root, sample_rate, frame_dim=model.config.frame_dim)


def _ivectors(extractor: Extractor, recordings: Recordings) -> Iterator[Tensor | InputError]:
    if extractor.config.trim_padding:
        recordings = (without_padding(x, extractor.config.sample_rate) for x in recordings)
    return recording_ivectors(extractor, recordings)


def _each[Model: (Detector, Extractor), Result](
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
