"""The settings of simulated videos: steady kinds of sound that are heard from start to end.

Videos of one event share the kind of place, and never need to share a recording of it.
"""

import math
from dataclasses import replace
from itertools import combinations
from statistics import fmean

import numpy as np

from ivtorch.experiments.bank import Bank, Sound
from ivtorch.experiments.mixing import Placement, Segment, loud_starts

Setting = tuple[str, ...]
"""The classes of a bank that make up its ambience."""

# Six classes give fifteen pairs, one for each of MED's events.
_FEWEST_CLASSES = 6
_BLOCKS_A_SECOND = 10


def list_settings(bank: Bank, events: int) -> list[Setting]:
    """The steadier half of the classes: each alone if they outnumber the events, or else pairs."""

    def steadiness(label: str) -> float:
        return fmean(_steadiness(x, bank.sample_rate) for x in bank.events if x.label == label)

    count = max(_FEWEST_CLASSES, len(bank.labels) // 2)
    steady = sorted(sorted(bank.labels, key=steadiness)[-count:])
    return list(combinations(steady, 1 if len(steady) > events else 2))


def _steadiness(sound: Sound, rate: int) -> float:
    """The median power of its blocks over their mean power: 1 for a hum, 0 for a knock."""
    blocks = max(1, len(sound.waveform) * _BLOCKS_A_SECOND // rate)
    powers = [x.mean() for x in np.array_split(sound.waveform.square().numpy(), blocks)]
    return float(np.median(powers) / np.mean(powers))


def in_setting(
    video: Segment, setting: Setting, bank: Bank, level_db: float, rng: np.random.Generator
) -> Segment:
    """The video with recordings of each class of the setting, end to end, under its sounds.

    The ambience is `level_db` over the noise. The sounds rise by `10 log₁₀(1 + 10^(level / 10))`,
    so that they stand as far above noise and ambience together as they stood above the noise.
    """
    rise = 10 * math.log10(1 + 10 ** (level_db / 10))
    placed = [replace(sound, gain_db=sound.gain_db + rise) for sound in video.events]
    gain, end = level_db - 10 * math.log10(len(setting)), video.noise.length
    for label in setting:
        recordings, onset = [sound for sound in bank.events if sound.label == label], 0
        while onset < end:
            sound = recordings[rng.integers(len(recordings))]
            length = min(len(sound.waveform), end - onset)
            start = int(rng.choice(loud_starts(sound, length, 0.25)))
            placed.append(Placement(sound, start, length, onset, gain))
            onset += length
    return replace(video, events=tuple(placed))
