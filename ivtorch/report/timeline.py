"""One recording's spectrogram over its score tracks."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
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
_RANGE_DB, _PAGE_SECONDS = 70, 120


def plot_pages(
    scan: Scan,
    pieces: Iterable[Tensor],
    sample_rate: int,
    path: Path,
    title: str,
    start: float = 0,
    true: Sequence[Event] = (),
) -> None:
    """`plot_timeline` of each two minutes: `a.png`, and then `a.page002.png` and so on."""
    count = max(1, math.ceil(scan.duration / _PAGE_SECONDS - 0.25))
    pieces, held, size = iter(pieces), list[Tensor](), _PAGE_SECONDS * sample_rate
    staged = path.with_name(f".{path.name}")
    for page in range(count):
        begin, last = page * _PAGE_SECONDS, page + 1 == count
        for piece in pieces if last or sum(map(len, held)) < size else ():
            held.append(piece)
            if not last and sum(map(len, held)) >= size:
                break
        audio = torch.cat(held)
        audio, held = (audio, []) if last else (audio[:size], [audio[size:]])
        end = scan.duration if last else begin + _PAGE_SECONDS
        inside = (scan.times >= begin) & (scan.times <= end)
        near = (e for e in scan.candidates if e.offset > begin and e.onset < end)
        part = replace(
            scan,
            duration=end - begin,
            tracks=scan.tracks[inside],
            times=scan.times[inside] - begin,
            candidates=[e._replace(onset=e.onset - begin, offset=e.offset - begin) for e in near],
        )
        file = path.with_suffix(f".page{page + 1:03}.png") if page else staged
        name = f"{title}, page {page + 1} of {count}" if count > 1 else title
        plot_timeline(part, [audio], sample_rate, file, name, start + begin, true)
    # The first page appears last, so that it stands for all.
    staged.replace(path)


def plot_timeline(
    scan: Scan,
    pieces: Iterable[Tensor],
    sample_rate: int,
    path: Path,
    title: str,
    start: float = 0,
    true: Sequence[Event] = (),
) -> None:
    """A track for each label, or the likeliest ten. Found events are shaded, true ones barred."""
    known = {e.label for e in true if e.offset > start and e.onset < start + scan.duration}
    known |= {event.label for event in scan.events()}
    merits = scan.tracks.amax(0) + 1e3 * torch.tensor([label in known for label in scan.labels])
    shown = merits.argsort(descending=True)[:_TRACKS].sort().values.tolist()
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
