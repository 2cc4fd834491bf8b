"""Where in the spectrum a clip's sound lies, and where its recording ends."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

SECONDS = 15
"""So much of a clip is measured."""

# So many clips in all are measured, within these bounds for each label.
_CLIPS, _LEAST_CLIPS, _MOST_CLIPS = 450, 3, 15
_BAND_HZ, _FRAME = 500, 0.016
# A ratio of powers that makes a band stand out from others, or from its own usual level.
_CLEARLY = 10.0
# A band is compared with those down to an eighth of its frequency: wind hides no bat.
_REACH = 8
# A recording ends where the power falls by this ratio for good, and at a telephone's band at least.
_CLIFF, _LEAST_LIMIT = 1000.0, 4000


class Band(NamedTuple):
    """Of a clip, or of most clips of a label, in hertz."""

    sound: float
    """The top of the band in which its sound is concentrated; zero for a broadband one."""
    limit: float
    """Half of the rate at which it was recorded, whatever rate it is stored at."""

    @staticmethod
    def of(samples: np.ndarray, rate: int) -> "Band | None":
        """None for digital silence."""
        power = _band_powers(samples[: SECONDS * rate], rate)
        if not power.size:
            return None
        peaks = power.max(0)
        # Calls stand out from their own pauses; an insect's steady song, from all other bands.
        calls = np.where(peaks > _CLEARLY * np.median(power, 0), peaks, 0)
        holding = _concentrated(calls) | (_concentrated(peaks) & (_CLEARLY * peaks > peaks.max()))
        sound = _BAND_HZ * int(np.flatnonzero(holding).max(initial=-1) + 1)
        return Band(sound, min(rate / 2, _BAND_HZ * _cliff(power.mean(0))))


def sample_each[Item](clips: Mapping[str, Sequence[Item]]) -> dict[str, list[Item]]:
    """The clips to measure of each label, spread evenly over its own."""
    most = min(_MOST_CLIPS, max(_LEAST_CLIPS, _CLIPS // max(1, len(clips))))
    counts = {label: min(most, len(clips[label])) for label in sorted(clips)}
    return {
        label: [clips[label][(2 * n + 1) * len(clips[label]) // (2 * count)] for n in range(count)]
        for label, count in counts.items()
    }


def of_most(bands: Mapping[str, Iterable[Band | None]]) -> dict[str, Band]:
    """Each label's medians, so that one odd clip decides nothing."""
    return {
        label: Band(*np.sort(known, 0)[len(known) // 2].tolist())
        for label, some in bands.items()
        if (known := [band for band in some if band])
    }


def _band_powers(samples: np.ndarray, rate: int) -> np.ndarray:
    """`(frames, bands)`, without frames of digital silence."""
    size, bins = round(_FRAME * rate), round(_FRAME * _BAND_HZ)
    frames = sliding_window_view(np.pad(samples, (0, max(0, size - len(samples)))), size)
    frames = frames[:: size // 2]
    spectra = np.fft.rfft(frames[frames.any(1)] * np.blackman(size).astype(np.float32))
    bands = spectra.shape[1] // bins
    return np.square(np.abs(spectra[:, : bands * bins])).reshape(len(spectra), bands, bins).sum(2)


def _concentrated(power: np.ndarray) -> np.ndarray:
    """The bands that rise above most below them, and are more than a faint overtone."""
    return np.array(
        [
            own > _CLEARLY * np.median(power[: max(1, band)])
            and _CLEARLY * own > power[(band + 1) // _REACH :].max()
            for band, own in enumerate(power)
        ]
    )


def _cliff(power: np.ndarray) -> float:
    """The number of bands below a resampler's edge, or infinity."""
    highest_above = np.maximum.accumulate(power[::-1])[::-1]
    for band in range(_LEAST_LIMIT // _BAND_HZ, len(power) - 1):
        # An edge cuts off a spectrum that was there, where a tone's flank only falls back.
        if power[1 : band - 1].min() > _CLIFF * highest_above[band + 1]:
            return band
    return np.inf
