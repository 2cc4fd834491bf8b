"""The clock of a bare MP3, AAC or AC-3 stream, which has frames but no timestamps.

FFmpeg counts the frames, so every frame that damage destroys would make all later audio early.
"""

from bisect import bisect_right
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

FIRST_BYTE = {"mp3": 0xFF, "aac": 0xFF, "ac3": 0x0B, "eac3": 0x0B}
"""Of every frame, by FFmpeg's name of the format."""

_PACKETS_A_MARK = 256
_ID3V1_BYTES = 128


class _Mark(NamedTuple):
    """The state of the clock before a packet."""

    pts: int
    place: int
    packets: int
    packet_bytes: int


Marks = dict[int, _Mark]


@lru_cache(64)
def marks_of(_file: Hashable) -> Marks:
    """A stream has no index. These spare each excerpt the search from the file's beginning."""
    return {}


def timed_packets(media: Any, track: Any, start: float, marks: Marks) -> Iterator[Any]:
    """The packets with their true `pts`, from the last mark before `start` seconds."""
    import av

    known = sorted(marks.copy().values()) if start else []
    pts = end = packets = packet_bytes = tag_end = 0
    if reached := bisect_right(known, start / track.time_base, key=lambda mark: mark.pts):
        pts, end, packets, packet_bytes = known[reached - 1]
        media.seek(end, unsupported_byte_offset=True)
    elif media.format.name == "aac" and media.size:
        # Its parser hides the bytes that were skipped, and goes only with a seek.
        media.flags |= av.container.Flags.no_parse.value
        media.seek(0, unsupported_byte_offset=True)
    sync, duration = FIRST_BYTE[media.format.name], 0
    for packet in media.demux(track):
        if not packet.size:
            yield packet
            continue
        place = end if packet.pos is None else packet.pos
        lost, end = (place - end if packets else 0), place + packet.size
        if place >= tag_end and memoryview(packet)[0] == sync:
            if packets % _PACKETS_A_MARK == 0 and not lost and media.size:
                marks[packets] = _Mark(pts, place, packets, packet_bytes)
            packets, packet_bytes = packets + 1, packet_bytes + packet.size
            duration = packet.duration or duration
        elif packets:
            # The parser joins what it cannot read to the frame that follows.
            tag_end = max(tag_end, place + _tag_bytes(bytes(packet)))
            if end <= tag_end:
                continue
            lost += end - max(place, tag_end) - packet_bytes // packets
        if lost > 0:
            pts += round(lost * packets / packet_bytes) * duration
        packet.pts = packet.dts = pts
        pts += duration
        yield packet


def _tag_bytes(data: bytes) -> int:
    """Where files were joined, the tags between them take no time."""
    size = _ID3V1_BYTES if data.startswith(b"TAG") else 0
    if data.startswith(b"ID3", size):
        digits = data[size + 6 : size + 10]
        size += 10 + sum(digit << 7 * place for place, digit in enumerate(reversed(digits)))
    return size
