"""Decoding: any audio or video file to mono samples at the rate asked for."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ivtorch.runtime.errors import InputError, require

Blocks = Iterator[tuple[np.ndarray, int]]
"""Runs of samples `(samples, channels)`, each with its sample rate."""

_BLOCK = 2**18
_LOWEST_RATE, _HIGHEST_RATE = 1000, 768_000
# FFmpeg reads these containers and nothing that they point to: no playlist, no URL.
_FFMPEG_OPTIONS = {
    "protocol_whitelist": "none",
    "format_whitelist": "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,"
    "mpegts,mxf,nistsphere,ogg,rm,w64,wav,wv",
}
# libsndfile logs a WAV, AIFF or AU that is shorter than its header says, and reads on.
_SHORT_DATA = re.compile(r"(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)")
# Programs that write to a pipe leave a size from here upwards in the header.
_UNKNOWN_SIZE = 0x7F000000


@dataclass(frozen=True)
class RawFormat:
    """How to read headerless 16-bit mono `.raw` files, such as Aurora 2's noises.

    Args:
        sample_rate: In hertz.
        byte_order: Of each sample.
    """

    sample_rate: int = 8000
    byte_order: Literal["big", "little"] = "big"


def read_audio(path: str | Path, sample_rate: int, raw: RawFormat | None = None) -> Tensor:
    """The whole file, `(samples,)`."""
    pieces = [piece.numpy() for piece in stream_audio(path, sample_rate, raw)]
    return torch.from_numpy(np.concatenate(pieces) if pieces[1:] else pieces[0])


def stream_audio(
    path: str | Path, sample_rate: int, raw: RawFormat | None = None
) -> Iterator[Tensor]:
    """The file piece by piece, its channels averaged. A fault is raised when it is reached."""
    samples = 0
    for piece in _resample(_decode(path, raw), sample_rate):
        samples += len(piece)
        yield torch.from_numpy(piece)
    require(samples, f"{path}: holds no samples")


def native_rate(path: str | Path, raw: RawFormat | None = None) -> int:
    """The file's own sample rate."""
    for _, rate in _decode(path, raw):
        return rate
    raise InputError(f"{path}: holds no samples")


def resample(waveform: Tensor, rate: int, new_rate: int) -> Tensor:
    """`(samples,)` at another rate, exactly as a file would be converted. Not differentiable."""
    pieces = _resample([(waveform.detach().cpu().float().numpy(), rate)], new_rate)
    return torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *pieces]))


def _decode(name: str | Path, raw: RawFormat | None) -> Iterator[tuple[np.ndarray, int]]:
    path = Path(name)
    try:
        url = re.search(r"(^|/)(https?|s?ftp|rt[sm]?p|tcp|udp|file):/", path.as_posix())
        require(path.is_file(), "is a URL; only local files are read" if url else "no such file")
        require(path.stat().st_size, "the file is empty")
        blocks = _read_raw(path, raw) if path.suffix.lower() == ".raw" else _read_container(path)
        for block, rate in blocks:
            require(_LOWEST_RATE <= rate <= _HIGHEST_RATE, f"has a sample rate of {rate} Hz")
            require(np.isfinite(block).all(), "holds NaN or infinite samples")
            channels = block.shape[1]
            yield block[:, 0] if channels == 1 else sum(block.T[1:], block[:, 0]) / channels, rate
    except (InputError, OSError) as error:
        raise InputError(f"{name}: {error}") from None


def _read_raw(path: Path, raw: RawFormat | None) -> Blocks:
    if raw is None:
        raise InputError("has no header; its sample rate and byte order must be given (`raw`)")
    samples = np.fromfile(path, {"big": ">i2", "little": "<i2"}[raw.byte_order])
    # Swapped bytes turn any sound into full-scale white noise, which would pass unnoticed.
    steps, swapped_steps = (
        np.abs(np.diff(x.astype(np.float32))).sum() for x in (samples, samples.byteswap())
    )
    require(steps <= 2 * swapped_steps, f"is not {raw.byte_order}-endian: change raw.byte_order")
    yield samples.astype(np.float32)[:, None] / 2**15, raw.sample_rate


def _read_container(path: Path) -> Blocks:
    import soundfile

    try:
        file = soundfile.SoundFile(path)
    except soundfile.LibsndfileError:
        yield from _read_with_ffmpeg(path)
        return
    with file:
        # libsndfile guesses an MP3's length, and stops reading there.
        yield from _read_with_ffmpeg(path) if file.format == "MP3" else _read_with_libsndfile(file)


def _read_with_libsndfile(file: Any) -> Blocks:
    import soundfile

    log = file.extra_info
    for stated, found in _SHORT_DATA.findall(log):
        whole = int(found) >= 0.99 * int(stated) or int(stated) >= _UNKNOWN_SIZE
        require(whole, f"is cut off: {found} of {stated} bytes of audio")
    require("end-of-stream bit" not in log, "is cut off: its last Ogg page is missing")
    # NumPy turns 16-bit samples into floats several times as fast as libsndfile does.
    samples, stored = 0, "int16" if file.subtype == "PCM_16" else "float32"
    try:
        while samples < file.frames and len(block := file.read(_BLOCK, stored, always_2d=True)):
            samples += len(block)
            yield block * np.float32(2**-15) if stored == "int16" else block, file.samplerate
    except soundfile.LibsndfileError as error:
        raise InputError(f"is damaged or cut off ({error.error_string})") from None
    require(samples >= 0.99 * file.frames, f"is cut off after {samples / file.samplerate:.1f} s")


def _read_with_ffmpeg(path: Path) -> Blocks:
    import av

    try:
        with (
            path.open("rb") as file,
            av.open(file, "r", container_options=_FFMPEG_OPTIONS) as media,
        ):
            require(media.streams.audio, "has no audio track")
            yield from _read_track(media)
    except av.FFmpegError as error:
        raise InputError(
            f"is not an audio or video file, or is damaged or cut off ({error.strerror})"
        ) from None


def _read_track(media: Any) -> Blocks:
    import av

    track = media.streams.best("audio") or media.streams.audio[0]
    converters: dict[tuple[str, str, int], av.AudioResampler] = {}
    end = 0.0
    for packet in media.demux():
        if packet.pts is not None:
            end = max(end, float((packet.pts + (packet.duration or 0)) * packet.time_base))
        for frame in packet.decode() if packet.stream.index == track.index else ():
            kind = (frame.format.name, frame.layout.name, frame.rate)
            if kind not in converters:
                converters[kind] = av.AudioResampler("flt")
            for floats in converters[kind].resample(frame):
                yield floats.to_ndarray().reshape(floats.samples, -1), floats.rate
    # A bare stream's duration is a guess, unless an MP3 starts with an encoder's header.
    guessed = media.format.name in ("aac", "ac3", "eac3", "amr", "mp3") and not track.start_time
    stated = (media.duration or 0) / av.time_base
    require(guessed or end >= 0.98 * stated - 0.2, f"is cut off at {end:.1f} of {stated:.1f} s")


def _resample(pieces: Iterable[tuple[np.ndarray, int]], new_rate: int) -> Iterator[np.ndarray]:
    """FFmpeg's resampler streams, and takes odd rates such as 11,127 Hz in its stride."""
    for rate, run in groupby(pieces, key=lambda piece: piece[1]):
        if rate == new_rate:
            yield from (samples for samples, _ in run)
            continue
        import av

        resampler = av.AudioResampler("flt", "mono", new_rate)
        for samples, _ in run:
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
            frame.sample_rate = rate
            yield from (out.to_ndarray()[0] for out in resampler.resample(frame))
        yield from (out.to_ndarray()[0] for out in resampler.resample(None))
