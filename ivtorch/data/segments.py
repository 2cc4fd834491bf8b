"""From a manifest to labelled clips: whole files, excerpts, or blind segments of recordings."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivtorch.data.audio import RawFormat, read_audio
from ivtorch.data.clips import Clips, Event
from ivtorch.data.folders import read_each
from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import SEGMENT_SECONDS, Entry, Manifest
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import Waveform

LONGEST_CLIP = 1200
"""Seconds that one set of labels without times may cover."""
# A longer stretch whose labels hold throughout, being timed or none, is cut into segments.
_LONGEST_UNCUT = 30
# A segment has a label if it holds this many seconds of the event, or half of it.
_LEAST_OVERLAP = 0.25
# With fewer recordings and no groups, validation takes stretches of them instead.
_LEAST_SOURCES = 5


class _Clip(NamedTuple):
    entry: Entry
    stretch: tuple[int, int]
    events: list[Event] | None = None
    """Timed from the start of the stretch, if the manifest times them."""


def read_clips(
    manifest: Manifest, holder: AudioHolder, skip_bad: bool = False
) -> tuple[Clips, list[Entry]]:
    """The clips, and where each is from. Every unusable file is listed before any is left out."""
    sample_rate = holder.sample_rate
    by_file = manifest.by_file()
    missing = [
        f"\n  {entry.row}: no such file: {entry.path}"
        for entry in manifest.entries
        if entry.row and not entry.path.is_file()
    ]
    require(skip_bad or not missing, f"{len(missing)} listed files are missing:{''.join(missing)}")

    backgrounds = sum(not any(entry.labels for entry in some) for some in by_file.values())

    def read(entries: list[Entry]) -> list[tuple[_Clip, Waveform]]:
        recording = read_audio(entries[0].path, sample_rate)
        whole = not any(entry.event for entry in entries)
        clips = list((_excerpts if whole else _segments)(entries, recording, sample_rate))
        alike = len(by_file) - backgrounds if any(e.labels for e in entries) else backgrounds
        parts = _LEAST_SOURCES if alike < _LEAST_SOURCES else 1
        groups = (e.group or _group(e, n * parts // len(clips)) for n, (e, *_) in enumerate(clips))
        grouped = [
            c._replace(entry=c.entry._replace(group=g)) for c, g in zip(clips, groups, strict=True)
        ]
        waveforms = holder.hold(entries[0].path, recording, [clip.stretch for clip in clips])
        return list(zip(grouped, waveforms, strict=True))

    clips = [clip for _, some in read_each(read, list(by_file.values()), skip_bad) for clip in some]
    entries = [clip.entry for clip, _ in clips]
    labels = sorted({label for entry in entries for label in entry.labels})
    targets = torch.tensor([[float(label in e.labels) for label in labels] for e in entries])
    require(entries, "no file can be used")
    waveforms, groups = [waveform for _, waveform in clips], [entry.group for entry in entries]
    events = [clip.events for clip, _ in clips]
    return Clips(waveforms, targets, labels, sample_rate, groups, events), entries


def read_unlabelled(
    paths: Sequence[Path], holder: AudioHolder, skip_bad: bool = False, raw: RawFormat | None = None
) -> list[Waveform]:
    """Each file, a long one in blind segments."""

    def read(path: Path) -> list[Waveform]:
        recording = read_audio(path, holder.sample_rate, raw)
        entry = Entry(str(path), path)
        clips = _excerpts([entry], recording, holder.sample_rate)
        return holder.hold(path, recording, [clip.stretch for clip in clips], raw)

    return [waveform for _, some in read_each(read, paths, skip_bad) for waveform in some]


def _group(entry: Entry, part: int) -> str:
    source, marked, _ = entry.path.stem.partition("__")
    return source if marked else f"{entry.path} {part}"


def stretch(entry: Entry, recording: Tensor, rate: int) -> tuple[int, int]:
    """The entry's first sample and the one after its last."""
    start = round((entry.start or 0) * rate)
    end = len(recording) if entry.end is None else max(start + 1, round(entry.end * rate))
    # Annotations often overshoot a little; by much, they are in another unit or of another file.
    require(
        start < len(recording) and end <= 1.1 * len(recording) + SEGMENT_SECONDS * rate,
        f"{entry.row}: {entry.title} lies past the file's end, {len(recording) / rate:.2f} s",
    )
    return start, min(end, len(recording))


def blind_cuts(start: int, end: int, rate: int) -> Iterator[tuple[int, int]]:
    """Equal segments, as near `SEGMENT_SECONDS` long as fits."""
    count = max(1, round((end - start) / rate / SEGMENT_SECONDS))
    return pairwise(start + (end - start) * n // count for n in range(count + 1))


def _excerpts(entries: Sequence[Entry], recording: Tensor, rate: int) -> Iterator[_Clip]:
    """A clip for each stretch. Rows that name the same one pool their labels."""
    merged: dict[tuple[int, int], Entry] = {}
    for entry in entries:
        known = merged.setdefault(place := stretch(entry, recording, rate), entry)
        require(known.group == entry.group, f"{entry.row}: {entry.title} is in two groups")
        merged[place] = known._replace(labels=tuple({*known.labels, *entry.labels}))
    for (start, end), entry in sorted(merged.items()):
        seconds = (end - start) / rate
        if seconds > _LONGEST_UNCUT and (entry.timed or not entry.labels):
            for first, last in blind_cuts(start, end, rate):
                piece = entry._replace(start=first / rate, end=last / rate)
                yield _Clip(piece, (first, last))
        else:
            require(
                seconds <= LONGEST_CLIP,
                f"{entry.path}: lasts {seconds:.0f} s, and a clip may last {LONGEST_CLIP} s; "
                "give its labels a start and an end in a manifest",
            )
            yield _Clip(entry, (start, end))


def _segments(entries: Sequence[Entry], recording: Tensor, rate: int) -> Iterator[_Clip]:
    """The whole recording, cut without regard to its events, which then label the pieces."""
    groups = {entry.group for entry in entries} - {""}
    require(len(groups) <= 1, f"{entries[0].row}: {entries[0].name} is in several groups")
    onsets, offsets = np.array([stretch(entry, recording, rate) for entry in entries]).T
    needed = np.minimum(_LEAST_OVERLAP * rate, (offsets - onsets) / 2)
    for start, end in blind_cuts(0, len(recording), rate):
        shared = np.minimum(offsets, end) - np.maximum(onsets, start)
        heard = np.flatnonzero(shared >= needed)
        labels = tuple({label for index in heard.tolist() for label in entries[index].labels})
        piece = entries[0]._replace(
            labels=labels, start=start / rate, end=end / rate, group=max(groups, default="")
        )
        inside = np.flatnonzero(shared > 0).tolist()
        edges = (np.column_stack([onsets[inside], offsets[inside]]).clip(start, end) - start) / rate
        pairs = zip(inside, edges.tolist(), strict=True)
        events = [Event(on, off, label) for n, (on, off) in pairs for label in entries[n].labels]
        yield _Clip(piece, (start, end), events)
