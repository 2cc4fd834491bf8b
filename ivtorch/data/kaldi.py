"""Kaldi's data folders and lists: `wav.scp`, `segments`, `utt2spk` and `feats.scp`."""

import io
import math
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile

from ivtorch.data.archives import list_archive
from ivtorch.data.audio import InMemory
from ivtorch.data.entries import Entry
from ivtorch.data.frames import frames_in
from ivtorch.data.tables import read_text, require_utf8, tidy
from ivtorch.runtime.errors import InputError, require

AUDIO, FRAMES, SEGMENTS, SPEAKERS = "wav.scp", "feats.scp", "segments", "utt2spk"
# A file, a byte in it, and ranges of rows and columns.
_PLACE = re.compile(r"(.+?)(?::(\d{1,18}))?(?:\[((?:\d+:\d+|:)(?:,(?:\d+:\d+|:))?)\])?")


class Line(NamedTuple):
    value: str
    row: str


def is_kaldi(path: Path) -> bool:
    """Whether it is a data folder, one of its lists, or an archive."""
    if path.is_dir():
        return (path / AUDIO).is_file() or (path / FRAMES).is_file()
    return path.suffix.lower() in (".scp", ".ark") or path.name == SEGMENTS or _is_map(path)


def _is_map(path: Path) -> bool:
    return path.name.startswith("utt2") and not path.suffix


def list_utterances(
    path: Path, root: Path | None = None, frames: bool = False, labelled: bool = False
) -> list[Entry]:
    """An entry for each utterance, which is titled by its id.

    Args:
        path: As for `is_kaldi`.
        root: Where the lists' paths start, if not in the current folder or near the lists.
        frames: Whether a folder's `feats.scp` is wanted rather than its `wav.scp`.
        labelled: Whether `utt2spk` labels the utterances, or else the `utt2…` file that is named.
    """
    require(path.exists(), f"{path}: no such file")
    folder, listing = path if path.is_dir() else path.parent, path
    if path.is_dir() or _is_map(path):
        names = [FRAMES, AUDIO] if frames else [AUDIO, FRAMES]
        listing = next(filter(Path.is_file, (folder / name for name in names)), folder / AUDIO)
    elif path.name == SEGMENTS:
        listing = folder / AUDIO
    require(listing.is_file(), f"{path}: needs {AUDIO} beside it")
    entries = _in_archive(listing) if listing.suffix.lower() == ".ark" else _listed(listing, root)
    if listing.name == AUDIO and (folder / SEGMENTS).is_file():
        entries = _cut({entry.key: entry for entry in entries}, folder / SEGMENTS)
    if labelled:
        return _with_labels(list(entries), path if _is_map(path) else folder / SPEAKERS)
    return list(entries)


def read_list(table: Path) -> dict[str, Line]:
    """What follows each id."""
    require_utf8(text := read_text(table), table)
    lines: dict[str, Line] = {}
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if fields := line.strip().split(maxsplit=1):
            key, row = tidy(fields[0]), f"{table}, line {number}"
            require(fields[1:], f"{row}: nothing follows the id {key[:60]!r}")
            known = lines.setdefault(key, Line(fields[1], row))
            require(known.value == fields[1], f"{row}: the id {key!r} is also on {known.row}")
    require(lines, f"{table}: is empty")
    return lines


def _in_archive(archive: Path) -> Iterator[Entry]:
    require(offsets := list(list_archive(archive)), f"{archive}: is empty")
    for key, offset in offsets:
        frames = frames_in(archive, offset, f"{archive}: {key}")
        place = Path(f"{archive}:{offset}")
        yield Entry(key, place, group=key, samples=frames, key=key, archive=archive)


def _listed(scp: Path, root: Path | None) -> Iterator[Entry]:
    places = []
    for key, (value, row) in read_list(scp).items():
        require(
            "|" not in (value[0], value[-1]) and value != "-",
            f"{row}: is a command, and ivtorch never runs one. Name the file itself: any audio "
            "format is read, at any rate",
        )
        found = _PLACE.fullmatch(value[1:-1] if value[0] == value[-1] in "\"'" else value)
        if found is None:
            raise InputError(f"{row}: the path is empty")
        places.append((key, row, found[1].replace("\\", "/"), found[2], found[3]))
    # Kaldi's paths start where its recipe is run, which is two folders above a data folder.
    bases = [root] if root else [Path(), *scp.resolve().parents[:3]]
    base = next((x for x in bases if any((x / p[2]).exists() for p in places[:100])), bases[0])
    of_audio = scp.name.startswith("wav")
    for key, row, name, offset, ranges in places:
        file, title = base / name, f"{row}: {key}"
        entry = Entry(str(file), file, group=key, row=row, key=key)
        if offset or ranges or (not of_audio and file.suffix in (".mat", ".ark")):
            byte = int(offset or 0)
            stored = InMemory(title, partial(_wave_in, file.absolute(), byte))
            samples = stored if of_audio else frames_in(file, byte, title, _slices(ranges))
            place = Path(f"{file}:{byte}" + f"[{ranges}]" * bool(ranges))
            entry = entry._replace(name=key, path=place, samples=samples, archive=file)
        yield entry


def _slices(ranges: str | None) -> tuple[slice, ...]:
    """Kaldi's ranges include their ends."""
    ends = [text.split(":") for text in ranges.split(",")] if ranges else []
    return tuple(slice(int(first), int(last) + 1) if last else slice(None) for first, last in ends)


def _wave_in(archive: Path, offset: int) -> tuple[np.ndarray, int]:
    """A WAV file inside an archive, as `wav-copy` writes it."""
    with archive.open("rb") as file:
        file.seek(offset)
        require((header := file.read(8))[:4] == b"RIFF", f"{archive} has no WAV at byte {offset}")
        contents = header + file.read(int.from_bytes(header[4:], "little"))
    try:
        return soundfile.read(io.BytesIO(contents), dtype="float32")
    except soundfile.LibsndfileError as error:
        raise InputError(error.error_string) from None


def _cut(recordings: dict[str, Entry], segments: Path) -> Iterator[Entry]:
    for key, (value, row) in read_list(segments).items():
        try:
            recording, *times = value.split()
            start, end = map(float, times)
        except ValueError:
            raise InputError(f"{row}: must be: utterance recording start end, in seconds") from None
        require(tidy(recording) in recordings, f"{row}: {AUDIO} has no recording {recording!r}")
        # An end of -1 is the recording's.
        require(
            0 <= start < math.inf and (end == -1 or start < end < math.inf),
            f"{row}: needs a start from zero up and a later end, not {start:g} and {end:g}",
        )
        whole = recordings[tidy(recording)]
        yield whole._replace(start=start, end=None if end == -1 else end, row=row, key=key)


def _with_labels(entries: list[Entry], table: Path) -> list[Entry]:
    """Where the labels are not speakers, a speaker is a source, which validation keeps whole."""
    require(table.is_file(), f"{table.parent}: has no {table.name} to label its utterances")
    labels, own = read_list(table), table.with_name(SPEAKERS)
    speakers = read_list(own) if own.is_file() and own != table else {}
    if lacking := [entry.key for entry in entries if entry.key not in labels]:
        raise InputError(f"{table}: lacks {len(lacking)} of the utterances, such as {lacking[0]!r}")
    return [
        entry._replace(
            labels=(tidy(labels[entry.key].value),),
            group=speakers[entry.key].value if entry.key in speakers else entry.group,
        )
        for entry in entries
    ]
