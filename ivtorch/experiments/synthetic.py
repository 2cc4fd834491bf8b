"""A synthetic sound bank: caricatures of Huang's six classes and of five noises.

It lets the recipes run offline. Every source draws its own pitch, pace and timbre, so that there
is something to generalise over. Figures on it say nothing about real sound.
"""

from collections.abc import Callable

import numpy as np
import torch

from ivtorch.experiments.bank import Bank, Sound


class _Synthesiser:
    """Makes one sound of a given duration."""

    def __init__(self, seconds: float, rate: int, rng: np.random.Generator) -> None:
        self.time = np.arange(round(seconds * rate)) / rate
        self.hertz = np.fft.rfftfreq(len(self.time), 1 / rate)
        self.rate, self.rng = rate, rng

    def between(self, low: float, high: float) -> float:
        return float(np.exp(self.rng.uniform(np.log(low), np.log(high))))

    def filtered(self, signal: np.ndarray, gain: np.ndarray) -> np.ndarray:
        signal = np.fft.irfft(np.fft.rfft(signal) * gain, len(signal))
        return signal / (signal.std() + 1e-12)

    def resonances(self, signal: np.ndarray, *centres: float, width: float = 0.25) -> np.ndarray:
        gains = [1 / (1 + ((self.hertz - hz) / (width * hz)) ** 2) for hz in centres]
        return self.filtered(signal, np.sum(gains, 0))

    def white(self) -> np.ndarray:
        return self.rng.standard_normal(len(self.time))

    def coloured(self, slope: float) -> np.ndarray:
        return self.filtered(self.white(), (self.hertz + 60) ** -slope)

    def drift(self, hz: float) -> np.ndarray:
        return self.filtered(self.white(), np.exp(-((self.hertz / hz) ** 2)) * (self.hertz > 0))

    def beat(self, hz: float) -> np.ndarray:
        """Counts beats at a slightly unsteady pace; the fraction is the place within one."""
        return np.cumsum(hz * (1 + 0.1 * self.drift(2))) / self.rate + self.rng.random()

    def tone(self, pitch: np.ndarray, partials: int, decay: float = 1.0) -> np.ndarray:
        phase = (2 * np.pi * np.cumsum(pitch) / self.rate).astype(np.float32)
        orders = np.arange(1, partials + 1, dtype=np.float32)[:, None]
        audible = orders * pitch < self.rate / 2
        return (np.sin(orders * phase) * audible * orders**-decay).sum(0)

    def applause(self) -> np.ndarray:
        claps = self.rng.random(len(self.time)) < self.between(6, 120) / self.rate
        ring = np.exp(-self.time[: self.rate // 10] / self.between(0.004, 0.015))
        envelope = self.filtered(claps * self.rng.random(len(claps)), np.fft.rfft(ring, len(claps)))
        return self.resonances(envelope * self.white(), self.between(800, 2500), width=0.7)

    def bird(self) -> np.ndarray:
        place = self.beat(self.between(2, 12)) % 1
        pitch = self.between(1200, 3500) * (1 + self.rng.uniform(-0.4, 0.6) * place)
        return self.tone(pitch, 2, 2.5) * np.sin(np.pi * place) ** 6

    def dog(self) -> np.ndarray:
        bark = np.sin(np.pi * np.minimum(self.beat(self.between(1.5, 4)) % 1 * 2.5, 1))
        voice = self.tone(self.between(200, 700) * (0.7 + 0.3 * bark), 8) + 0.4 * self.white()
        return self.resonances(voice * bark**2, self.between(450, 1000), self.between(1200, 2000))

    def music(self) -> np.ndarray:
        beat, key = self.beat(self.between(2, 6)), self.between(130, 500)
        steps = self.rng.choice([0, 2, 4, 7, 9, 12, 14], (3, int(beat[-1]) + 1))
        decay = self.between(0.8, 2)
        voices = [self.tone(key * 2 ** (notes[beat.astype(int)] / 12), 6, decay) for notes in steps]
        return np.sum(voices, 0) * np.exp(-self.between(0.5, 4) * (beat % 1))

    def saw(self) -> np.ndarray:
        motor = self.tone(self.between(70, 220) * (1 + 0.06 * self.drift(2)), 24, 0.4)
        strokes = np.abs(np.sin(np.pi * self.beat(self.between(2, 5)))) * self.white()
        share = self.rng.random()
        return self.resonances(share * motor + strokes, self.between(900, 3500), width=0.6)

    def speech(self) -> np.ndarray:
        beat = self.beat(self.between(3, 5.5))
        voice = self.tone(self.between(90, 260) * (1 + 0.1 * self.drift(3)), 24, 0.8)
        vowels = [
            self.resonances(voice, self.between(280, 800), self.between(900, 2300), 2700, width=0.1)
            for _ in range(3)
        ]
        spoken = np.choose(beat.astype(int) % 3, vowels) * np.sin(np.pi * (beat % 1))
        return spoken + 0.3 * self.resonances(self.white(), 4000) * (beat % 2 < 0.25)

    def babble(self) -> np.ndarray:
        talker = self.speech()
        shifts = self.rng.integers(len(talker), size=8)
        return np.sum([np.roll(talker, shift) for shift in shifts], 0) + self.coloured(0.7)

    def engine(self) -> np.ndarray:
        pitch = self.between(30, 120) * (1 + 0.02 * self.drift(1))
        return self.tone(pitch, 12) + self.coloured(self.between(0.6, 1.2))

    def rain(self) -> np.ndarray:
        return self.coloured(self.between(0.1, 0.5)) + self.between(0.1, 0.6) * self.applause()

    def train(self) -> np.ndarray:
        clatter = np.exp(-8 * (self.beat(self.between(1, 4)) % 1))
        return self.coloured(self.between(0.5, 1)) * (1 + 2 * clatter)

    def wind(self) -> np.ndarray:
        gusts = np.exp(0.5 * self.drift(1))
        return self.resonances(self.white(), self.between(200, 900)) * gusts + self.coloured(0.8)


def synthetic_bank(sample_rate: int = 16000, sources: int = 24, seed: int = 0) -> Bank:
    """`sources` sounds of each class, and a third as many, but at least two, of each noise."""
    rng = np.random.default_rng(seed)

    def make(kinds: list[Callable[..., np.ndarray]], count: int, seconds: float) -> list[Sound]:
        return [
            Sound(
                torch.from_numpy(kind(_Synthesiser(seconds, sample_rate, rng))).float(),
                kind.__name__,
                f"synthetic-{kind.__name__}-{index}",
            )
            for kind in kinds
            for index in range(count)
        ]

    s = _Synthesiser
    events = make([s.applause, s.bird, s.dog, s.music, s.saw, s.speech], sources, 2)
    noises = make([s.babble, s.engine, s.rain, s.train, s.wind], max(2, sources // 3), 8)
    return Bank(events, noises, sample_rate)
