"""Any audio or video file, or samples in memory, as mono samples at the rate asked for."""

import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ivtorch.data.decoding import decode
from ivtorch.data.decoding.blocks import BLOCK, Block, Report, as_floats, until, version
from ivtorch.data.decoding.ffmpeg import read_with_ffmpeg
from ivtorch.data.frames import Frames
from ivtorch.data.mono import to_mono
from ivtorch.runtime.errors import InputError, require

_LOWEST_RATE, _HIGHEST_RATE, _MOST_CHANNELS = 1000, 768_000, 256
# Some programs store 32-bit integers as floats unscaled. Far beyond that, powers overflow.
_LARGEST_SAMPLE = 2.0**32
# Seconds that are read before and after an excerpt, for the offset and the resampler to settle.
_BEFORE, _AFTER = 2, 1


@dataclass(frozen=True)
class RawFormat:
    """How to read headerless 16-bit mono `.raw` files, such as Aurora 2's noises.

    Args:
        sample_rate: The rate in hertz.
        byte_order: The order of the two bytes in each sample.
    """

    sample_rate: int = 8000
    byte_order: Literal["big", "little"] = "big"


@dataclass(frozen=True)
class InMemory:
    """Samples that are read exactly as a file that holds them would be.

    Args:
        name: For messages.
        fetch: Gives `(samples,)` or `(samples, channels)`, and their rate. Integers are scaled
            to their type's range.
    """

    name: str
    fetch: Callable[[], tuple[np.ndarray | Tensor, int]]

    def __str__(self) -> str:
        return self.name


Source = str | Path | InMemory | Frames


def read_audio(
    path: Source,
    sample_rate: int,
    raw: RawFormat | None = None,
    start: float = 0.0,
    end: float | None = None,
) -> Tensor:
    """The whole file, or what it holds from `start` to `end` seconds: `(samples,)`."""
    return _joined(piece.numpy() for piece in stream_audio(path, sample_rate, raw, start, end))


def stream_audio(
    path: Source,
    sample_rate: int,
    raw: RawFormat | None = None,
    start: float = 0.0,
    end: float | None = None,
) -> Iterator[Tensor]:
    """`read_audio` piece by piece. A fault is raised when it is reached."""
    require(0 <= start < math.inf, f"{path}: the start must be zero or later, not {start}")
    if isinstance(path, Frames):
        with _naming(path):
            yield from filter(len, [path.read(sample_rate, start, end)])
        return
    # On a whole second, the samples of any two rates coincide.
    lead = max(0, math.floor(start) - _BEFORE)
    first = round(start * sample_rate)
    last = sys.maxsize if end is None else round(end * sample_rate)
    place = lead * sample_rate
    with _naming(path):
        blocks = until(_decode(path, raw, lead), last / sample_rate - lead + _AFTER)
        for piece in convert_blocks(blocks, sample_rate):
            if len(wanted := piece[max(0, first - place) : max(0, last - place)]):
                yield torch.from_numpy(wanted)
            place += len(piece)
        require(place, "holds no samples")


def stream_file_object(file: BinaryIO, sample_rate: int, name: str) -> Iterator[Tensor]:
    """`stream_audio` for an open file or a pipe, which messages call by `name`."""
    with _naming(name):
        blocks = read_with_ffmpeg(file, 0, _reporter(name, set()))
        yield from map(torch.from_numpy, convert_blocks(blocks, sample_rate))


def native_rate(path: Source, raw: RawFormat | None = None) -> int:
    """The file's own sample rate."""
    with _naming(path):
        for block in _decode(path, raw, 0):
            return checked(block).rate
        raise InputError("holds no samples")


def resample(waveform: Tensor, rate: int, new_rate: int) -> Tensor:
    """`(samples,)` at another rate, by the resampler that files go through. Not differentiable."""
    return _joined(_resample([(waveform.detach().cpu().float().numpy(), rate)], new_rate))


def _joined(pieces: Iterable[np.ndarray]) -> Tensor:
    """In NumPy: see `Deferred`."""
    return torch.from_numpy(np.concatenate([np.zeros(0, np.float32), *pieces]))


@contextmanager
def _naming(name: Source) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        raise InputError(f"{name}: {error}") from None


@lru_cache(4096)
def _reported(_file: object) -> set[str]:
    """Training and evaluation read a file many times."""
    return set()


def _reporter(name: str | Path, reported: set[str]) -> Report:
    """One line for a file's first damage. Any rank writes it, as the others may never read it."""

    def report(damage: str) -> None:
        if not reported:
            reported.add(damage)
            tqdm.write(f"{name}: {damage}", file=sys.stderr)

    return report


def blocks_of(samples: np.ndarray | Tensor, rate: int, start: float = 0.0) -> Iterator[Block]:
    """From `(samples,)` or `(samples, channels)`."""
    if isinstance(samples, Tensor):
        samples = (samples.float() if samples.is_floating_point() else samples).numpy(force=True)
    require(samples.dtype.kind in "fiu", f"samples must be real numbers, not {samples.dtype}")
    require(
        samples.ndim in (1, 2) and samples.size,
        f"audio must be (samples,) or (samples, channels) and not empty, not {samples.shape}",
    )
    require(float(rate).is_integer(), f"a sample rate must be a whole number, not {rate}")
    columns = samples.reshape(len(samples), -1)
    for first in range(round(start * rate), len(samples), BLOCK):
        yield Block(as_floats(columns[first : first + BLOCK]), int(rate))


def _decode(name: Source, raw: RawFormat | None, start: float) -> Iterator[Block]:
    if isinstance(name, Frames):
        raise InputError("holds precomputed frames, where audio is needed")
    if isinstance(name, InMemory):
        return blocks_of(*name.fetch(), start)
    path = Path(name)
    url = re.search(r"(^|/)(https?|s?ftp|rt[sm]?p|tcp|udp|file):/", path.as_posix())
    require(path.is_file(), "is a URL; only local files are read" if url else "no such file")
    require(path.stat().st_size, "the file is empty")
    if path.suffix.lower() == ".raw":
        return _read_raw(path, raw, start)
    return decode(path, start, _reporter(name, _reported(version(path))))


def _read_raw(path: Path, raw: RawFormat | None, start: float) -> Iterator[Block]:
    if raw is None:
        raise InputError("has no header; its sample rate and byte order must be given (`raw`)")
    samples = np.fromfile(path, {"big": ">i2", "little": "<i2"}[raw.byte_order])
    # Swapped bytes turn any sound into full-scale white noise, which would pass unnoticed.
    steps, swapped_steps = (
        np.abs(np.diff(x.astype(np.float32))).sum() for x in (samples, samples.byteswap())
    )
    require(steps <= 2 * swapped_steps, f"is not {raw.byte_order}-endian: change raw.byte_order")
    wanted = samples[round(start * raw.sample_rate) :, None]
    yield Block(as_floats(wanted), raw.sample_rate)


def checked(block: Block) -> Block:
    samples, rate = block
    require(_LOWEST_RATE <= rate <= _HIGHEST_RATE, f"has a sample rate of {rate} Hz")
    require(
        samples.shape[1] <= _MOST_CHANNELS,
        f"has {samples.shape[1]} channels; samples come first, as in (samples, channels)",
    )
    peak = np.maximum(samples.max(initial=0), -samples.min(initial=0))
    require(np.isfinite(peak), "holds NaN or infinite samples")
    require(peak <= _LARGEST_SAMPLE, f"holds a sample of size {peak:.3g}, where full scale is 1")
    return block


def convert_blocks(blocks: Iterable[Block], sample_rate: int) -> Iterator[np.ndarray]:
    """Mono samples at this rate. An empty block gives an empty piece at once."""
    alike = groupby(map(checked, blocks), lambda block: (block.rate, block.samples.shape[1]))
    pieces = (
        (piece, rate)
        for (rate, _), run in alike
        for piece in to_mono((block.samples for block in run), rate)
    )
    return _resample(pieces, sample_rate)


def _resample(pieces: Iterable[tuple[np.ndarray, int]], new_rate: int) -> Iterator[np.ndarray]:
    """FFmpeg's resampler streams, and takes odd rates such as 11,127 Hz in its stride."""
    for rate, run in groupby(pieces, key=lambda piece: piece[1]):
        if rate == new_rate:
            yield from (samples for samples, _ in run)
            continue
        import av

        resampler = av.AudioResampler("flt", "mono", new_rate)
        for samples, _ in run:
            if not len(samples):
                yield samples
                continue
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples)[None], "flt", "mono")
            frame.sample_rate = rate
            yield from (out.to_ndarray()[0] for out in resampler.resample(frame))
        yield from (out.to_ndarray()[0] for out in resampler.resample(None))
