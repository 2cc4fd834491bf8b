"""Cutting block vectors into stretches that each hold one sound, whatever sound that is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

# All lengths are in blocks.
PAUSE = 7
"""A shorter pause between two stretches is no stretch of its own."""
_SHORTEST, _LONGEST = 3, 80
# What a stretch must gain, in units of the `usual_change`: once, and for each of its blocks.
_COST, _BLOCK_COST = 4.0, 0.06
# Stretches this near to each other are one if they leave the background in like directions.
_NEAR, _LEAST_COSINE = 9, 0.5
_LAG, _SMOOTHING = 6, 7
# In the background's mean, the blocks that stand out have this weight, since all of them may.
_FOREGROUND_WEIGHT = 0.02


class Stretch(NamedTuple):
    """The blocks of a span from `first` up to `end`."""

    first: int
    end: int
    gain: float
    """How far it stands out from the background; zero for the background itself."""


def usual_change(spans: Sequence[Tensor]) -> float:
    """Half the mean squared distance between blocks that lie about half a second apart."""
    changes = torch.cat([(x[_LAG:] - x[:-_LAG]).square().sum(1) for x in spans])
    return float(changes.mean()) / 2


def pooled(vectors: Tensor, width: int, step: int) -> Tensor:
    """The means of windows of `(T, E)`; one window if T is less than the width."""
    return vectors.unfold(0, min(width, len(vectors)), step).mean(2)


def cut_stretches(vectors: Tensor, change: float) -> list[Stretch]:
    """In order, what stands out in `(T, E)`, and the background between.

    The background counts too, since a sound that lasts is its own background.
    """
    vectors = vectors / change**0.5
    background = pooled(vectors, _SMOOTHING, _SMOOTHING // 2 + 1).median(0).values
    weights = torch.ones(len(vectors))
    for first, end, _ in _best_cut(_sums(vectors - background)):
        weights[first:end] = _FOREGROUND_WEIGHT
    sums = _sums(vectors - weights @ vectors / weights.sum())
    if not (found := _joined(_best_cut(sums), sums)):
        return [Stretch(0, len(vectors), 0.0)]
    pauses = zip(
        [0, *(x.end for x in found)], [*(x.first for x in found), len(vectors)], strict=True
    )
    return sorted(
        found + [Stretch(first, end, 0.0) for first, end in pauses if end - first >= PAUSE]
    )


def _sums(deviations: Tensor) -> Tensor:
    """`(T + 1, E)`: of all blocks before each."""
    return nn.functional.pad(deviations.cumsum(0), (0, 0, 1, 0))


def _best_cut(sums: Tensor) -> list[Stretch]:
    """The disjoint stretches with the largest total gain, by dynamic programming.

    n blocks with the deviations `d_t` gain `‖Σ d_t‖² / n`, less their costs. That is the squared
    error which is saved by giving them a mean of their own.
    """
    products, ends = (sums @ sums.T).numpy(), np.arange(len(sums))[:, None]
    sizes, squares = np.arange(_SHORTEST, _LONGEST + 1), products.diagonal()
    firsts = (ends - sizes).clip(0)
    gains = (squares[ends] + squares[firsts] - 2 * products[ends, firsts]) / sizes
    gains = np.where(ends >= sizes, gains - _COST - _BLOCK_COST * sizes, -np.inf)
    best, chosen = np.zeros(len(sums)), np.full(len(sums), -1)
    for end in range(1, len(sums)):
        totals = best[firsts[end]] + gains[end]
        if totals[size := totals.argmax()] > best[end - 1]:
            best[end], chosen[end] = totals[size], size
        else:
            best[end] = best[end - 1]
    found, end = [], len(sums) - 1
    while end:
        if (size := chosen[end]) < 0:
            end -= 1
        else:
            found.append(Stretch(int(firsts[end, size]), end, float(gains[end, size])))
            end = found[-1].first
    return found[::-1]


def _joined(stretches: list[Stretch], sums: Tensor) -> list[Stretch]:
    joined = stretches[:1]
    for later in stretches[1:]:
        earlier = joined[-1]
        one, other = (sums[x.end] - sums[x.first] for x in (earlier, later))
        if (
            later.first - earlier.end <= _NEAR
            and torch.cosine_similarity(one, other, 0) > _LEAST_COSINE
        ):
            joined[-1] = Stretch(earlier.first, later.end, earlier.gain + later.gain)
        else:
            joined.append(later)
    return joined
