"""Scores for pairs of vectors, whose speakers no training has seen."""

from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from ivtorch.models.plda import TwoCovariance
from ivtorch.models.projections import Classes, cosine_scores, length_normalise
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import track

Scoring = Literal["cosine", "plda"]
Compare = Callable[[Tensor, Tensor], Tensor]
"""Tests `(T, R)` and enrolments `(E, R)` → scores `(T, E)`, the same with the sides swapped."""

SHRINKAGE, COHORT_TOP = 0.1, 200
_AT_ONCE = 512
_LEAST_SPREAD = 1e-6


class PairScorer(nn.Module):
    """Vectors are centred and brought to length one, and then compared by cosine or by PLDA.

    Args:
        dim: R, the length of a vector.
        scoring: `plda` gives the two-covariance model's log-likelihood ratio.
        shrinkage: The share of PLDA's within-speaker covariance that is replaced by a sphere.
    """

    mean: Tensor

    def __init__(self, dim: int, scoring: Scoring = "cosine", shrinkage: float = SHRINKAGE) -> None:
        super().__init__()
        require(scoring in ("cosine", "plda"), f"scoring must be cosine or plda, not {scoring!r}")
        self.register_buffer("mean", torch.zeros(dim))
        self.plda = TwoCovariance(dim, None, shrinkage) if scoring == "plda" else None

    @torch.no_grad()
    def initialise(self, vectors: Tensor, speakers: Sequence[str] = ()) -> None:
        """From training vectors `(N, R)`. Only PLDA needs their speakers."""
        self.mean.copy_(vectors.double().mean(0))
        if self.plda is None:
            return
        names, numbers = np.unique(np.asarray(speakers), return_inverse=True)
        require(len(names) > 1, "PLDA needs training data of at least two speakers")
        require(len(names) < len(vectors), "PLDA needs speakers with more than one vector")
        self.plda.initialise([_classes(self._prepared(vectors), torch.from_numpy(numbers))])

    def _prepared(self, vectors: Tensor) -> Tensor:
        return length_normalise(vectors - self.mean)

    def forward(self, tests: Tensor, enrolments: Tensor) -> Tensor:
        """`(T, R)`, `(E, R)` → `(T, E)`."""
        return (self.plda or cosine_scores)(self._prepared(tests), self._prepared(enrolments))


def _classes(vectors: Tensor, numbers: Tensor) -> Classes:
    """As `Classes.of`, whose table of targets would not fit for thousands of speakers."""
    vectors, counts = vectors.double().cpu(), numbers.bincount().double()
    sums = vectors.new_zeros(len(counts), vectors.shape[1]).index_add_(0, numbers, vectors)
    means = sums / counts[:, None]
    return Classes(counts, means, vectors.T @ vectors - means.T @ sums)


def score_pairs(
    compare: Compare,
    vectors: Tensor,
    pairs: Tensor,
    cohort: Tensor | None = None,
    top: int = COHORT_TOP,
) -> Tensor:
    """`(N,)` for the rows `(N, 2)` of each enrolment and test in `(M, R)`; AS-norm with a cohort.

    Memory follows the number of trials, and never the square of the number of vectors.
    """
    order, parts = pairs[:, 0].argsort(stable=True), []
    for some in track(pairs[order].split(_AT_ONCE), "Trials"):
        (enrolled, columns), (tested, rows) = (x.unique(return_inverse=True) for x in some.T)
        parts.append(compare(vectors[tested], vectors[enrolled])[rows, columns])
    scores = torch.cat(parts)[order.argsort()]
    if cohort is None:
        return scores
    each = track(vectors.split(_AT_ONCE), "Cohort")
    moments = torch.cat([cohort_moments(compare(some, cohort), top) for some in each])
    return normalise_scores(scores, moments[pairs])


def cohort_moments(scores: Tensor, top: int) -> Tensor:
    """The mean and standard deviation of each row's `top` highest scores: `(N, K)` → `(N, 2)`."""
    require(min(top, scores.shape[1]) > 1, "a cohort, and its top, must be at least 2")
    spread, mean = torch.std_mean(scores.topk(min(top, scores.shape[1])).values, 1, correction=0)
    return torch.stack([mean, spread.clamp(min=_LEAST_SPREAD)], 1)


def normalise_scores(scores: Tensor, moments: Tensor) -> Tensor:
    """AS-norm: `((s − μ_e) / σ_e + (s − μ_t) / σ_t) / 2`, from `(N,)` and `(N, 2 sides, 2)`."""
    return ((scores[:, None] - moments[..., 0]) / moments[..., 1]).mean(1)
