"""Scenes: the user's sounds, laid into backgrounds at known times.

A detector has to be trained on what it will hear: sounds that begin and end anywhere, overlap,
and lie among others of no class. The work is done in NumPy.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivtorch.config import USUAL_RATE
from ivtorch.data.augmentation import lower_band
from ivtorch.data.backgrounds import Backgrounds
from ivtorch.data.clips import Clips, Event
from ivtorch.data.layers import Layer, Layers, shifted
from ivtorch.data.textures import at_level

_EVENT_COUNT_CHANCES = (0.08, 0.44, 0.48)
# Decibels over the background: of most sounds, of the few very clean ones, of a clip that is
# heard as it was recorded, and of strangers.
_USUAL, _CLEAN, _WHOLE, _STRANGERS = (0, 20), (20, 60), (5, 45), (0, 20)
_CLEAN_CHANCE, _STRANGER_CHANCE, _NARROW_CHANCE = 0.15, 0.2, 0.06
# The chance that a clip of two seconds or more fills the scene: a sparse one, and any other.
_WHOLE_SPARSE_CHANCE, _WHOLE_CHANCE = 0.4, 0.1
_LEVEL_SPREAD = 3.0
# A brief class would have few blocks to learn from, so it sounds again until it has had enough
# seconds, which are drawn from this range.
_MOST_REPEATS, _ENOUGH = 3, (0.0, 2.5)
_RECORDING_SECONDS = 20
# Sounds of a class that follow within this many blocks are told apart by a notch as wide.
_NOTCH_BLOCKS = 2


class Scene(NamedTuple):
    """Mixed audio, and the times of the sounds that were laid into it."""

    waveform: Tensor
    events: list[Event]


class Scenes:
    """Makes any number of scenes. Each depends on the seed and its own key alone.

    Args:
        clips: All with their `events`. Those without any are backgrounds.
        seconds: The length of a scene.
        seed: The seed, which also decides the procedural sounds, so two seeds share none of them.
    """

    def __init__(self, clips: Clips, seconds: float, seed: Sequence[int]) -> None:
        self.layers, self.seed = Layers(clips), list(seed)
        self.backgrounds = Backgrounds(self.layers, seed)
        self.rate, self.size = clips.sample_rate, round(seconds * clips.sample_rate)

    def make(self, key: Sequence[int]) -> Scene:
        """Up to two classes and two strangers, which may overlap and run over the edges."""
        rng, layers = self._generator(key), self.layers
        mix = _Mix(self.backgrounds.background(self.size, rng), self.rate)
        level = 0.0
        for number in range(rng.choice(3, p=_EVENT_COUNT_CHANCES)):
            clip, event = layers.draw(rng)
            chance = _WHOLE_SPARSE_CHANCE if layers.is_sparse(clip) else _WHOLE_CHANCE
            if number == 0 and layers.seconds[clip] >= 2 and rng.random() < chance:
                level = rng.uniform(*_WHOLE)
                mix.add(layers.whole(clip, event, self.size, rng), 0, level)
                continue
            if number == 0:
                level = rng.uniform(*(_CLEAN if rng.random() < _CLEAN_CHANCE else _USUAL))
            # Sounds lie near each other in level, so that one seldom hides another entirely.
            seconds = 0.0
            for _ in range(_MOST_REPEATS):
                layer = layers.excerpt(clip, event, self.size / self.rate, rng)
                spread = rng.normal(0, _LEVEL_SPREAD)
                mix.add(layer, self._anywhere(layer, rng), max(_USUAL[0], level + spread))
                if (seconds := seconds + len(layer.samples) / self.rate) > rng.uniform(*_ENOUGH):
                    break
                clip, event = layers.draw(rng, event.label)
        for _ in range(rng.binomial(2, _STRANGER_CHANCE)):
            layer = Layer(self.backgrounds.stranger(rng), [])
            mix.add(
                layer, self._anywhere(layer, rng), rng.uniform(*_STRANGERS) + max(0, level - 20)
            )
        if rng.random() < _NARROW_CHANCE and self.rate <= USUAL_RATE:
            mix.samples = lower_band(mix.samples, rng)
        return mix.scene()

    def recording(self, key: Sequence[int]) -> Scene:
        """A longer scene, as `detect` meets them: one sound or stranger after another."""
        rng, size = self._generator(key), _RECORDING_SECONDS * self.rate
        mix = _Mix(self.backgrounds.background(size, rng), self.rate)
        onset = round(rng.uniform(0.5, 5) * self.rate)
        while onset < size - 2 * self.rate:
            if rng.random() < _STRANGER_CHANCE:
                layer = Layer(self.backgrounds.stranger(rng), [])
            else:
                layer = self.layers.excerpt(*self.layers.draw(rng), 5.0, rng)
            mix.add(layer, onset, rng.uniform(0, 15))
            onset += len(layer.samples) + round(rng.uniform(1, 4) * self.rate)
        return mix.scene()

    def background(self, key: Sequence[int]) -> Tensor:
        """Without any sound of a class."""
        return _Mix(
            self.backgrounds.background(self.size, self._generator(key)), self.rate
        ).scene()[0]

    def _generator(self, key: Sequence[int]) -> np.random.Generator:
        return np.random.default_rng([*self.seed, *key, 5])

    def _anywhere(self, layer: Layer, rng: np.random.Generator) -> int:
        """An onset that leaves at most a third of the layer over an edge."""
        over = len(layer.samples) // 3
        return int(rng.integers(-over, max(1 - over, self.size - len(layer.samples) + over)))


class _Mix:
    def __init__(self, background: np.ndarray, rate: int) -> None:
        self.samples, self.rate = background, rate
        self.events: list[Event] = []

    def add(self, layer: Layer, onset: int, decibels: float) -> None:
        part = layer.samples[max(0, -onset) : len(self.samples) - onset]
        self.samples[max(0, onset) :][: len(part)] += part * np.float32(10 ** (decibels / 20))
        self.events += shifted(layer.events, onset / self.rate, len(self.samples) / self.rate)

    def scene(self) -> Scene:
        return Scene(torch.from_numpy(at_level(self.samples, -26).astype(np.float32)), self.events)


def block_targets(
    events: Sequence[Event], labels: Sequence[str], blocks: int, block: float
) -> Tensor:
    """The share of each block that each class sounds in: `(T, K)`."""
    targets, starts = np.zeros((blocks, len(labels)), np.float32), np.arange(blocks)

    def shares(onset: float, offset: float) -> np.ndarray:
        return (np.minimum(offset / block, starts + 1) - np.maximum(onset / block, starts)).clip(0)

    for label in {event.label for event in events}:
        own = sorted(event for event in events if event.label == label)
        track = np.sum([shares(event.onset, event.offset) for event in own], 0).clip(max=1)
        for earlier, later in pairwise(own):
            if -0.02 < later.onset - earlier.offset < _NOTCH_BLOCKS * block:
                # A brief sound keeps at least its first half.
                notch = min(_NOTCH_BLOCKS * block, (later.onset - earlier.onset) / 2)
                track = np.minimum(track, 1 - shares(later.onset - notch, later.onset))
        targets[:, labels.index(label)] = track
    return torch.from_numpy(targets)
