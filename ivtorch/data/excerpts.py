"""The stretches of files that entries name, read without the rest of those files."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

from torch import Tensor

from ivtorch.data.audio import Source, read_audio, stream_audio
from ivtorch.data.decoding.blocks import version
from ivtorch.data.entries import Entry
from ivtorch.data.manifest import SEGMENT_SECONDS
from ivtorch.runtime.errors import require

# Reading through a pause of so many seconds costs about as much as seeking past it.
_NEAR = 4.0


def stretch(entry: Entry, length: int, rate: int) -> tuple[int, int]:
    """The entry's first sample and the one after its last, in a file of `length` samples."""
    start, end = _samples(entry, rate)
    end = length if end is None else end
    # Annotations often overshoot a little; by much, they are in another unit or of another file.
    require(
        start < length and end <= 1.1 * length + SEGMENT_SECONDS * rate,
        f"{entry.row}: {entry.title} lies past the file's end, {length / rate:.2f} s",
    )
    return start, min(end, length)


def stream_entry(entry: Entry, rate: int) -> Iterator[Tensor]:
    """Its file or its excerpt, piece by piece."""
    first, last = _samples(entry, rate)
    reached = first
    for piece in stream_audio(entry.audio, rate, None, first / rate, last and last / rate):
        reached += len(piece)
        yield piece
    stretch(entry, reached if reached > first else _length(entry.audio, rate), rate)


def read_neighbours(
    entries: Sequence[Entry], rate: int
) -> Iterator[tuple[list[Entry], Tensor, int]]:
    """One file's entries in runs that lie close, each with its audio and where that begins."""
    runs: list[list[Entry]] = []
    ends: list[float] = []
    for entry in sorted(entries, key=lambda entry: entry.start or 0):
        first, last = _samples(entry, rate)
        if not runs or first > ends[-1] + _NEAR * rate:
            runs.append([])
            ends.append(0)
        runs[-1].append(entry)
        ends[-1] = max(ends[-1], last or math.inf)
    for run, end in zip(runs, ends, strict=True):
        path, (first, _) = run[0].audio, _samples(run[0], rate)
        recording = read_audio(
            path, rate, None, first / rate, end / rate if end < math.inf else None
        )
        if not len(recording):
            stretch(run[0], min(first, _length(path, rate)), rate)
        yield run, recording, first


def _samples(entry: Entry, rate: int) -> tuple[int, int | None]:
    start = round((entry.start or 0) * rate)
    return start, None if entry.end is None else max(start + 1, round(entry.end * rate))


def _length(audio: Source, rate: int) -> int:
    """For the message about an excerpt past the end, of which a table may have many."""
    return _counted(audio, rate, version(audio) if isinstance(audio, Path) else None)


@lru_cache(16)
def _counted(audio: Source, rate: int, _version: object) -> int:
    return sum(map(len, stream_audio(audio, rate)))
