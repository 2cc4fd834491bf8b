"""Huang's artificial mixtures: up to two one-second events over five seconds of noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from ivtorch.data.clips import Clips, Event
from ivtorch.data.splits import deal
from ivtorch.experiments.bank import Bank, Sound
from ivtorch.runtime.errors import require

SEGMENT_SECONDS = 5
EVENT_SECONDS = 1
# The chances of no, one and two events: each of six classes is then in 20% of the segments.
_EVENT_COUNT_CHANCES = (0.2, 0.4, 0.4)
# An excerpt has at least this share of the power of its clip's strongest one.
_EVENT_POWER_SHARE = 0.25
_NOISE_POWER_SHARE = 0.01
_START_STEP = 16
_FOLDS = 5
_NOISE_RMS = 0.05


@dataclass(frozen=True)
class Placement:
    """The samples of `sound` from `start` on, heard from sample `onset` of a segment."""

    sound: Sound
    start: int
    length: int
    onset: int = 0
    gain_db: float = 0.0

    def unit_power(self) -> Tensor:
        """The excerpt, looped if the sound is too short, with a mean square of one."""
        waveform = self.sound.waveform
        if len(waveform) < self.length:
            waveform = waveform.repeat(self.length // len(waveform) + 1)
        excerpt = waveform[self.start : self.start + self.length]
        return excerpt / excerpt.square().mean().sqrt()


@dataclass(frozen=True)
class Segment:
    """What one mixture is made of. The levels of an experiment differ in gain alone."""

    noise: Placement
    events: tuple[Placement, ...]
    group: str

    def render(self, snr: float) -> Tensor:
        """Each event's power, over its own duration, is `snr` and its gain above the noise's."""
        mixture = self.noise.unit_power()
        for event in self.events:
            gain = 10 ** ((snr + event.gain_db) / 20)
            mixture[event.onset : event.onset + event.length] += gain * event.unit_power()
        return mixture * min(_NOISE_RMS, 0.99 / float(mixture.abs().max()))


@dataclass(frozen=True)
class Mixtures:
    """One side of the experiment."""

    segments: Sequence[Segment]
    labels: Sequence[str]
    sample_rate: int

    def clips(self, snr: float) -> Clips:
        present = [{event.sound.label for event in segment.events} for segment in self.segments]
        return Clips(
            [segment.render(snr) for segment in self.segments],
            torch.tensor([[float(label in found) for label in self.labels] for found in present]),
            self.labels,
            self.sample_rate,
            [segment.group for segment in self.segments],
        )

    def events(self) -> list[list[Event]]:
        """The true onsets and offsets in each segment."""
        rate = self.sample_rate
        return [
            [
                Event(e.onset / rate, (e.onset + e.length) / rate, e.sound.label)
                for e in segment.events
            ]
            for segment in self.segments
        ]


def plan_mixtures(bank: Bank, segments: int, seed: int) -> tuple[Mixtures, Mixtures]:
    """Draw the training and the test half. No source, of events or of noise, is in both.

    The training half is made of folds that share no source either, and a segment's group is its
    fold, so that validation scores are earned on unheard sources too.
    """
    require(segments >= 20, f"segments must be at least 20, not {segments}")
    rng = np.random.default_rng(seed)
    train, test = split_sources(bank, rng)
    folds = source_folds(train, rng)
    return _draw(folds, segments // 2, rng), _draw([test], segments - segments // 2, rng)


def split_sources(bank: Bank, rng: np.random.Generator) -> tuple[Bank, Bank]:
    """Two halves that share no source, each with noise and every class."""
    train, test = divide(bank, 2, rng)
    for side in (train, test):
        lacking = [f"class {label!r}" for label in bank.labels if label not in side.labels]
        lacking += [] if side.noises else ["the noise"]
        require(
            not lacking,
            f"{', '.join(lacking)}: needs at least two sources, one to train on and one to test on",
        )
    return train, test


def source_folds(bank: Bank, rng: np.random.Generator) -> list[Bank]:
    """Five parts that share no source; fewer if a part would lack noise or a class."""
    for count in range(_FOLDS, 0, -1):
        folds = divide(bank, count, rng)
        if all(fold.noises and fold.labels == bank.labels for fold in folds):
            break
    return folds


def divide(bank: Bank, parts: int, rng: np.random.Generator) -> list[Bank]:
    """Parts that share no source, with every class and noise type spread evenly."""
    kinds = [("event", sound.label) for sound in bank.events]
    kinds += [("noise", sound.label) for sound in bank.noises]
    sources, rows = np.unique([s.source for s in (*bank.events, *bank.noises)], return_inverse=True)
    _, columns = np.unique(kinds, axis=0, return_inverse=True)
    amounts = np.zeros((len(sources), columns.max() + 1))
    np.add.at(amounts, (rows, columns.ravel()), 1)
    part_of = dict(zip(sources, deal(amounts, parts, rng), strict=True))
    return [
        Bank(
            [sound for sound in bank.events if part_of[sound.source] == part],
            [sound for sound in bank.noises if part_of[sound.source] == part],
            bank.sample_rate,
        )
        for part in range(parts)
    ]


def _draw(folds: Sequence[Bank], count: int, rng: np.random.Generator) -> Mixtures:
    labels, rate = folds[0].labels, folds[0].sample_rate
    size = SEGMENT_SECONDS * rate
    noises = [(sound, fold) for fold, bank in enumerate(folds) for sound in bank.noises]
    noise_types = sorted({sound.label for sound, _ in noises})
    starts = cache(loud_starts)
    segments = []
    for index in range(count):
        noise_type = noise_types[rng.integers(len(noise_types))]
        files = [pair for pair in noises if pair[0].label == noise_type]
        noise, fold = files[rng.integers(len(files))]
        events = []
        for label in rng.permutation(labels)[: rng.choice(3, p=_EVENT_COUNT_CHANCES)]:
            sounds = [sound for sound in folds[fold].events if sound.label == label]
            sound = sounds[rng.integers(len(sounds))]
            length = min(EVENT_SECONDS * rate, len(sound.waveform))
            start = int(rng.choice(starts(sound, length, _EVENT_POWER_SHARE)))
            events.append(Placement(sound, start, length, int(rng.integers(size - length + 1))))
        background = Placement(
            noise, int(rng.choice(starts(noise, size, _NOISE_POWER_SHARE))), size
        )
        group = f"fold {fold}" if len(folds) > 1 else f"segment {index}"
        segments.append(Segment(background, tuple(events), group))
    return Mixtures(segments, labels, rate)


def loud_starts(sound: Sound, length: int, share: float) -> np.ndarray:
    """The starts of the excerpts that have `share` of the strongest excerpt's power."""
    if len(sound.waveform) <= length:
        return np.zeros(1, int)
    squares = np.square(sound.waveform.numpy(), dtype=float)
    energy = np.cumulative_sum(squares, include_initial=True)
    power = energy[length:] - energy[:-length]
    return np.flatnonzero(power >= share * power.max())[::_START_STEP].copy()
