"""Variations of training clips, and steady noise to stand for "no event".

The work is done in NumPy, whose FFT is the quicker when every call has another size.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from scipy import fft
from torch import Tensor

from ivtorch.config import USUAL_RATE, AugmentationConfig
from ivtorch.data.clips import Clips
from ivtorch.data.textures import at_level, fast_size, stretched
from ivtorch.runtime.waveforms import Deferred, loaded

# FFT sizes are multiples of this, which keeps them fast whatever the clip's length and speed.
_FFT_STEPS = 32
_NOISES, _NARROW_NOISES, _COPIES = 64, 12, 120


def augment(
    clips: Clips, index: int, config: AugmentationConfig, key: Sequence[int]
) -> tuple[Deferred, Tensor]:
    """A variation of one clip, which the key determines, and its targets."""
    rng = np.random.default_rng([*key, 1])
    parts = [index, int(rng.integers(len(clips)))] if rng.random() < config.sums else [index]

    def make(rng: np.random.Generator) -> np.ndarray:
        samples, *added = (_vary(_samples(clips, part), config, rng) for part in parts)
        for other in added:
            other = at_level(other, rng.normal(0, config.gain_db))
            samples = _overlay(at_level(samples), other, rng)
        return samples

    length = max(len(clips.waveforms[part]) for part in parts)
    return _deferred(length, make, [*key, 2]), clips.targets[parts].amax(0)


def noise_clip(length: int, rate: int, key: Sequence[int]) -> Deferred:
    """Steady noise, which the key determines."""
    return _deferred(length, partial(_steady_noise, length, rate), [*key, 6])


def background_clips(clips: Clips, seconds: float, seed: int) -> Clips:
    """Unlabelled steady noise and silence, and training clips that sound somewhere in the like.

    Without them a model has never heard nothing, and finds one of its classes in any hiss. Other
    copies lose their upper band, as a file at a lower sample rate does.
    """
    rate, size = clips.sample_rate, round(seconds * clips.sample_rate)

    def noise(length: int, narrow: bool, rng: np.random.Generator) -> np.ndarray:
        samples = _steady_noise(length, rate, rng)
        return lower_band(samples, rng) if narrow else samples

    def in_noise(index: int, length: int, rng: np.random.Generator) -> np.ndarray:
        around = at_level(_steady_noise(length, rate, rng), rng.uniform(-50, -10))
        return _overlay(around, at_level(_samples(clips, index)), rng)

    def narrowed(index: int, rng: np.random.Generator) -> np.ndarray:
        return lower_band(_samples(clips, index), rng)

    rng = np.random.default_rng(seed)
    lengths = rng.integers(size // 5, size + 1, _NOISES).tolist()
    plans = [(n, partial(noise, n, place < _NARROW_NOISES)) for place, n in enumerate(lengths)]
    noisy, narrow = (rng.permutation(len(clips))[:_COPIES].tolist() for _ in range(2))
    # Above the usual rate, the upper band is where the sounds are.
    narrow = narrow if rate <= USUAL_RATE else []
    for index in noisy:
        length = max(size, len(clips.waveforms[index]) + size // 5)
        plans.append((length, partial(in_noise, index, length)))
    plans += [(len(clips.waveforms[index]), partial(narrowed, index)) for index in narrow]
    silences = [torch.zeros(size), torch.zeros(size // 5)] * 3
    made = [_deferred(*plan, [seed, number, 3]) for number, plan in enumerate(plans)]
    unlabelled = torch.zeros(len(silences) + _NOISES, len(clips.labels))
    targets = torch.cat([unlabelled, clips.targets[noisy + narrow]])
    return Clips([*silences, *made], targets, clips.labels, rate)


def _deferred(
    length: int, make: Callable[[np.random.Generator], np.ndarray], key: list[int]
) -> Deferred:
    def load() -> Tensor:
        return torch.from_numpy(make(np.random.default_rng(key)).astype(np.float32, copy=False))

    return Deferred(length, load)


def _samples(clips: Clips, index: int) -> np.ndarray:
    return loaded(clips.waveforms[index]).numpy(force=True)


def _vary(samples: np.ndarray, config: AugmentationConfig, rng: np.random.Generator) -> np.ndarray:
    if config.speed or config.gain_db:
        samples = recoloured(samples, config.speed, config.gain_db, rng)
    return np.roll(samples, rng.integers(len(samples))) if config.shift else samples


def recoloured(
    samples: np.ndarray, speed: float, gain_db: float, rng: np.random.Generator
) -> np.ndarray:
    """Faster or slower by up to the share `speed`, and through a random frequency response."""
    unit = fast_size(len(samples) // _FFT_STEPS + 1)
    reach = round(speed * _FFT_STEPS)
    steps = _FFT_STEPS + int(rng.integers(-reach, reach + 1))
    spectrum = fft.rfft(samples, _FFT_STEPS * unit)
    spectrum *= _random_response(len(spectrum), gain_db, rng)
    return fft.irfft(spectrum, steps * unit)[: max(1, len(samples) * steps // _FFT_STEPS)]


def lower_band(samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Without about the top half or third of the spectrum."""
    spectrum = fft.rfft(samples, 2 * fast_size(len(samples) // 2 + 1))
    spectrum[round(len(spectrum) * rng.choice([0.47, 0.5, 0.5, 0.67])) :] = 0
    return fft.irfft(spectrum)[: len(samples)]


def _random_response(bins: int, spread_db: float, rng: np.random.Generator) -> np.ndarray:
    """A smooth gain over frequency, like another microphone's."""
    orders, knots = np.arange(1, 5)[:, None], np.linspace(0, 1, 128)
    ripples = np.cos(np.pi * orders * knots**0.5) / orders**0.5
    gains = 10 ** (rng.normal(0, spread_db, 4) @ ripples / 20)
    return stretched(gains, bins)


def _steady_noise(size: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """From blue to brown, at times with mains hum."""
    full = 2 * fast_size(size // 2 + 1)
    slope = rng.choice([-0.25, 0, 0, 0.25, 0.5, 0.75, 1])
    spectrum = fft.rfft(rng.standard_normal(full, np.float32))
    spectrum *= (np.fft.rfftfreq(full, 1 / rate) + 10 ** rng.uniform(0, 2)) ** -slope
    spectrum *= _random_response(len(spectrum), float(rng.choice([0, 3, 6])), rng)
    noise = at_level(fft.irfft(spectrum)[:size])
    if rng.random() < 0.2:
        phase = 2 * np.pi * rng.choice([50, 60]) * np.arange(size) / rate
        for order in range(1, 5):
            noise += at_level(np.sin(order * phase), rng.uniform(-13, 27)) / order**2
    return noise


def _overlay(one: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The shorter lies wholly inside the longer, so that no labelled sound is cut away."""
    shorter, longer = sorted((one, other), key=len)
    start = int(rng.integers(len(longer) - len(shorter) + 1))
    return longer + np.pad(shorter, (start, len(longer) - len(shorter) - start))
