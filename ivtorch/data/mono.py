"""From a recording's channels to one: without a DC offset, and without cancellation.

Both are measured in steps of 0.1 s, from a few steps around each, so that a stream can be
converted as it arrives and an excerpt comes out as it does in its whole file.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ivtorch.data.activity import runs

_STEPS_A_SECOND = 10
# The steps before and after its own from which a step's offset is taken, and its polarities.
_BEFORE, _AFTER = 15, 3
_POLARITY_BEFORE, _POLARITY_AFTER = 4, 1
# An offset counts if it exceeds the median deviation of n steps' means by this over n. Noise
# seldom does, so a recording without an offset keeps its samples.
_OFFSET_EVIDENCE = 40
# A channel is turned over when it correlates as negatively as this with the mix of those before.
_OPPOSED = -0.5
# So many zeros in a row are digital silence, which no converter has added an offset to.
_SILENT_RUN = 16


def to_mono(blocks: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    """`(samples, channels)` → `(samples,)`, at most 0.4 s behind."""
    step, polarities = rate // _STEPS_A_SECOND, None
    for held, first, end in _with_context(blocks, step):
        if first == end:
            yield held[0, :0]
            continue
        count = max(1, held.shape[1] // step)
        steps = held[:, : count * step].reshape(len(held), count, -1)
        means = steps.mean(2)
        # Values are needed at the end of the step before, too, to glide from.
        wanted = np.arange(first - 1, end).clip(0, count - 1)
        channels = _without(held[:, first * step : end * step], _offsets(means)[:, wanted], step)
        if len(channels) == 1:
            yield channels[0]
            continue
        signs = _polarities(_covariances(steps, means)[wanted[1:]], polarities)
        signs = np.column_stack([signs[:, 0] if polarities is None else polarities, signs])
        if (signs < 0).any():
            channels = channels * _glide(signs, step, channels.shape[1])
        polarities = signs[:, -1]
        yield sum(channels[1:], channels[0]) / np.float32(len(channels))


def _with_context(blocks: Iterable[np.ndarray], step: int) -> Iterator[tuple[np.ndarray, int, int]]:
    """Samples `(channels, samples)`, and the range of their steps that has not been given yet."""
    held, first = None, 0
    for block in blocks:
        if held is None and len(block):
            held = np.ascontiguousarray(block.T)
            # So long a first block may well be a whole clip, which is then done in one go.
            if len(block) > _BEFORE * step:
                continue
        elif held is not None and len(block):
            joined = np.empty((len(held), held.shape[1] + len(block)), np.float32)
            held = np.concatenate([held, block.T], 1, out=joined)
        if held is not None and (end := held.shape[1] // step - _AFTER) > first:
            yield held, first, end
            first = min(end, _BEFORE + 1)
            held = held[:, (end - first) * step :]
        if not len(block):
            yield block.T, 0, 0
    if held is not None and held.shape[1] > first * step:
        yield held, first, -(-held.shape[1] // step)


def _offsets(means: np.ndarray) -> np.ndarray:
    """Each step's `(channels, steps)`. A median, since a thump moves the mean of its own step."""
    padded = np.full((len(means), _BEFORE + means.shape[1] + _AFTER), np.nan, np.float32)
    padded[:, _BEFORE:-_AFTER] = np.where(means == 0, np.nan, means)
    # Plain indices, since NumPy's helpers would take longer than reading a short file.
    places = np.arange(means.shape[1])[:, None] + np.arange(_BEFORE + 1 + _AFTER)
    windows = padded[:, places].reshape(means.size, -1)
    counts = np.isfinite(windows).sum(1)
    middle = np.arange(means.size), counts // 2
    medians = np.sort(windows)[middle]
    deviations = np.sort(np.abs(windows - medians[:, None]))[middle]
    evident = np.abs(medians) * counts > _OFFSET_EVIDENCE * deviations
    return np.where(evident, medians, 0).reshape(means.shape)


def _without(channels: np.ndarray, offsets: np.ndarray, step: int) -> np.ndarray:
    if not offsets.any():
        return channels
    result = channels - _glide(offsets, step, channels.shape[1])
    for before, after in zip(channels, result, strict=True):
        silences = runs(before == 0)
        for first, end in silences[silences[:, 1] - silences[:, 0] >= _SILENT_RUN]:
            after[first:end] = 0
    return result


def _covariances(steps: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Of the channels around each step, `(steps, channels, channels)`."""
    centred = (steps - means[..., None]).swapaxes(0, 1)
    own = np.vecdot(centred[:, :, None], centred[:, None]).astype(float)
    padded = np.pad(own, ((_POLARITY_BEFORE, _POLARITY_AFTER), (0, 0), (0, 0)))
    return sliding_window_view(padded, _POLARITY_BEFORE + 1 + _POLARITY_AFTER, 0).sum(-1)


def _polarities(covariances: np.ndarray, earlier: np.ndarray | None) -> np.ndarray:
    """±1 `(channels, steps)`. A channel keeps its sign until that cancels, so it seldom turns."""
    steps, channels, _ = covariances.shape
    signs = np.ones((channels, steps), np.float32)
    for channel in range(1, channels):
        mix, among = signs[:channel], covariances[:, :channel, :channel]
        shared = np.einsum("is,si->s", mix, covariances[:, :channel, channel])
        powers = np.einsum("is,sij,js->s", mix, among, mix) * covariances[:, channel, channel]
        decided = np.square(shared) > _OPPOSED**2 * np.abs(powers)
        choices = np.append(1 if earlier is None else earlier[channel], np.sign(shared))
        signs[channel] = choices[np.maximum.accumulate(decided * np.arange(1, steps + 1))]
    return signs


def _glide(values: np.ndarray, step: int, size: int) -> np.ndarray:
    """Straight lines from each value to the next, `(channels, size)`: a jump would click."""
    ramp = np.arange(step, dtype=np.float32) / step
    lines = values[:, :-1, None] + np.diff(values)[..., None] * ramp
    return lines.reshape(len(values), -1)[:, :size]
