"""Other sounds, for a label that every clip has."""

from dataclasses import replace

import numpy as np
import torch

from ivtorch.data.backgrounds import Backgrounds
from ivtorch.data.clips import Clips, Event
from ivtorch.data.layers import Layers
from ivtorch.data.textures import at_level

_COUNT, _SOURCE_SECONDS = 192, 600


def counterexamples(clips: Clips, seed: int) -> Clips:
    """Clips without labels: strangers and backgrounds as in scenes, about as long as the clips.

    A head that has heard only one class and steady noise takes any other sound for that class.
    """
    some = clips.at_most(_SOURCE_SECONDS, seed)
    whole = [[Event(0, float(seconds), clips.labels[0])] for seconds in some.seconds]
    sounds, rng = (
        Backgrounds(Layers(replace(some, events=whole)), [seed, 2]),
        np.random.default_rng(seed),
    )
    waveforms = []
    for number, seconds in enumerate(rng.choice(some.seconds.clip(0.2, 10), _COUNT)):
        samples = sounds.background(2 * round(seconds * clips.sample_rate / 2), rng)
        if number % 2:
            stranger = sounds.stranger(rng)[: len(samples)]
            samples, start = (
                at_level(samples, rng.uniform(-50, -10)),
                rng.integers(len(samples) - len(stranger) + 1),
            )
            samples[start : start + len(stranger)] += stranger
        waveforms.append(torch.from_numpy(at_level(samples, -26).astype(np.float32)))
    return Clips(waveforms, torch.zeros(_COUNT, len(clips.labels)), clips.labels, clips.sample_rate)
