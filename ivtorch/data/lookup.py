"""Finding the recording that an annotation file means."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from ivtorch.data.annotations import SUFFIXES, is_label_file
from ivtorch.data.annotations.marks import Annotations
from ivtorch.data.folders import media_among, media_files, visible_files
from ivtorch.data.tables import require_utf8, tidy
from ivtorch.runtime.errors import InputError, require

# What Raven, BirdNET, Audacity and `detect` put between a recording's name and their suffix.
_ADDED = re.compile(
    r"(\.table\.\d+)?\.selections|\.birdnet\..*|[-_. ](labels?|annotations?)|#t=[\d.,e+-]+"
)
_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")


def _key(name: str) -> str:
    return tidy(name).casefold()


def _recording_names(label_file: Path) -> Iterator[str]:
    yield (stem := _key(label_file.stem))
    if added := re.search(f"({_ADDED.pattern})$", stem):
        yield stem[: added.start()]


def shared_depth(paths: Iterable[Sequence[str]]) -> int:
    """How many leading parts all have in common."""
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))


class Recordings:
    """The media files under a folder by name, with or without the suffix."""

    def __init__(self, folder: Path, files: Iterable[Path] | None = None) -> None:
        self.folder, self._files = folder, files
        self._named: dict[str, list[Path]] | None = None

    def _called(self, name: str) -> list[Path]:
        if self._named is None:
            self._named = {}
            for file in media_files(self.folder) if self._files is None else self._files:
                for key in {_key(file.name), _key(file.stem)}:
                    self._named.setdefault(key, []).append(file)
        return self._named.get(name, [])

    def find(self, name: str, place: str) -> Path | None:
        """By a bare name, or by a path of another machine, whose last folders tell twins apart."""
        *folders, last = map(_key, name.replace("\\", "/").split("/"))
        files = self._called(last) or self._called(_UPLOAD_PREFIX.sub("", last))

        def shared(file: Path) -> int:
            return shared_depth([list(map(_key, file.parent.parts))[::-1], folders[::-1]])

        most = max(map(shared, files), default=0)
        return _only([file for file in files if shared(file) == most], place)

    def of(self, label_file: Path, folder: Path | None) -> Path | None:
        """The one that a label file is named after: in this folder, or else in any."""
        for name in _recording_names(label_file):
            if files := [x for x in self._called(name) if folder in (None, x.parent)]:
                return _only(files, str(label_file))
        return None


def _only(files: list[Path], place: str) -> Path | None:
    require(
        len(files) < 2,
        f"{place}: may mean {' or '.join(map(str, files[:2]))}; "
        "name the recording with its suffix, or its folder with --root",
    )
    return files[0] if files else None


def listed_paths(
    table: Path, annotations: Annotations, own: Path | None, recordings: Recordings, rootless: bool
) -> dict[str | None, Path]:
    """The file for each name in a table. One that is missing is named when the audio is read."""
    places = {mark.audio: mark.row for mark in reversed(annotations.marks)}
    written = {name: name.replace("\\", "/") for name in places if name is not None}
    folder = recordings.folder
    if rootless and not annotations.search:
        # `detect` writes paths as it was given them, wherever its table is put.
        bases = (x for x in (folder, Path()) if any(_exists(x / name) for name in written.values()))
        folder = next(bases, folder)
    elif rootless:
        folder = next(filter(Path.is_dir, _data_set_audio(table)), folder)
        recordings = Recordings(folder)
    paths: dict[str | None, Path] = {}
    meant: dict[Path, str] = {}
    for name, relative in written.items():
        require(name, f"{places[name]}: the path is empty")
        is_own = own and _key(Path(relative).name) in (_key(own.name), _key(own.stem))
        paths[name] = own if own and is_own and len(written) == 1 else folder / relative
        if _exists(paths[name]):
            continue
        require_utf8(name, places[name])
        if annotations.search and (found := recordings.find(name, places[name])):
            twin = meant.setdefault(found, name)
            require(twin == name, f"{table}: {twin!r} and {name!r} both lead to {found}")
            paths[name] = found
    if None in places:
        if own is None:
            raise InputError(
                f"{table}: names no recording, and {recordings.folder} holds none of the same "
                "name; put it beside its recording, or name the recording's folder with --root"
            )
        paths[None] = own
    return paths


def _exists(path: Path) -> bool:
    # Unlike `Path.is_file`, this does not raise for a name that is too long.
    return os.path.isfile(path)  # noqa: PTH113


def _data_set_audio(table: Path) -> Iterator[Path]:
    """Where UrbanSound8K and FSD50K, as published, have the audio of their tables."""
    top = Path(os.path.normpath(table.parent / os.pardir))
    if table.stem == "UrbanSound8K":
        yield top / "audio"
    yield top / f"FSD50K.{table.stem}_audio"


def label_files(folder: Path, root: Path | None) -> tuple[dict[Path, Path | None], list[Path]]:
    """The folder's label files, each with any recording that it is named after; and its media.

    In a folder without media they label the recordings under `root`, which they may mirror.
    """
    files = visible_files(folder)
    media = media_among(files)
    tables = [file for file in files if file.suffix.lower() in SUFFIXES]
    if media or root is None:
        recordings = Recordings(folder, media)
        stems = {(x.parent, _key(name)) for x in media for name in (x.name, x.stem)}
        beside = [x for x in tables if any((x.parent, n) in stems for n in _recording_names(x))]
        return {x: recordings.of(x, x.parent) for x in filter(is_label_file, beside)}, media
    recordings = Recordings(root)
    return {
        x: recordings.of(x, root / x.parent.relative_to(folder)) or recordings.of(x, None)
        for x in filter(is_label_file, tables)
    }, media
