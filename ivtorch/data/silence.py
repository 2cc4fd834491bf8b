"""Silence that says nothing of a sound: rounding noise, and the zeros that pad a clip."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ivtorch.data.clips import Clips
from ivtorch.data.decoding.blocks import BLOCK
from ivtorch.runtime import ranks
from ivtorch.runtime.progress import track
from ivtorch.runtime.waveforms import Deferred, Waveform, load_ahead

# Rounding noise spans at most so many steps of 16 bits.
_STEP, _NOISE_STEPS = 2**-15, 3.3
# It is white: of so many bands, none has this many times the power of one in the lower half.
_BANDS, _WHITE = 16, 2.0
# Fewer seconds of zeros at a clip's edge are no padding, but a sound that starts or ends at zero.
_LEAST_PADDING = 0.02


def is_silent(samples: np.ndarray) -> bool:
    """Whether they hold rounding noise at most. A 24-bit recording can be as faint, and sound."""
    if np.ptp(samples) >= _NOISE_STEPS * _STEP:
        return False
    steps = (samples - samples.min()) / _STEP
    if np.abs(steps - steps.round()).max() < 0.1 or len(steps) < 4 * _BANDS:
        return True
    # Resampling takes the noise off the steps, and may leave the upper bands empty.
    power = np.square(np.abs(np.fft.rfft(steps)[1:]))
    bands = np.array([band.mean() for band in np.array_split(power, _BANDS)])
    return bool(bands.max() < _WHITE * bands[: _BANDS // 2 - 1].min())


def without_padding(pieces: Iterable[Tensor], rate: int) -> Iterator[Tensor]:
    """A clip's pieces, less the digital silence at both ends. Silence alone stays as it is."""
    zeros, begun, least = 0, False, _LEAST_PADDING * rate
    for piece in pieces:
        first, end = _sounding(piece)
        zeros += first
        if first < end:
            yield from _zeros(zeros if begun or zeros < least else 0, piece)
            yield piece[first:end]
            zeros, begun = len(piece) - end, True
    if zeros and (not begun or zeros < least):
        yield from _zeros(zeros, piece)


def trimmed(waveforms: Sequence[Waveform], rate: int) -> list[Waveform]:
    """Each clip as `without_padding` leaves it."""
    return list(map(_part, waveforms, _unpadded(waveforms, rate)))


def trim_padding(clips: Clips) -> Clips:
    """With every clip `trimmed`, unless it is part of a recording with events."""
    untimed = [n for n, events in enumerate(clips.events or [None] * len(clips)) if events is None]
    waveforms = list(clips.waveforms)
    find = partial(_unpadded, rate=clips.sample_rate)
    parts = ranks.shared_list(find, [waveforms[n] for n in untimed])
    for number, part in zip(untimed, parts, strict=True):
        waveforms[number] = _part(waveforms[number], part)
    return replace(clips, waveforms=waveforms)


def _unpadded(waveforms: Sequence[Waveform], rate: int) -> list[slice | None]:
    """The part of each clip that stays, or None for all of it."""
    parts, least = [], _LEAST_PADDING * rate
    for (samples,) in load_ahead([waveform] for waveform in track(waveforms, "Padding")):
        first, end = _sounding(samples)
        part = slice(first * (first >= least), end if len(samples) - end >= least else len(samples))
        parts.append(part if first < end and part != slice(0, len(samples)) else None)
    return parts


def _sounding(samples: Tensor) -> tuple[int, int]:
    """The first sample that is not zero, and the one after the last."""
    sounds = samples.numpy(force=True) != 0
    if not sounds.any():
        return len(sounds), len(sounds)
    return int(sounds.argmax()), len(sounds) - int(sounds[::-1].argmax())


def _zeros(count: int, like: Tensor) -> Iterator[Tensor]:
    for first in range(0, count, BLOCK):
        yield torch.zeros(min(BLOCK, count - first), dtype=like.dtype, device=like.device)


def _part(waveform: Waveform, part: slice | None) -> Waveform:
    if part is None:
        return waveform
    if isinstance(waveform, Deferred):
        return Deferred(part.stop - part.start, partial(_load_part, waveform, part))
    return waveform[part]


def _load_part(waveform: Deferred, part: slice) -> Tensor:
    return waveform.load()[part]
