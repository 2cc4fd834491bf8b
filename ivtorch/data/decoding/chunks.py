"""Where the samples of a WAV, RF64, W64, AIFF, CAF or AU file really end.

A recorder writes the length into the header last, so after a power loss it is zero or stale,
and past 4 GiB it wraps round. Whatever follows the stated end is audio unless it is metadata.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

from ivtorch.data.decoding.blocks import BLOCK, Block

SAMPLE_BYTES = {
    **dict.fromkeys(("PCM_S8", "PCM_U8", "ULAW", "ALAW"), 1),
    **{"PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8},
}
# Programs that write to a pipe leave about the largest size that fits in the header.
_UNKNOWN_SIZES = [range(2**bits - 2**24 - 8, 2**bits + 1) for bits in (31, 32, 63, 64)]
_CHUNK_NAME = re.compile(rb"(?!RIFF)[A-Za-z_(][\w )]{3}")
_TAG = re.compile(rb"ID3[\x02-\x04]\x00|APETAGEX|LIST....(INFO|adtl)", re.DOTALL)
_ID3V1_BYTES = 128


class _Layout(NamedTuple):
    order: Literal["big", "little"]
    first_chunk: int = 12
    name_bytes: int = 4
    size_bytes: int = 4
    alignment: int = 2
    counted: int = 0
    """Bytes of a chunk's own header that its size includes."""
    audio: bytes = b"data"
    preamble: int = 0
    """Bytes of the audio chunk before its first sample."""


_LAYOUTS = {
    **dict.fromkeys((b"RIFF", b"RF64", b"BW64"), _Layout("little")),
    b"RIFX": _Layout("big"),
    b"riff": _Layout("little", 40, name_bytes=16, size_bytes=8, alignment=8, counted=24),
    b"FORM": _Layout("big", audio=b"SSND", preamble=8),
    b"caff": _Layout("big", 8, size_bytes=8, alignment=1, preamble=4),
}


class Extent(NamedTuple):
    """The audio's place in the file, in bytes."""

    offset: int
    size: int
    stated: int
    order: str

    @property
    def is_cut_off(self) -> bool:
        return self.size + 8 < self.stated and not any(self.stated in x for x in _UNKNOWN_SIZES)


class _Chunk(NamedTuple):
    name: bytes
    offset: int
    size: int


def find_samples(path: Path) -> Extent | None:
    """None for a file of another format."""
    with path.open("rb") as file:
        head, end = file.read(36), file.seek(0, io.SEEK_END)
        if head.startswith(b".snd"):
            offset, stated = int.from_bytes(head[4:8]), int.from_bytes(head[8:12])
            return Extent(offset, max(0, end - offset), stated, "big")
        if not (layout := _LAYOUTS.get(head[:4])):
            return None
        chunks = _chunks(file, layout, layout.first_chunk)
        if not (audio := next((c for c in chunks if c.name == layout.audio), None)):
            return None
        offset, stated = audio.offset + layout.preamble, max(0, audio.size - layout.preamble)
        if head[12:16] == b"ds64":
            stated = int.from_bytes(head[28:36], "little")
        elif layout.audio == b"SSND":
            file.seek(audio.offset)
            unused = int.from_bytes(file.read(4))
            offset, stated = offset + unused, max(0, stated - unused)
        for size in range(stated, end - offset + 1, 2**32):
            # Not every program pads a chunk as it should.
            places = {offset + size, offset + size + -(offset + size) % layout.alignment}
            if any(_only_metadata(file, layout, place, end) for place in places):
                return Extent(offset, size, stated, layout.order)
        return Extent(offset, max(0, end - offset), stated, layout.order)


def read_samples(path: Path, extent: Extent, described: Any, start: float) -> Iterator[Block]:
    """The extent from `start` seconds on, in the format of the open `SoundFile`."""
    import soundfile

    rate, width = described.samplerate, SAMPLE_BYTES[described.subtype] * described.channels
    layout = {
        "samplerate": rate,
        "channels": described.channels,
        "subtype": described.subtype,
        "endian": extent.order if described.endian == "FILE" else described.endian,
    }
    frames = extent.size // width
    with path.open("rb") as file:
        for first in range(round(start * rate), frames, BLOCK):
            file.seek(extent.offset + first * width)
            stored = io.BytesIO(file.read(min(BLOCK, frames - first) * width))
            samples, _ = soundfile.read(
                stored, dtype="float32", always_2d=True, format="RAW", **layout
            )
            yield Block(samples, rate)


def _chunks(file: BinaryIO, layout: _Layout, place: int) -> Iterator[_Chunk]:
    end, length = file.seek(0, io.SEEK_END), layout.name_bytes + layout.size_bytes
    while place + length <= end:
        file.seek(place)
        header = file.read(length)
        if not any(header):
            return
        size = max(0, int.from_bytes(header[layout.name_bytes :], layout.order) - layout.counted)
        yield _Chunk(header[:4], place + length, size)
        place += length + size + -size % layout.alignment


def _only_metadata(file: BinaryIO, layout: _Layout, place: int, end: int) -> bool:
    file.seek(place)
    head = file.read(12)
    if len(head) < 8 or _TAG.match(head) or (head[:3] == b"TAG" and end - place == _ID3V1_BYTES):
        return True
    chunk = next(_chunks(file, layout, place), None)
    if not chunk or not _CHUNK_NAME.match(chunk.name) or chunk.offset + chunk.size > end:
        return False
    # Samples can look like one chunk by chance, but hardly like one that ends in the right place.
    file.seek(chunk.offset + chunk.size)
    following = file.read(12).lstrip(b"\0")
    tagged = following.startswith((b"TAG", b"ID3"))
    return len(following) < 4 or tagged or bool(_CHUNK_NAME.match(following))
