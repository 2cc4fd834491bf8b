"""The audio that a command is pointed at: files, folders and manifests, read piece by piece."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from torch import Tensor

from ivtorch.data.audio import read_audio, stream_audio
from ivtorch.data.folders import media_files
from ivtorch.data.manifest import SUFFIXES, Entry, Manifest, read_manifest
from ivtorch.data.segments import stretch
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import bar

Audio = str | Path | Iterable[str | Path]
"""A file, a folder or a manifest, or several."""


def list_audio(audio: Audio, root: Path | None = None) -> list[Entry]:
    """Each file, and each excerpt of a manifest that lists excerpts."""
    entries: list[Entry] = []
    for name in [audio] if isinstance(audio, str | Path) else audio:
        path = Path(name)
        if path.is_dir():
            require(files := media_files(path), f"{path}: holds no audio or video files")
            entries += [Entry(str(file), file) for file in files]
        elif path.suffix.lower() in SUFFIXES:
            listed, events = read_manifest(path, root)
            listed = [e._replace(start=None, end=None) for e in listed] if events else listed
            entries += {entry.title: entry for entry in listed}.values()
        else:
            entries.append(Entry(str(name), path))
    return entries


def with_background(manifest: Manifest, audio: Audio, root: Path | None = None) -> Manifest:
    """With more audio that holds none of the labels. A file that it lists stays as it is."""
    listed = {entry.path.resolve() for entry in manifest.entries}
    more = [
        e._replace(labels=()) for e in list_audio(audio, root) if e.path.resolve() not in listed
    ]
    require(
        not (manifest.events and any(entry.timed for entry in more)),
        "beside timed events, the background must be whole files and not excerpts",
    )
    return manifest._replace(entries=[*manifest.entries, *more])


def stream_each(entries: Sequence[Entry], sample_rate: int) -> Iterator[Iterator[Tensor]]:
    """The pieces of each entry, with the seconds read so far on stderr."""
    read_once = lru_cache(1)(read_audio)

    def pieces(entry: Entry) -> Iterator[Tensor]:
        source: Iterable[Tensor] = stream_audio(entry.path, sample_rate)
        if entry.timed:
            recording = read_once(entry.path, sample_rate)
            source = [recording[slice(*stretch(entry, recording, sample_rate))]]
        for piece in source:
            progress.update(round(len(piece) / sample_rate))
            yield piece

    with bar("Seconds of audio") as progress:
        for number, entry in enumerate(entries, 1):
            progress.set_postfix_str(f"file {number} of {len(entries)}", refresh=False)
            yield pieces(entry)
