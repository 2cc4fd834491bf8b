"""The audio that a command is pointed at: files, folders and manifests."""

from collections.abc import Iterable
from pathlib import Path

from ivtorch.data.folders import media_files
from ivtorch.data.manifest import SUFFIXES, Entry, Manifest, read_manifest
from ivtorch.runtime.errors import require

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
            rows = read_manifest(path, root).entries
            listed = [e._replace(start=None, end=None, event=False) if e.event else e for e in rows]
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
    return manifest._replace(entries=[*manifest.entries, *more])
