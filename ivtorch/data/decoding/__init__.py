"""From a file to blocks of samples, with the decoder that reads its format in full."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ivtorch.data.decoding import ogg
from ivtorch.data.decoding.blocks import BLOCK, Block, Report, as_floats, cut_off, version
from ivtorch.data.decoding.chunks import SAMPLE_BYTES, find_samples, read_samples
from ivtorch.data.decoding.ffmpeg import read_with_ffmpeg

# libsndfile logs a lost page and reads on, so that all later audio would come too early.
_LOST_PAGE = re.compile("Corrupted bitstream|reports a hole")


def decode(path: Path, start: float, report: Report) -> Iterator[Block]:
    """The file from `start` seconds on. libsndfile is the quicker, and FFmpeg the more tolerant."""
    import soundfile

    extent = find_samples(path)

    def with_ffmpeg(start: float) -> Iterator[Block]:
        with path.open("rb") as stream:
            options = {"ignore_length": "1"} if extent and extent.size > extent.stated else {}
            yield from read_with_ffmpeg(stream, start, report, version(path), options)

    try:
        # soundfile cannot encode a name that is not in the locale's encoding.
        file = soundfile.SoundFile(path if os.name == "nt" else os.fsencode(path))
    except soundfile.LibsndfileError:
        if extent and extent.is_cut_off:
            report(
                f"is cut off after {extent.size / extent.stated:.0%} of its audio, which was read"
            )
        yield from with_ffmpeg(start)
        return
    with file:
        if extent and extent.is_cut_off:
            width = SAMPLE_BYTES.get(file.subtype, 0) * file.channels * file.samplerate
            report(cut_off(file.frames / file.samplerate, extent.stated / width if width else None))
        if extent and extent.size != extent.stated and file.subtype in SAMPLE_BYTES:
            yield from read_samples(path, extent, file, start)
        elif file.format in ("MP3", "FLAC") or (extent and extent.size > extent.stated):
            # libsndfile stops at the length that the header states, or that it has guessed.
            yield from with_ffmpeg(start)
        elif file.format == "OGG" and len(links := ogg.links(*version(path))) > 1:
            yield from ogg.read_chain(path, links, start, report)
        else:
            if file.format == "OGG" and not ogg.is_finished(path):
                report(cut_off(file.frames / file.samplerate))
            try:
                for block in _read_with_libsndfile(file, start):
                    start += block.seconds
                    yield block
            except soundfile.SoundFileError:
                yield from with_ffmpeg(start)


def _read_with_libsndfile(file: Any, start: float) -> Iterator[Block]:
    import soundfile

    first, place = round(start * file.samplerate), 0
    if first >= file.frames:
        return
    if first and file.seekable():
        place = file.seek(first)
    # NumPy turns 16-bit samples into floats several times as fast as libsndfile does.
    stored = "int16" if file.subtype == "PCM_16" else "float32"
    while place < file.frames:
        block = file.read(min(BLOCK, file.frames - place), stored, always_2d=True)
        if not len(block) or (file.format == "OGG" and _LOST_PAGE.search(file.extra_info)):
            raise soundfile.SoundFileError
        block, place = block[max(0, first - place) :], place + len(block)
        yield Block(as_floats(block), file.samplerate)
