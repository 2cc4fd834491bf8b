"""The layers of a scene: stretches of the user's clips, each varied, with the events in it."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from scipy import fft

from ivtorch.data.augmentation import recoloured
from ivtorch.data.clips import Clips, Event
from ivtorch.data.textures import fast_size, log_uniform
from ivtorch.runtime.progress import track
from ivtorch.runtime.waveforms import Deferred, loaded

# Speed and pitch vary by this share, and the frequency response by so many decibels.
SPEED, COLOUR_DB = 0.18, 4.0
_ROOM_CHANCE = 0.2
# A clip is sparse if its events take less than this share of it.
_SPARSE = 0.6
# Scenes draw on at most so many samples. A larger corpus gives pieces of these seconds.
_HELD_SAMPLES, _PIECE_SECONDS = 2**27, 10


class Layer(NamedTuple):
    samples: np.ndarray
    """With a mean square of one while its events last."""
    events: list[Event]


class Layers:
    """Cuts layers from clips that all have their `events`."""

    def __init__(self, clips: Clips) -> None:
        clips = _in_memory(clips)
        self.clips, self.rate, self.seconds = clips, clips.sample_rate, clips.seconds
        self.events = clips.timed_events
        holders: dict[str, list[int]] = {label: [] for label in clips.labels}
        for clip, events in enumerate(self.events):
            for label in {event.label for event in events}:
                holders[label].append(clip)
        self._holders = {label: some for label, some in holders.items() if some}

    def is_sparse(self, clip: int) -> bool:
        return is_sparse(self.events[clip], self.seconds[clip])

    def draw(self, rng: np.random.Generator, label: str | None = None) -> tuple[int, Event]:
        """A class, then one of its clips, then one of its events there, the long ones oftener."""
        label = label or list(self._holders)[rng.integers(len(self._holders))]
        clips = self._holders[label]
        clip = clips[rng.integers(len(clips))]
        events = [event for event in self.events[clip] if event.label == label]
        weights = np.sqrt([event.offset - event.onset for event in events])
        return clip, events[rng.choice(len(events), p=weights / weights.sum())]

    def samples(self, clip: int, start: float, end: float) -> np.ndarray:
        """At least one sample, without any offset."""
        samples = loaded(self.clips.waveforms[clip]).numpy(force=True)
        first = min(round(start * self.rate), len(samples) - 1)
        part = samples[first : max(first + 1, round(end * self.rate))].astype(np.float32)
        return part - part.mean()

    def whole(self, clip: int, event: Event, size: int, rng: np.random.Generator) -> Layer:
        """`size` samples around the event, as they were recorded; a short clip is looped."""
        seconds = size / self.rate
        reach = seconds / (1 - 1.1 * SPEED)
        start = rng.uniform(event.onset, event.offset) - rng.uniform(0, seconds)
        start = max(0, min(start, self.seconds[clip] - reach))
        samples, events = self._varied(clip, start, start + reach, rng)
        turn = int(rng.integers(len(samples))) if len(samples) < size else 0
        looped: list[Event] = []
        for seam in np.arange(-turn, size, len(samples)) / self.rate:
            for later in shifted(events, seam, seconds):
                # A sound that runs up to a seam and on from it is one event.
                ending = [e for e in looped if e.label == later.label and e.offset > seam - 0.01]
                if later.onset < seam + 0.01 and ending:
                    looped.remove(ending[0])
                    later = later._replace(onset=ending[0].onset)
                looped.append(later)
        return Layer(np.resize(np.roll(samples, -turn), size), looped)

    def excerpt(self, clip: int, event: Event, longest: float, rng: np.random.Generator) -> Layer:
        """The event, at times with those that follow it, and often cut short."""
        onset, offset, events = event.onset, event.offset, self.events[clip]
        if rng.random() < 0.5:
            reach = onset + rng.uniform(0, longest)
            offset = max([offset, *(e.offset for e in events if e.offset < reach)])
        lead, tail = 0.04, rng.uniform(0.04, 0.3)
        if offset - onset > longest or (offset - onset > 0.8 and rng.random() < 0.5):
            length = log_uniform(rng, 0.4, min(offset - onset, longest))
            onset = rng.uniform(onset, offset - length)
            offset, lead, tail = onset + length, 0.01, 0.01
        # The fades stop short of the neighbouring events.
        lead = min([lead, onset, *(onset - e.offset for e in events if e.offset <= onset)])
        tail = min([tail, *(e.onset - offset for e in events if e.onset >= offset)])
        samples, events = self._varied(clip, onset - lead, offset + tail, rng)
        samples = faded(samples, max(lead, 0.005) * self.rate, max(tail, 0.005) * self.rate)
        return Layer(
            self._in_a_room(samples, rng) if rng.random() < _ROOM_CHANCE else samples, events
        )

    def _varied(self, clip: int, start: float, end: float, rng: np.random.Generator) -> Layer:
        original = self.samples(clip, start, end)
        samples = recoloured(original, SPEED, COLOUR_DB, rng)
        pace = len(samples) / len(original)
        events = [
            event._replace(onset=event.onset * pace, offset=event.offset * pace)
            for event in shifted(self.events[clip], -start, len(original) / self.rate)
        ]
        parts = [samples[int(e.onset * self.rate) : int(e.offset * self.rate) + 1] for e in events]
        power = np.square(np.concatenate(parts or [samples])).mean()
        return Layer(samples / np.float32(np.sqrt(power) + 1e-9), events)

    def _in_a_room(self, samples: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        length = round(log_uniform(rng, 0.1, 0.8) * self.rate)
        echoes = rng.standard_normal(length, np.float32)
        echoes *= np.exp(np.linspace(0, -7, length, dtype=np.float32))
        echoes *= 10 ** (rng.uniform(-10, 6) / 20) / np.sqrt(np.square(echoes).sum())
        echoes[0] = 1
        echoes /= np.sqrt(np.square(echoes).sum())
        size = fast_size(len(samples) + length)
        spectrum = fft.rfft(samples, size) * fft.rfft(echoes, size)
        return fft.irfft(spectrum, size)[: len(samples) + length]


def _in_memory(clips: Clips) -> Clips:
    """All the clips, or a bounded sample of pieces of them, in which the classes take turns.

    Decoding a whole song for every second that a scene takes of it would never end.
    """
    if sum(map(len, clips.waveforms)) <= _HELD_SAMPLES:
        return replace(clips, waveforms=list(map(loaded, clips.waveforms)))
    rate, size = clips.sample_rate, _PIECE_SECONDS * clips.sample_rate
    decode = lru_cache(1)(lambda clip: loaded(clips.waveforms[clip]))
    pieces, events = [], []
    for clip, (waveform, timed) in enumerate(zip(clips.waveforms, clips.timed_events, strict=True)):
        count = max(1, len(waveform) // size)
        for start, end in pairwise(len(waveform) * n // count for n in range(count + 1)):
            load = partial(lambda n, part: decode(n)[part].clone(), clip, slice(start, end))
            pieces.append(Deferred(end - start, load))
            events.append(shifted(timed, -start / rate, (end - start) / rate))
    heard = [{event.label for event in some} for some in events]
    targets = torch.tensor([[float(label in some) for label in clips.labels] for some in heard])
    sample = Clips(pieces, targets, clips.labels, rate, None, events).at_most(
        _HELD_SAMPLES / rate, 0
    )
    waveforms = [loaded(piece) for piece in track(sample.waveforms, "Sounds for the scenes")]
    return replace(sample, waveforms=waveforms)


def is_sparse(events: Sequence[Event], seconds: float) -> bool:
    return sum(event.offset - event.onset for event in events) < _SPARSE * seconds


def shifted(events: Sequence[Event], by: float, duration: float) -> list[Event]:
    """Later by so many seconds, and cut to a recording of this duration."""
    moved = (
        event._replace(onset=max(0, event.onset + by), offset=min(duration, event.offset + by))
        for event in events
    )
    return [event for event in moved if event.offset > event.onset]


def faded(samples: np.ndarray, attack: float, release: float) -> np.ndarray:
    """Fading in and out over so many samples."""
    samples = samples.copy()
    for end, length in (samples, attack), (samples[::-1], release):
        steps = min(len(samples), int(length) + 1)
        end[:steps] *= np.arange(1, steps + 1, dtype=np.float32) / steps
    return samples
