"""Chained Ogg files, such as a recorded radio stream: whole files, one after another.

libsndfile stops after the first link, and FFmpeg at the first change of sample rate.
"""

import io
import mmap
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from typing import BinaryIO

from ivtorch.data.decoding.blocks import Block, Report
from ivtorch.data.decoding.ffmpeg import read_with_ffmpeg

# A page begins with its magic number, the version, and flags: 2 on a first page, 4 on a last.
_PAGE, _FIRST_PAGE, _LAST_PAGE = b"OggS\0", b"OggS\0\x02", re.compile(rb"OggS\0[\x04-\x07]")
_LONGEST_PAGE = 65307


@lru_cache(256)
def links(path: Path, size: int, _modified: int) -> list[tuple[int, int]]:
    """The first byte of each link and the one after its last."""
    starts, place = [0], 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        while (place := data.find(_FIRST_PAGE, place + 1)) > 0:
            # Streams that play together have their first pages side by side.
            previous = data.rfind(_PAGE, 0, place)
            if data[previous : previous + len(_FIRST_PAGE)] != _FIRST_PAGE:
                starts.append(place)
    return list(pairwise([*starts, size]))


def is_finished(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _LONGEST_PAGE))
        return bool(_LAST_PAGE.search(file.read()))


def read_chain(
    path: Path, places: Sequence[tuple[int, int]], start: float, report: Report
) -> Iterator[Block]:
    """From `start` seconds on."""
    import soundfile

    with path.open("rb") as file:
        for first, end in places:
            if start > 0:
                try:
                    seconds = soundfile.info(_Link(file, first, end)).duration
                except soundfile.LibsndfileError:
                    blocks = read_with_ffmpeg(_Link(file, first, end), 0, report)
                    seconds = sum(block.seconds for block in blocks)
                if seconds <= start:
                    start -= seconds
                    continue
            yield from read_with_ffmpeg(_Link(file, first, end), start, report)
            start = 0


class _Link(io.RawIOBase):
    """A range of a file's bytes, as a file."""

    def __init__(self, file: BinaryIO, first: int, end: int) -> None:
        self.file, self.first, self.end = file, first, end
        file.seek(first)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = (self.first, self.file.tell(), self.end)[whence]
        return self.file.seek(max(self.first, origin + offset)) - self.first

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self.file.read(max(0, min(len(buffer), self.end - self.file.tell())))
        buffer[: len(data)] = data
        return len(data)
