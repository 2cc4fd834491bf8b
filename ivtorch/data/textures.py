"""Procedural sounds of no class: weather, water, machines, beeps and knocks.

They stand for all that a detector will hear and its user has not recorded. Every sound draws
its own colour and pace, and a texture loops without a seam.
"""

import numpy as np
from scipy import fft

_COLOUR_KNOTS, _TURBULENT_BANDS = 128, 48


def at_level(samples: np.ndarray, decibels: float = 0.0) -> np.ndarray:
    """With this mean square, relative to one."""
    return samples * float(10 ** (decibels / 20) / (np.sqrt(np.square(samples).mean()) + 1e-9))


def fast_size(least: int) -> int:
    """The next size with no odd factor above 7, at which an FFT is quick."""
    step = 1 << max(0, least.bit_length() - 3)
    return -(-least // step) * step


def log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def stretched(knots: np.ndarray, size: int) -> np.ndarray:
    """The polyline through evenly spaced knots, in `size` samples."""
    step = -(-size // (len(knots) - 1))
    knots, ramp = knots.astype(np.float32), np.arange(step, dtype=np.float32) / step
    return (knots[:-1, None] + np.diff(knots)[:, None] * ramp).ravel()[:size]


class Synthesiser:
    """Makes sounds of `size` samples, an even number."""

    def __init__(self, size: int, rate: int, rng: np.random.Generator) -> None:
        self.size, self.rate, self.rng = size, rate, rng
        self.time = np.arange(size, dtype=np.float32) / rate
        self.hertz = np.fft.rfftfreq(size, 1 / rate).astype(np.float32)

    def texture(self) -> np.ndarray:
        """A lasting sound, with a mean square of one."""
        kinds = [self.noise, self.shower, self.bubbles, self.turbulence, self.drone, self.machine]
        kinds += [self.chorus, self.howl]
        kind = self.rng.choice(len(kinds), p=[0.12, 0.24, 0.16, 0.2, 0.1, 0.1, 0.04, 0.04])
        return at_level(kinds[kind]()).astype(np.float32)

    def signal(self) -> np.ndarray:
        """A sound that begins at once: a beep, a sweep or a struck object."""
        return at_level(self.beep() if self.rng.random() < 0.4 else self.ring()).astype(np.float32)

    def noise(self) -> np.ndarray:
        return fft.irfft(self._white() * self._colour())

    def shower(self) -> np.ndarray:
        """Impacts on a few surfaces, from a slow drip or crackle to heavy rain."""
        pace, spread = self._between(2, 3000), self.rng.uniform(0.3, 1.5)
        surfaces = [
            at_level(self._impacts(self._random_times(pace / 3), spread), self.rng.normal(0, 4))
            for _ in range(self.rng.integers(1, 4))
        ]
        return sum(surfaces) + at_level(self.noise(), self.rng.uniform(-30, 3))

    def bubbles(self) -> np.ndarray:
        """Running water: each bubble rings briefly, and rises in pitch."""
        starts = self._random_times(self._between(2, 200))[:, None]
        steps = np.arange(round(0.08 * self.rate))
        time = (steps / self.rate).astype(np.float32)
        draws = self.rng.standard_normal((3, *starts.shape), np.float32)
        pitch = self._between(200, 2500) * np.exp(self.rng.uniform(0.2, 0.8) * draws[0])
        age = time * np.sqrt(pitch) * self._between(1, 8)
        rise = self._between(0.01, 0.1) * np.abs(draws[1]) * np.minimum(age, 4)
        phase = 2 * np.pi * pitch * time * (1 + rise)
        rings = np.sin(phase) * np.exp(draws[2] - age) * (1 - time / time[-1])
        water = np.bincount(((starts + steps) % self.size).ravel(), rings.ravel(), self.size)
        around = self.shower() if self.rng.random() < 0.4 else self.turbulence()
        return at_level(water) + at_level(around, self.rng.uniform(-20, 8))

    def turbulence(self) -> np.ndarray:
        """Splashes, gurgles and rustles: noise whose level wanders in time and in frequency."""
        hop = round(self._between(0.004, 0.016) * self.rate)
        shape = -(-self.size // hop), _TURBULENT_BANDS
        hertz, cycles = np.fft.fftfreq(shape[0], hop / self.rate), np.fft.rfftfreq(shape[1])
        decibels = np.zeros(shape, np.float32)
        for _ in range(2):
            seconds, bands = self._between(0.004, 0.12), self._between(0.4, 8)
            blur = np.exp(-2 * np.pi**2 * ((seconds * hertz[:, None]) ** 2 + (bands * cycles) ** 2))
            field = fft.irfft2(fft.rfft2(self.rng.standard_normal(shape)) * blur, shape)
            decibels += field / field.std() * self.rng.uniform(2, 8)
        band = (np.linspace(0, 1, hop + 1) ** 0.5 * (shape[1] - 1)).round().astype(int)
        white = self.rng.standard_normal((shape[0], 2 * hop + 2), np.float32).view(np.complex64)
        window = np.sin(np.pi * (np.arange(2 * hop, dtype=np.float32) + 0.5) / (2 * hop))
        grains = fft.irfft(white * 10 ** (decibels[:, band] / 20)) * window
        samples = (grains[:, :hop] + np.roll(grains[:, hop:], 1, 0)).ravel()[: self.size]
        return fft.irfft(fft.rfft(samples) * self._colour(-30))

    def drone(self) -> np.ndarray:
        """A motor's harmonics or a fan's whines, from pure to rough."""
        if self.rng.random() < 0.7:
            off_pitch = np.sin(self.hertz * np.float32(np.pi / self._between(20, 400)))
        else:
            whines = [self._between(100, self.rate / 3) for _ in range(self.rng.integers(1, 6))]
            off_pitch = np.min([np.abs(self.hertz - whine) for whine in whines], 0) / 100
        peaks = 1 / (np.abs(off_pitch) + self._between(0.003, 0.2))
        tones = fft.irfft(self._white() * self._colour() * peaks)
        return at_level(tones) + at_level(self.noise(), self.rng.uniform(-25, 5))

    def machine(self) -> np.ndarray:
        """Ticks, rotors and pumps: something that repeats."""
        beats = max(1, round(self._between(0.7, 50) * self.size / self.rate))
        if self.rng.random() < 0.6:
            places = np.arange(beats) + self.rng.normal(0, self._between(0.002, 0.1), beats)
            moving = self._impacts((places * self.size / beats).astype(int) % self.size, 0.2)
        else:
            swing = np.sin(self.time * np.float32(2 * np.pi * beats * self.rate / self.size))
            source = self.noise() if self.rng.random() < 0.6 else self.drone()
            moving = source * np.exp(self.rng.uniform(0.2, 1.2) * swing)
        return at_level(moving) + at_level(self.noise(), self.rng.uniform(-30, 0))

    def chorus(self) -> np.ndarray:
        """Insects: a high band, pulsed fast and gated slowly."""
        band = self._band(self._between(0.15, 0.45) * self.rate, self._between(30, 800))
        for low, high in (12, 90), (0.7, 5):
            swing = np.sin(self.time * np.float32(2 * np.pi * self._between(low, high)))
            band = band * np.exp(self.rng.uniform(0, 2) * swing)
        return at_level(band) + at_level(self.noise(), self.rng.uniform(-25, 5))

    def howl(self) -> np.ndarray:
        """Wind at an edge, or a distant whine: a narrow band that wanders."""
        bend = self.rng.normal(0, self._between(0.02, 0.3), self.rng.integers(2, 8))
        pitch = self._between(150, 2000) * np.exp(stretched(np.append(bend, bend[0]), self.size))
        band = np.sin(self._phase(pitch)) * self._band(0, self._between(3, 200))
        return at_level(band) + at_level(self.noise(), self.rng.uniform(-15, 10))

    def beep(self) -> np.ndarray:
        glide = self.rng.normal(0, 0.5) * (self.rng.random() < 0.3)
        pitch = self._between(80, 3500) * np.exp(np.tanh(glide * self.time))
        phase, decay = self._phase(pitch), self.rng.uniform(0.5, 4)
        orders = range(1, max(2, min(8, int(self.rate / 2 / pitch.max()))))
        return np.sum([np.sin(order * phase) * order**-decay for order in orders], 0)

    def ring(self) -> np.ndarray:
        return self._impacts(self.rng.integers(self.size // 2, size=self.rng.integers(1, 5)), 0.5)

    def imitation(self, samples: np.ndarray) -> np.ndarray:
        """Noise with the smoothed spectrum of these samples, and nothing else of them."""
        power = np.square(np.abs(fft.rfft(samples[: self.size], self.size)))
        bands = round(self._between(12, 48))
        edges = (np.linspace(0, 1, bands + 1) ** 2 * (len(power) - 1)).astype(int)
        means = np.add.reduceat(power, edges[:-1]) / np.maximum(np.diff(edges), 1)
        levels = np.interp(
            np.arange(len(power)), (edges[1:] + edges[:-1]) / 2, np.log(means + 1e-9)
        )
        return fft.irfft(self._white() * np.exp(levels / 2).astype(np.float32))

    def mutation(self, samples: np.ndarray) -> np.ndarray:
        """These samples, made into another sound that still has the grain of a real recording.

        Without such sounds, a detector learns that whatever was really recorded is an event.
        """
        pace = self._between(2, 4) ** self.rng.choice([-1, 1], p=[0.65, 0.35])
        size = 2 * fast_size(round(self.size * pace / 2))
        samples = np.resize(np.roll(samples, self.rng.integers(len(samples))), size)
        spectrum = fft.rfft(samples[:: self.rng.choice([-1, 1])])
        # Flattened, and mirrored upwards to fill the band that slowing down has emptied.
        bands = np.array_split(np.abs(spectrum), 24)
        spectrum /= stretched(np.array([band.mean() for band in bands]), len(spectrum)) + 1e-9
        mirrored = np.concatenate([spectrum, spectrum[::-1].conj()])
        shift = self.rng.integers(len(mirrored)) * (self.rng.random() < 0.5)
        return fft.irfft(np.resize(np.roll(mirrored, shift), len(self.hertz)) * self._colour())

    def _between(self, low: float, high: float) -> float:
        return log_uniform(self.rng, low, high)

    def _white(self) -> np.ndarray:
        return self.rng.standard_normal(2 * len(self.hertz), np.float32).view(np.complex64)

    def _band(self, centre: float, width: float) -> np.ndarray:
        return fft.irfft(self._white() / (1 + np.square((self.hertz - centre) / width)))

    def _phase(self, pitch: np.ndarray) -> np.ndarray:
        return (2 * np.pi * (np.cumsum(pitch, dtype=float) / self.rate % 1)).astype(np.float32)

    def _colour(self, steepest: float = -45.0) -> np.ndarray:
        """A gain for each bin: a slope over log frequency, in decibels, with hills."""
        place = np.log1p(np.linspace(0, 1, _COLOUR_KNOTS) ** 2 * 100) / np.log(101)
        hills = self.rng.normal(0, self.rng.uniform(2, 8), round(self._between(3, 30)))
        decibels = self.rng.uniform(steepest, 8) * place
        decibels += np.interp(place, np.linspace(0, 1, len(hills)), hills)
        knots = np.linspace(0, 1, _COLOUR_KNOTS) ** 2 * self.hertz[-1]
        return np.interp(self.hertz, knots, 10 ** (decibels / 20)).astype(np.float32)

    def _random_times(self, pace: float) -> np.ndarray:
        return self.rng.integers(self.size, size=1 + self.rng.poisson(pace * self.size / self.rate))

    def _impacts(self, starts: np.ndarray, spread: float) -> np.ndarray:
        """One surface, struck at these samples with log-normal strength."""
        strikes = np.bincount(starts, self.rng.lognormal(0, spread, len(starts)), self.size)
        decay = self._between(0.0003, 0.06)
        time = self.time[: round(6 * decay * self.rate) + 2]
        response = self.rng.standard_normal(len(time), np.float32)
        if self.rng.random() < 0.4:
            for _ in range(self.rng.integers(1, 5)):
                pitch = self._between(100, self.rate / 2.5)
                response += self._between(1, 8) * np.sin(np.float32(2 * np.pi * pitch) * time)
        spectrum = fft.rfft(response * np.exp(-time / decay), self.size)
        return fft.irfft(fft.rfft(strikes.astype(np.float32)) * spectrum * self._colour(-30))
