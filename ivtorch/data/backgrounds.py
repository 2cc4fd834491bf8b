"""What a scene holds beside the user's sounds: its background, and strangers of no class."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from ivtorch.data.augmentation import recoloured
from ivtorch.data.layers import COLOUR_DB, SPEED, Layers, faded
from ivtorch.data.textures import Synthesiser, at_level, fast_size, log_uniform, stretched

# Textures last this many seconds. They are kept once made, up to so many samples in all.
_TEXTURE_SECONDS, _TEXTURE_SAMPLES = 4, 2**26
_MUTATION_CHANCE = 0.5
# The chance that a sound is the user's own, once there are so many seconds of those.
_RECORDED_CHANCE, _AMPLE_SECONDS = 0.5, 120
# A pause in a labelled clip is background if it lasts so long, clear of the events by the margin.
_LEAST_PAUSE, _MARGIN = 1.5, 0.3


class Backgrounds:
    """Draws on the clips without labels, the pauses in the others, and procedural sounds."""

    def __init__(self, layers: Layers, seed: Sequence[int]) -> None:
        self.layers, self.rate, self.seed = layers, layers.rate, list(seed)
        self._recorded = [
            (n, *pause) for n in range(len(layers.events)) for pause in self._pauses(n)
        ]
        weights = np.array([min(end - start, 10) for _, start, end in self._recorded])
        self._ends = weights.cumsum()
        self._recorded_chance = _RECORDED_CHANCE * min(1, weights.sum() / _AMPLE_SECONDS)
        self._texture_size = fast_size(_TEXTURE_SECONDS * self.rate)
        self._texture = cache(self._new_texture)

    def background(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """One to three gusting sounds, with a mean square of one; or, rarely, digital silence."""
        if rng.random() < 0.02:
            clicks = rng.random(size) < rng.choice([0, log_uniform(rng, 1e-4, 0.5)])
            return (clicks + rng.choice([0, 300])).astype(np.float32) * np.float32(1e-3)
        mixture = np.zeros(size, np.float32)
        for number in range(rng.choice([1, 2, 3], p=[0.45, 0.4, 0.15])):
            knots = 2 + round(log_uniform(rng, 0.1, 4.5) * size / self.rate)
            gusts = rng.normal(-5 * bool(number), log_uniform(rng, 0.3, 7), knots)
            mixture += self._sound(size, 0.1, rng) * stretched(10 ** (gusts / 20), size)
        return at_level(mixture)

    def stranger(self, rng: np.random.Generator) -> np.ndarray:
        """Without strangers, a detector learns that whatever begins is one of its classes."""
        size = 2 * fast_size(round(log_uniform(rng, 0.05, 2.5) * self.rate))
        if rng.random() < 0.2:
            samples = Synthesiser(size, self.rate, rng).signal()
        else:
            samples = self._sound(size, 0.3, rng)
        if rng.random() < 0.4:
            knots = 2 + round(log_uniform(rng, 1, 10) * size / self.rate)
            swells = rng.normal(0, rng.uniform(3, 12), knots)
            samples = samples * stretched(10 ** (swells / 20), size)
        return at_level(faded(samples, *(log_uniform(rng, 0.002 * self.rate, size) for _ in "ar")))

    def _sound(self, size: int, imitation_chance: float, rng: np.random.Generator) -> np.ndarray:
        if rng.random() < self._recorded_chance:
            clip, start, end = self._recorded[
                self._ends.searchsorted(rng.random() * self._ends[-1])
            ]
            start = rng.uniform(start, max(start, end - size / self.rate))
            part = self.layers.samples(clip, start, min(end, start + size / self.rate))
            samples = at_level(recoloured(part, SPEED, 1.5 * COLOUR_DB, rng))
        elif rng.random() < imitation_chance:
            synthesiser = Synthesiser(2 * fast_size(min(size // 2, self.rate) + 1), self.rate, rng)
            samples = at_level(synthesiser.imitation(self._any_event(rng)))
        else:
            samples = self._texture(int(rng.integers(_TEXTURE_SAMPLES // self._texture_size)))
        return np.resize(np.roll(samples, rng.integers(len(samples))), size).astype(np.float32)

    def _new_texture(self, number: int) -> np.ndarray:
        rng = np.random.default_rng([*self.seed, number, 4])
        synthesiser = Synthesiser(self._texture_size, self.rate, rng)
        if rng.random() < _MUTATION_CHANCE:
            clip, event = self.layers.draw(rng)
            start = max(0, event.onset - 1)
            return at_level(synthesiser.mutation(self.layers.samples(clip, start, start + 10)))
        return synthesiser.texture()

    def _any_event(self, rng: np.random.Generator) -> np.ndarray:
        clip, (onset, offset, *_) = self.layers.draw(rng)
        return self.layers.samples(clip, onset, min(offset, onset + 2))

    def _pauses(self, clip: int) -> Iterator[tuple[float, float]]:
        events, start = self.layers.events[clip], 0.0
        for onset, offset in [*(e[:2] for e in events), (self.layers.seconds[clip] + _MARGIN, 0)]:
            if onset - _MARGIN - start >= _LEAST_PAUSE * bool(events):
                yield start, onset - _MARGIN
            start = max(start, offset + _MARGIN)
