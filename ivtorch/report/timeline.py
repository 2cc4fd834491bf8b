"""One recording's spectrogram over its score tracks."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ivtorch.data.clips import Event
from ivtorch.inference.scans import Scan
from ivtorch.report.canvas import canvas
from ivtorch.report.text import printable

_FFT_SIZE, _COLUMNS, _TRACKS = 256, 1600, 10
_RANGE_DB = 70


def plot_timeline(
    scan: Scan,
    pieces: Iterable[Tensor],
    sample_rate: int,
    path: Path,
    title: str,
    start: float = 0,
    true: Sequence[Event] = (),
) -> None:
    """The best-scoring labels get a track each, with found events shaded and true ones barred."""
    shown = scan.scores.argsort(descending=True)[:_TRACKS].sort().values.tolist()
    decibels, seconds = _spectrogram(pieces, round(scan.duration * sample_rate), sample_rate)
    events, times = scan.events(start), scan.times + start
    with canvas(path, title, 12, 3.4 + 0.6 * len(shown)) as figure:
        top, *rows = figure.subplots(
            1 + len(shown), sharex=True, height_ratios=[5] + [1] * len(shown)
        )
        extent = (start, start + seconds, 0, sample_rate / 2000)
        floor = decibels.max() - _RANGE_DB
        top.imshow(decibels.T, "magma", aspect="auto", origin="lower", extent=extent, vmin=floor)
        top.set(ylabel="kHz", xlim=(start, start + scan.duration))
        for axes, column in zip(rows, shown, strict=True):
            label = scan.labels[column]
            axes.plot(times, scan.tracks[:, column], marker="." if len(times) < 30 else "", lw=1)
            axes.axhline(0, color="0.5", lw=0.5)
            across = axes.get_xaxis_transform()
            for some, band, colour in (events, (0, 1), "#ff7f0e59"), (true, (0, 0.1), "black"):
                spans = [(e.onset, e.offset - e.onset) for e in some if e.label == label]
                axes.broken_barh(spans, band, transform=across, color=colour)
            axes.set_ylabel(printable(label), rotation=0, ha="right", va="center")
        rows[-1].set_xlabel("seconds")


def _spectrogram(pieces: Iterable[Tensor], samples: int, rate: int) -> tuple[np.ndarray, float]:
    """Decibels `(columns, bins)`, frames being averaged to fit the picture; and their seconds."""
    size = _FFT_SIZE * math.ceil(samples / _FFT_SIZE / _COLUMNS)
    columns, pending = [], torch.zeros(0)
    for piece in chain(pieces, [torch.zeros(size - 1)]):
        pending = torch.cat([pending, piece])
        whole = len(pending) // size * size
        if whole:
            frames = pending[:whole].view(whole // size, -1, _FFT_SIZE)
            power = torch.fft.rfft(frames * torch.hann_window(_FFT_SIZE)).abs().square()
            columns.append(power.mean(1))
        pending = pending[whole:]
    power = torch.cat(columns)
    return (10 * (power + 1e-12).log10()).numpy(), len(power) * size / rate
