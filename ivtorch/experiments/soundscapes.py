"""Long test recordings: real sounds at known times, in real ambiences.

They share no code with the training scenes but the measure of loudness, and nothing in them is
varied in speed or colour.
"""

from collections.abc import Sequence

import numpy as np
import torch

from ivtorch.data.activity import STEP, loudness, runs
from ivtorch.data.clips import Event
from ivtorch.data.textures import at_level
from ivtorch.experiments.bank import Bank, Sound
from ivtorch.experiments.detection import Recording
from ivtorch.runtime.errors import require

_SECONDS, _SUSTAINED_SECONDS, _LEAD_SECONDS = 30, 60, 15
_SHORTEST, _LONGEST = 0.3, 5.0
# A sound lasts while it is within this many decibels of its peak, but for pauses under 0.3 s.
_RANGE_DB, _PAUSE = 20, 0.3
_CROSS_FADE, _FADE = 0.25, 0.005


class Soundscapes:
    """Makes recordings from a bank, whose noises are the ambiences."""

    def __init__(self, bank: Bank, seed: int) -> None:
        self.rate, self.rng = bank.sample_rate, np.random.default_rng([seed, 6])
        self.sounds: dict[str, list[np.ndarray]] = {label: [] for label in bank.labels}
        for sound in bank.events:
            self.sounds[sound.label] += self._longest_run(sound)
        for label, sounds in self.sounds.items():
            require(sounds, f"class {label!r} has no test sound of {_SHORTEST} s or more")
        takes: dict[tuple[str, str], list[np.ndarray]] = {}
        for sound in bank.noises:
            # Many clips are padded with silence, which is no part of the ambience.
            samples = sound.waveform.numpy()
            first, *_, end = runs(loudness(samples, self.rate) > -60).ravel() * STEP * self.rate
            samples = samples[round(first) : round(end)]
            if len(samples) > 4 * _CROSS_FADE * self.rate:
                takes.setdefault((sound.label, sound.source), []).append(samples)
        require(takes, "no ambience lasts more than a second")
        self.ambiences = [(kind, some) for (kind, _), some in takes.items()]

    def ambiences_alone(self) -> list[Recording]:
        return [self._mix(number, _SECONDS, []) for number in range(len(self.ambiences))]

    def with_events(self) -> list[Recording]:
        """Each ambience with sounds of 0.3 to 5 s, at 0 to 15 dB, 1 to 5 s apart."""
        recordings, labels = [], list(self.sounds)
        for number in range(len(self.ambiences)):
            placed, onset = [], self.rng.uniform(1, 5)
            while onset < _SECONDS - _LONGEST:
                samples = self._sound(label := labels[self.rng.integers(len(labels))])
                placed.append((label, samples, onset, self.rng.uniform(0, 15)))
                onset += len(samples) / self.rate + self.rng.uniform(1, 5)
            recordings.append(self._mix(number, _SECONDS, placed))
        return recordings

    def sustained(self, label: str) -> Recording:
        """A minute of one class's sounds, end to end, 14 dB over an ambience."""
        sounds, size = self.sounds[label], _SUSTAINED_SECONDS * self.rate
        joined: list[np.ndarray] = []
        while sum(map(len, joined)) < size:
            joined.append(at_level(sounds[self.rng.integers(len(sounds))]))
        placed = [(label, np.concatenate(joined)[:size], _LEAD_SECONDS, 14.0)]
        return self._mix(self._any_ambience(), _SUSTAINED_SECONDS + 2 * _LEAD_SECONDS, placed)

    def pair(self, labels: Sequence[str], pause: float) -> Recording:
        """Two sounds at 10 dB, one after the other; a negative pause makes them overlap."""
        first, second = map(self._sound, labels)
        onset = max(5.0, 5 + len(first) / self.rate + pause)
        placed = [(labels[0], first, 5.0, 10.0), (labels[1], second, onset, 10.0)]
        return self._mix(self._any_ambience(), 20, placed)

    def _any_ambience(self) -> int:
        return int(self.rng.integers(len(self.ambiences)))

    def _longest_run(self, sound: Sound) -> list[np.ndarray]:
        samples = sound.waveform.numpy()
        found = runs(loudness(samples, self.rate) > -_RANGE_DB, _PAUSE / STEP) * STEP
        onset, offset = max(found, key=lambda run: run[1] - run[0])
        part = samples[round(onset * self.rate) : round(offset * self.rate)]
        return [part] if len(part) >= _SHORTEST * self.rate else []

    def _sound(self, label: str) -> np.ndarray:
        """Half are cut short, and then trimmed to their sound again."""
        samples = self.sounds[label][self.rng.integers(len(self.sounds[label]))]
        longest = _LONGEST if self.rng.random() < 0.5 else self.rng.uniform(1, _LONGEST)
        samples = samples[: round(longest * self.rate)]
        end = runs(loudness(samples, self.rate) > -_RANGE_DB)[-1, 1] * STEP
        return samples[: round(max(end, _SHORTEST) * self.rate)]

    def _ambience(self, takes: list[np.ndarray], size: int) -> np.ndarray:
        """One source's takes, in random order, cross-faded at equal power."""
        fade = round(_CROSS_FADE * self.rate)
        rise = np.sin(np.linspace(0, np.pi / 2, fade, dtype=np.float32))
        samples = takes[self.rng.integers(len(takes))]
        while len(samples) < size:
            take = takes[self.rng.integers(len(takes))]
            take = take[self.rng.integers(len(take) // 3) :]
            seam = samples[-fade:] * rise[::-1] + take[:fade] * rise
            samples = np.concatenate([samples[:-fade], seam, take[fade:]])
        return at_level(samples[:size])

    def _mix(
        self, ambience: int, seconds: int, placed: Sequence[tuple[str, np.ndarray, float, float]]
    ) -> Recording:
        kind, takes = self.ambiences[ambience]
        mixture, events = self._ambience(takes, seconds * self.rate), []
        for label, samples, onset, snr in placed:
            steps = np.arange(len(samples))
            fades = np.minimum(1, np.minimum(steps, steps[::-1]) / (_FADE * self.rate))
            mixture[round(onset * self.rate) :][: len(samples)] += at_level(samples, snr) * fades
            events.append(Event(onset, onset + len(samples) / self.rate, label))
        return Recording(torch.from_numpy(0.9 * mixture / np.abs(mixture).max()), events, kind)
