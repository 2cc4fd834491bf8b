"""One event with a little context, as a browser can play and show it."""

import math
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
import torch
from matplotlib.image import imsave
from numpy.lib.stride_tricks import sliding_window_view

from ivtorch.data.audio import read_audio, resample
from ivtorch.data.bands import Band
from ivtorch.data.textures import fast_size
from ivtorch.runtime.errors import require

# Seconds of listening: on either side of an event, and of the event itself.
_CONTEXT, _LONGEST = 1.0, 60.0
# A briefer event is widened, since training can learn nothing from a block or two.
_SHORTEST = 0.3
# A sound above the first frequency is slowed until all of its recording is below the second.
_HIGH_HZ, _AUDIBLE_HZ = 14_000, 12_000
# Every browser plays these rates and those between.
_LOWEST_RATE, _HIGHEST_RATE = 8000, 48_000
_FRAME, _COLUMNS, _ROWS, _RANGE_DB = 0.024, 1200, 256, 70


class Snippet(NamedTuple):
    """Times are seconds of the recording."""

    first: float
    last: float
    """What is played and shown."""
    start: float
    end: float
    """What a mark applies to."""
    hertz: float
    """The top of the spectrogram."""
    power: int
    """The frequency grows with the height to this power."""
    slowdown: int
    """Of the slow copy, if above one."""
    high: bool
    """Whether the sound needs the slow copy to be heard."""


def write_snippet(path: str, rate: int, onset: float, offset: float, stem: Path) -> Snippet:
    """Write `stem.flac`, `stem.jpg`, and for what may hold ultrasound `stem-slow.flac`."""
    margin = max(0, _SHORTEST - (offset - onset)) / 2
    start, end = max(0, onset - margin), min(offset + margin, onset + _LONGEST)
    first = max(0, start - _CONTEXT)
    samples = read_audio(path, rate, None, first, end + _CONTEXT).numpy()

    def place(seconds: float) -> int:
        return max(0, round((seconds - first) * rate))

    require(place(onset) < len(samples), f"the onset, {onset} s, lies past the end of {path}")
    band = Band.of(samples[place(start) : place(end)], rate)
    high = bool(band and band.sound > _HIGH_HZ)
    slowdown = math.ceil(rate / 2 / _AUDIBLE_HZ) if high or rate > _HIGHEST_RATE else 1
    if high:
        end, context = min(end, start + _LONGEST / slowdown), _CONTEXT / slowdown
        samples = samples[place(start - context) : place(end + context)]
        first = max(0, start - context)
    last = first + len(samples) / rate

    played = min(max(rate, _LOWEST_RATE), _HIGHEST_RATE)
    _write_audio(f"{stem}.flac", resample(torch.from_numpy(samples), rate, played).numpy(), played)
    if slowdown > 1:
        _write_audio(f"{stem}-slow.flac", samples, round(rate / slowdown))
    # Most audible sounds lie in the lowest part of the band, which is therefore stretched.
    power, frame = (1, _FRAME / slowdown) if high else (2, _FRAME)
    levels = _spectrogram(samples, fast_size(round(frame * rate)), power)
    floor = max(np.quantile(levels, 0.1), levels.max() - _RANGE_DB)
    top = max(levels.max(), floor + _RANGE_DB / 2)
    imsave(f"{stem}.jpg", levels, floor, top, "magma", origin="lower")
    start, end = round(start, 4), round(min(end, last), 4)
    return Snippet(first, last, start, end, rate / 2, power, slowdown, high)


def _write_audio(file: str, samples: np.ndarray, rate: int) -> None:
    """At one level, so that a faint recording is heard and a loud one does not startle."""
    samples = samples - samples.mean()
    gain = 1 / max(np.abs(samples).max() / 0.9, samples.std() / 0.08, 1e-6)
    # An open file, since soundfile cannot spell every path.
    with Path(file).open("wb") as opened:
        soundfile.write(opened, samples * gain, rate, format="FLAC")


def _spectrogram(samples: np.ndarray, size: int, power: int) -> np.ndarray:
    """Decibels `(rows, columns)`. A pixel has the peak of all it covers, so no click is lost."""
    frames = sliding_window_view(np.pad(samples, size // 2 + 1), size)[:: size // 4]
    spectra = np.abs(np.fft.rfft(frames * np.hanning(size).astype(np.float32)))
    count = min(_COLUMNS, len(spectra))
    spectra = np.maximum.reduceat(spectra, np.arange(count) * len(spectra) // count)
    bins = ((np.arange(_ROWS) / _ROWS) ** power * (size // 2)).round().astype(int)
    return 20 * np.log10(np.maximum.reduceat(spectra, bins, axis=1).T + 1e-9)
