"""Decoding with FFmpeg: every sample at its time on the file's own clock, past any damage."""

import io
from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, groupby, pairwise
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ivtorch.data.decoding import bare
from ivtorch.data.decoding.blocks import BLOCK, Block, Report, as_floats, cut_off
from ivtorch.runtime.errors import InputError, require

# FFmpeg reads these containers and nothing that they point to: no playlist, no URL.
_OPTIONS = {
    "protocol_whitelist": "none",
    "format_whitelist": "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,"
    "mpegts,mxf,nistsphere,ogg,rm,w64,wav,wv",
}
# Seconds. Timestamps are rounded, so less is no gap; and more is a clock that was set anew.
_LEAST_GAP, _LONGEST_GAP = 0.05, 3600
# Seconds that are decoded before a start, since a frame depends on those before it.
_PREROLL = 1.0
# Seconds in a block: a file's are long for speed, and a pipe's short so that nobody waits.
_FILE_BLOCK, _PIPE_BLOCK = 4.0, 0.1


class _Frame(NamedTuple):
    block: Block
    time: float | None
    after_damage: bool


def read_with_ffmpeg(
    file: BinaryIO | io.RawIOBase,
    start: float,
    report: Report,
    key: Hashable = None,
    options: Mapping[str, str] | None = None,
) -> Iterator[Block]:
    """The best audio track from `start` seconds on. With a start of zero, a pipe will do.

    `key` names the file's contents, if what is learnt of them may be kept for the next call.
    """
    import av

    try:
        with av.open(file, "r", container_options={**_OPTIONS, **(options or {})}) as media:
            require(media.streams.audio, "has no audio track")
            seconds = _FILE_BLOCK if file.seekable() else _PIPE_BLOCK
            yield from _gathered(_Track(media, report, key).blocks(start), seconds)
    except av.FFmpegError as error:
        raise InputError(
            f"is not an audio or video file, or is damaged or cut off ({error.strerror})"
        ) from None


class _Track:
    def __init__(self, media: Any, report: Report, key: Hashable) -> None:
        self.media, self.report = media, report
        self.track = media.streams.best("audio") or media.streams.audio[0]
        self.bare = media.format.name in bare.FIRST_BYTE
        self.marks = bare.marks_of(key) if key and self.bare else {}
        if self.track.codec_context and self.track.codec_context.name == "flac":
            # Unchecked, a damaged frame decodes to loud noise.
            self.track.codec_context.options = {"err_detect": "crccheck+explode"}
        self.end = 0.0
        """Of the latest packet of any track."""

    def blocks(self, start: float) -> Iterator[Block]:
        import av

        frames = self._frames(self._packets(0))
        if not (first := next(frames, None)):
            return
        origin = (self.media.start_time or 0) / av.time_base
        # An encoder's delay is no part of the recording.
        if first.time is not None and (self.bare or first.time < origin + _LEAST_GAP):
            origin = first.time
        earliest = origin + start - _PREROLL
        if first.time is not None and earliest > first.time + _PREROLL:
            if not self.bare:
                # Without an index, packets are passed over instead.
                with suppress(av.FFmpegError):
                    self.media.seek(round(earliest * av.time_base))
            self.track.codec_context.flush_buffers()
            frames = self._frames(self._packets(earliest))
            yield from self._on_the_clock(frames, origin, start, None)
        else:
            yield from self._on_the_clock(chain([first], frames), origin, start, 0.0)
        self._check_length(origin)

    def _packets(self, earliest: float) -> Iterator[Any]:
        import av

        source = self.media.demux()
        if self.bare:
            source = bare.timed_packets(self.media, self.track, earliest, self.marks)
        index, reached = self.track.index, not earliest
        units = [float(stream.time_base or 0) for stream in self.media.streams]
        try:
            for packet in source:
                own = packet.stream_index == index
                if packet.pts is not None:
                    end = (packet.pts + (packet.duration or 0)) * units[packet.stream_index]
                    self.end, reached = max(self.end, end), reached or (own and end >= earliest)
                if own and reached:
                    yield packet
        except av.FFmpegError as error:
            self.report(f"cannot be read past {self.end:.1f} s ({error.strerror})")

    def _frames(self, packets: Iterable[Any]) -> Iterator[_Frame]:
        import av

        damaged, rate = False, 0
        for packet in packets:
            try:
                frames = packet.decode()
            except av.FFmpegError:
                # Tags between joined files are no damage.
                damaged = damaged or not bytes(packet).startswith((b"ID3", b"TAG"))
                continue
            for frame in frames:
                if damaged and rate not in (0, frame.rate):
                    # What passed for a header amid the damage has misled the decoder.
                    rate = 0
                    continue
                rate = frame.rate
                stored = frame.to_ndarray()
                samples = stored.T if frame.format.is_planar else stored.reshape(frame.samples, -1)
                yield _Frame(Block(as_floats(samples), rate), frame.time, damaged)
                damaged = False

    def _on_the_clock(
        self, frames: Iterable[_Frame], origin: float, start: float, now: float | None
    ) -> Iterator[Block]:
        """Silence fills the gaps. A clock that runs backwards costs no samples."""
        for frame, following in pairwise(chain(frames, [None])):
            assert frame
            samples, rate = block = frame.block
            time = None if frame.time is None else frame.time - origin
            if now is None:
                if time is None:
                    continue
                now = min(time, start)
                gap = time - now
            else:
                gap = 0.0 if time is None else time - now
                # A real gap delays the next frame too; one wrong timestamp does not.
                if gap > 0 and following and following.time is not None:
                    gap = min(gap, following.time - origin - now)
                if gap > _LONGEST_GAP:
                    origin, gap = origin + gap, 0.0
                if frame.after_damage or (gap > _LEAST_GAP and now > 0):
                    self.report(f"is damaged or has a gap at {now:.1f} s; silence fills its place")
                elif gap < _LEAST_GAP:
                    gap = 0.0
            missing = max(0, round(gap * rate))
            early = max(0, round((start - now) * rate))
            for place in range(early, missing, BLOCK):
                size = min(BLOCK, missing - place), samples.shape[1]
                yield Block(np.zeros(size, np.float32), rate)
            if early < missing + len(samples):
                yield Block(samples[early - missing :], rate) if early > missing else block
            now += (missing + len(samples)) / rate

    def _check_length(self, origin: float) -> None:
        import av

        stated, found = (self.media.duration or 0) / av.time_base, self.end
        if self.bare or self.media.format.name == "amr":
            # Unless an encoder's header states the duration, it is this guess.
            found = max(
                found, 8 * (self.media.size or 0) / (self.track.codec_context.bit_rate or 1)
            )
        if 0 < found < 0.98 * stated - 0.2:
            self.report(cut_off(self.end - origin, stated))


def _gathered(blocks: Iterable[Block], seconds: float) -> Iterator[Block]:
    for (rate, _), run in groupby(blocks, lambda block: (block.rate, block.samples.shape[1])):
        parts, held = [], 0
        for samples, _ in run:
            parts.append(samples)
            if (held := held + len(samples)) >= seconds * rate:
                yield Block(np.concatenate(parts), rate)
                parts, held = [], 0
        if parts:
            yield Block(np.concatenate(parts), rate)
