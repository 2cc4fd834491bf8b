"""The audio that a command is pointed at: files, folders and manifests."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import mode
from typing import Any

from ivtorch.data.annotations import SUFFIXES
from ivtorch.data.annotations.marks import Timing
from ivtorch.data.entries import Entry
from ivtorch.data.folders import media_files
from ivtorch.data.frames import Frames
from ivtorch.data.kaldi import is_kaldi, list_utterances
from ivtorch.data.lookup import shared_depth
from ivtorch.data.manifest import (
    Manifest,
    check_labels,
    distinctly_named,
    list_labelled,
    read_manifest,
    with_sources,
)
from ivtorch.data.memory import list_in_memory, names_files
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import note

_DIM_SAMPLE = 9

Audio = Any
"""A file, a folder or a manifest, or several; or a waveform, or a list or `Dataset` of them."""


def list_data(
    data: Audio,
    root: Path | None = None,
    timing: Timing = "auto",
    sample_rate: int | None = None,
    labels: Sequence[str] | None = None,
    frame_dim: int = 0,
) -> Manifest:
    """Labelled files, or labelled audio in memory. `labels` names its class numbers."""
    if isinstance(data, Manifest):
        entries = data.entries
    elif names_files(data := _settled(data)):
        entries = list_labelled(data, root, timing, bool(frame_dim)).entries
    else:
        entries = list_in_memory(data, "data", sample_rate, labels, True, bool(frame_dim))
        check_labels(entries)
    return Manifest([entry.for_frames(frame_dim) for entry in entries])


def _settled(audio: Audio) -> Audio:
    """An iterator, such as a glob, may hold either kind."""
    lazy = isinstance(audio, Iterable) and not hasattr(audio, "__getitem__")
    return list(audio) if lazy else audio


def list_audio(
    audio: Audio,
    root: Path | None = None,
    sample_rate: int | None = None,
    name: str = "audio",
    frame_dim: int = 0,
) -> list[Entry]:
    """Each file, and each excerpt of a manifest that lists excerpts. No two files share a name.

    Audio in memory is named `name[0]`, `name[1]` and so on. With a `frame_dim`, the entries are
    for a model that takes precomputed frames of so many values.
    """
    if isinstance(audio, Manifest):
        entries = audio.entries
    elif names_files(audio := _settled(audio)):
        entries = _list_files(audio, root, bool(frame_dim))
    else:
        entries = list_in_memory(audio, name, sample_rate, frames=bool(frame_dim))
    return [entry.for_frames(frame_dim) for entry in entries]


def frame_dim_of(entries: Sequence[Entry]) -> int:
    """The values in a frame, as most of the first few entries have it; 0 if they are audio."""
    dims = []
    for entry in entries[:_DIM_SAMPLE]:
        with suppress(InputError, OSError):
            dims.append(x.matrix().shape[1] if isinstance(x := entry.audio, Frames) else 0)
    # Frames that all fail are named when they are read.
    return mode(dims) if dims else int(bool(entries))


def _list_files(audio: Audio, root: Path | None, frames: bool) -> list[Entry]:
    entries: list[Entry] = []
    for given in _each(audio):
        path = Path(given)
        if is_kaldi(path):
            entries += list_utterances(path, root, frames)
        elif path.is_dir():
            require(files := media_files(path), f"{path}: holds no audio or video files")
            entries += [Entry(str(file), file) for file in files]
        elif path.suffix.lower() in SUFFIXES:
            rows = read_manifest(path, root).entries
            listed = [e._replace(start=None, end=None, event=False) if e.event else e for e in rows]
            entries += {entry.title: entry for entry in listed}.values()
        else:
            entries.append(Entry(str(given), path))
    return distinctly_named(entries)


def _each(audio: Audio) -> Iterable[str | Path]:
    return [audio] if isinstance(audio, str | Path) else audio


def mirrored_names(audio: Audio, root: Path | None = None, frame_dim: int = 0) -> dict[str, str]:
    """For each entry's title, a relative path without a suffix, for a result file of its own.

    It is the recording's path from the deepest folder that holds all of `audio`. A recording
    keeps its suffix where another differs from it in nothing else, and an excerpt has its times.
    """
    entries = list_audio(named := list(_each(audio)), root, frame_dim=frame_dim)
    paths = [Path(os.path.abspath(entry.path)) for entry in entries]  # noqa: PTH100
    folders = [Path(os.path.abspath(x)) for x in named if Path(x).is_dir()]  # noqa: PTH100
    places = [folder.parts for folder in folders] + [path.parent.parts for path in paths]
    depth = max(1, shared_depth(places))
    sharing: dict[str, set[Path]] = {}
    for path in paths:
        sharing.setdefault(str(path.parent / path.stem).casefold(), set()).add(path)
    names = {}
    for entry, path in zip(entries, paths, strict=True):
        alone = len(sharing[str(path.parent / path.stem).casefold()]) == 1
        name = (path.stem if alone else path.name) + entry.fragment
        names[entry.title] = "/".join([*path.parent.parts[depth:], name])
    return names


def with_background(
    manifest: Manifest,
    audio: Audio,
    root: Path | None = None,
    sample_rate: int | None = None,
    frame_dim: int = 0,
) -> Manifest:
    """With more audio that holds none of the labels. A file that it lists stays as it is."""
    listed = {entry.path.resolve() for entry in manifest.entries}
    given = list_audio(audio, root, sample_rate, "background", frame_dim)
    more = [e._replace(labels=()) for e in given if e.path.resolve() not in listed]
    if len(more) < len(given):
        note(f"Not taken as background, since the data list them: {len(given) - len(more)} files")
    return Manifest(distinctly_named([*manifest.entries, *with_sources(Manifest(more)).entries]))
