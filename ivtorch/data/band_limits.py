"""Training clips whose band limits say nothing of their labels.

Narrow copies of the other labels are not enough: a model would still learn that whatever has an
upper band is not the label that was recorded without one.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ivtorch.data.bands import Band, of_most, sample_each
from ivtorch.data.clips import Clips
from ivtorch.data.textures import fast_size
from ivtorch.runtime import ranks
from ivtorch.runtime.progress import note, track
from ivtorch.runtime.waveforms import Deferred, Waveform, load_ahead, loaded

# One limit is narrower than another if it is below this share of it.
_NARROWER = 0.8
# A resampler leaves the band untouched up to this share of its limit.
_FLAT = 0.92
# Decibels by which a band that is made up changes from its lower edge to its upper.
_SLOPES = (-25.0, 3.0)


def share_band_limits(clips: Clips, seed: int) -> Clips:
    """If labels differ in their limits, each clip takes that of another, drawn at random.

    A clip is cut down to it, unless its sound lies higher, or is continued up to it.
    """
    columns = zip(clips.labels, clips.targets.numpy().T, strict=True)
    holders = {label: np.flatnonzero(column).tolist() for label, column in columns}
    samples = sample_each(holders)
    measured = _measure(clips, {index for some in samples.values() for index in some})
    bands = of_most({label: map(measured.get, some) for label, some in samples.items()})
    by_limit = sorted((band.limit, label) for label, band in bands.items())
    if not bands or by_limit[0][0] >= _NARROWER * by_limit[-1][0]:
        return clips
    least, narrow = by_limit[0]
    note(f"The recordings of {narrow!r} end at {least / 1000:g} kHz: all labels share their limits")
    measured |= _measure(clips, set(range(len(clips))) - set(measured))
    sounds = np.zeros(len(clips))
    for label, band in bands.items():
        sounds[holders[label]] = np.maximum(sounds[holders[label]], band.sound)
    rng, waveforms = np.random.default_rng([seed, 6]), list(clips.waveforms)
    own = {index: band for index, band in sorted(measured.items()) if band}
    for (index, band), other in zip(own.items(), rng.permutation(list(own)), strict=True):
        limit, slope = own[other].limit, rng.uniform(*_SLOPES)
        lower = max(sounds[index], band.sound) <= limit < _NARROWER * band.limit
        if lower or band.limit < _NARROWER * limit:
            shares = 2 * band.limit / clips.sample_rate, 2 * limit / clips.sample_rate
            waveforms[index] = _changed(waveforms[index], *shares, slope)
    return replace(clips, waveforms=waveforms)


def _measure(clips: Clips, indices: set[int]) -> dict[int, Band | None]:
    def measure(mine: list[int]) -> list[Band | None]:
        audio = load_ahead([clips.waveforms[index]] for index in track(mine, "Band limits"))
        return [Band.of(samples.numpy(force=True), clips.sample_rate) for (samples,) in audio]

    order = sorted(indices)
    return dict(zip(order, ranks.shared_list(measure, order), strict=True))


def _changed(waveform: Waveform, *change: float) -> Waveform:
    load = partial(_with_limit, waveform, *change)
    if isinstance(waveform, Deferred):
        return Deferred(len(waveform), load)
    return load()


def _with_limit(waveform: Waveform, old: float, new: float, slope: float) -> Tensor:
    """The limits are shares of the whole band."""
    samples = loaded(waveform).numpy(force=True)
    spectrum = np.fft.rfft(samples, 2 * fast_size(len(samples) // 2 + 64))
    edge, end = round(_FLAT * old * len(spectrum)), round(new * len(spectrum))
    if new > old:
        # Copies of the top octave, levelled, rise and fall with the sound as a real band would.
        octave = spectrum[edge // 2 : edge]
        bins = np.arange(-len(octave), 0)
        tilt = np.polyfit(bins, np.log(np.abs(octave) + 1e-20), 1)[0]
        gains = 10 ** (np.linspace(0, slope, end - edge) / 20)
        spectrum[edge:end] = np.resize(octave * np.exp(-tilt * bins), end - edge) * gains
    spectrum[end:] = 0
    return torch.from_numpy(np.fft.irfft(spectrum)[: len(samples)].astype(np.float32))
