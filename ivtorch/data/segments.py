"""From a manifest to labelled clips: whole files, excerpts, or blind segments of recordings."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from ivtorch.data.audio import RawFormat, Source, read_audio
from ivtorch.data.clips import Clips, Event
from ivtorch.data.entries import Entry
from ivtorch.data.excerpts import read_neighbours, stretch
from ivtorch.data.folders import read_each
from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import SEGMENT_SECONDS, Manifest
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import Waveform

LONGEST_CLIP = 1200
"""Seconds that one set of labels without times may cover."""
# A longer stretch whose labels hold throughout, being timed or none, is cut into segments.
_LONGEST_UNCUT = 30
# A smaller file is a short clip, or so quick to decode that it needs no look at its length first.
_LEAST_BYTES_A_SECOND = 1000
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
    manifest: Manifest, holder: AudioHolder, skip_bad: bool = False, most: int | None = None
) -> tuple[Clips, list[Entry]]:
    """The clips, and where each is from. Every unusable file is listed before any is left out.

    A long entry without events gives at `most` so many segments, spread evenly over it.
    """
    sample_rate = holder.sample_rate
    by_file = manifest.by_file()
    missing = [
        f"\n  {entry.row}: no such file: {entry.path}"
        for entry in manifest.entries
        if entry.row and not (entry.samples or entry.path.is_file())
    ]
    require(skip_bad or not missing, f"{len(missing)} listed files are missing:{''.join(missing)}")

    backgrounds = sum(not any(entry.labels for entry in some) for some in by_file.values())

    def read(entries: list[Entry]) -> list[tuple[_Clip, Waveform]]:
        held = sorted(_read_file(entries, holder, most), key=lambda pair: pair[0].stretch)
        clips, waveforms = zip(*held, strict=True)
        alike = len(by_file) - backgrounds if any(e.labels for e in entries) else backgrounds
        parts = _LEAST_SOURCES if alike < _LEAST_SOURCES else 1
        groups = (
            e.group or f"{e.path} {n * parts // len(clips)}" for n, (e, *_) in enumerate(clips)
        )
        # Ranks exchange the entries, which must not take a whole Dataset with them.
        grouped = [
            c._replace(entry=c.entry._replace(group=g, samples=None))
            for c, g in zip(clips, groups, strict=True)
        ]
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
    paths: Sequence[Source],
    holder: AudioHolder,
    skip_bad: bool = False,
    raw: RawFormat | None = None,
) -> list[Waveform]:
    """Each file, a long one in blind segments."""

    def read(path: Source) -> list[Waveform]:
        recording = read_audio(path, holder.sample_rate, raw)
        entry = Entry(str(path), Path(str(path)))
        clips = _excerpts([entry], len(recording), holder.sample_rate)
        return holder.hold(path, recording, [clip.stretch for clip in clips], raw)

    return [waveform for _, some in read_each(read, paths, skip_bad) for waveform in some]


def _read_file(
    entries: Sequence[Entry], holder: AudioHolder, most: int | None
) -> Iterator[tuple[_Clip, Waveform]]:
    """Its blind segments if it has events, and beside them each excerpt."""
    path, rate = entries[0].audio, holder.sample_rate
    has_events = any(entry.event for entry in entries)
    marks = [entry for entry in entries if has_events and (entry.event or not entry.timed)]
    excerpts = [entry for entry in entries if not has_events or (entry.timed and not entry.event)]
    if marks:
        recording = read_audio(path, rate)
        clips = [
            *_segments(marks, len(recording), rate),
            *_excerpts(excerpts, len(recording), rate),
        ]
        yield from zip(clips, holder.hold(path, recording, [c.stretch for c in clips]), strict=True)
        return
    if isinstance(path, Path) and any(entry.labels and not entry.timed for entry in entries):
        _require_clip_length(path, rate)
    for some, recording, first in read_neighbours(excerpts, rate):
        clips = list(_excerpts(some, first + len(recording), rate, most))
        waveforms = holder.hold(path, recording, [clip.stretch for clip in clips], first=first)
        yield from zip(clips, waveforms, strict=True)


def _require_clip_length(path: Path, rate: int) -> None:
    """One look at the limit tells, without trusting the header or decoding up to there."""
    if path.is_file() and path.stat().st_size > _LEAST_BYTES_A_SECOND * LONGEST_CLIP:
        beyond = read_audio(path, rate, start=LONGEST_CLIP, end=LONGEST_CLIP + 1)
        require(not len(beyond), _too_long(path))


def _too_long(path: Path) -> str:
    return (
        f"{path}: lasts longer than the {LONGEST_CLIP} s that a clip may last; "
        "give its labels a start and an end in a manifest"
    )


def blind_cuts(start: int, end: int, rate: int) -> Iterator[tuple[int, int]]:
    """Equal segments, as near `SEGMENT_SECONDS` long as fits."""
    count = max(1, round((end - start) / rate / SEGMENT_SECONDS))
    return pairwise(start + (end - start) * n // count for n in range(count + 1))


def _excerpts(
    entries: Sequence[Entry], length: int, rate: int, most: int | None = None
) -> Iterator[_Clip]:
    """A clip for each stretch. Rows that name the same one pool their labels."""
    merged: dict[tuple[int, int], Entry] = {}
    for entry in entries:
        known = merged.setdefault(place := stretch(entry, length, rate), entry)
        require(known.group == entry.group, f"{entry.row}: {entry.title} is in two groups")
        merged[place] = known._replace(labels=tuple({*known.labels, *entry.labels}))
    for (start, end), entry in sorted(merged.items()):
        if end - start > _LONGEST_UNCUT * rate and (entry.timed or not entry.labels):
            cuts = list(blind_cuts(start, end, rate))
            step = math.ceil(len(cuts) / (most or len(cuts)))
            for first, last in cuts[(step - 1) // 2 :: step]:
                piece = entry._replace(start=first / rate, end=last / rate, key="")
                yield _Clip(piece, (first, last))
        else:
            require(end - start <= LONGEST_CLIP * rate, _too_long(entry.path))
            yield _Clip(entry, (start, end))


def _segments(entries: Sequence[Entry], length: int, rate: int) -> Iterator[_Clip]:
    """The whole recording, cut without regard to its events, which then label the pieces."""
    groups = {entry.group for entry in entries} - {""}
    require(len(groups) <= 1, f"{entries[0].row}: {entries[0].name} is in several groups")
    onsets, offsets = np.array([stretch(entry, length, rate) for entry in entries]).T
    needed = np.minimum(_LEAST_OVERLAP * rate, (offsets - onsets) / 2)
    for start, end in blind_cuts(0, length, rate):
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
