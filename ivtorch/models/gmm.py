"""The Gaussian mixture that serves as universal background model (UBM)."""

import copy
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ivtorch.config import Covariance
from ivtorch.em import EMModel, Sums
from ivtorch.functional.blocks import Runs, cut_blocks
from ivtorch.functional.gaussians import (
    LN2,
    block_moments,
    log_joints,
    mixture_moments,
    weighted_moments,
)
from ivtorch.functional.product import as_float64
from ivtorch.models.mixture import FullMixture, Mixture
from ivtorch.runtime.errors import require

# A whole clip is aligned in blocks of at most this many frames, which stay in cache.
_LONGEST_BLOCK = 2048
_MIXTURES = {"diagonal": Mixture, "full": FullMixture}


class Statistics(NamedTuple):
    """Baum-Welch statistics, centred and whitened by the UBM: `z = (x − μ_c) / σ_c`.

    With full covariances, `z = A_c (x − μ_c)` for the triangle with `A_cᵀ A_c = Σ_c⁻¹`.
    Components come last, which is how the product yields them and what vectorises best.
    """

    counts: Tensor
    """`Σ_t γ_tc`: `(N, C)`."""
    sums: Tensor
    """`Σ_t γ_tc z_tc`: `(N, D, C)`."""
    squares: Tensor | None = None
    """`Σ_t γ_tc z_tc²`: `(N, D, C)`. None at order 1."""

    @staticmethod
    def join(parts: Sequence["Statistics"]) -> "Statistics":
        """Those of all their clips, one after another."""
        fields = zip(*parts, strict=True)
        return Statistics(*(torch.cat(field) for field in fields if field[0] is not None))

    def row(self, number: int) -> "Statistics":
        """Those of one clip, still with their first dimension."""
        counts, sums, squares = (x if x is None else x[number, None] for x in self)
        return Statistics(counts, sums, squares)  # type: ignore[arg-type]

    def plus(self, other: "Statistics") -> "Statistics":
        """Those of both stretches of audio together."""
        return Statistics(*(a + b for a, b in zip(self, other, strict=True) if a is not None))  # type: ignore[operator]


class GMM(EMModel[Tensor]):
    """`p(x) = Σ_c π_c N(x; μ_c, Σ_c)`. An EM batch is frames `(T, D)`.

    Args:
        components: C, the number of Gaussians.
        dim: D, the number of values in a frame.
        covariance: Whether each Σ is `diagonal` or `full`.
        **limits: `variance_floor` is the least variance, as a share of the data's. A Gaussian with
            fewer frames than `min_count` is started anew.
    """

    def __init__(
        self, components: int, dim: int, covariance: Covariance = "diagonal", **limits: float
    ) -> None:
        super().__init__()
        require(covariance in _MIXTURES, f"covariance must be diagonal or full, not {covariance!r}")
        self.mixture: Mixture = _MIXTURES[covariance]((components,), dim, **limits)

    def forward(self, frames: Tensor) -> Tensor:
        """`ln p(x)`: `(..., T, D)` → `(..., T)`."""
        return self.log_joints(frames).logsumexp(-1)

    def log_joints(self, frames: Tensor) -> Tensor:
        """`ln p(x, c)`: `(..., T, D)` → `(..., T, C)`."""
        return log_joints(self.mixture.standardise(frames), self.mixture.coefficients())

    def statistics(
        self,
        features: Tensor,
        lengths: Tensor,
        runs: Runs | None = None,
        order: int = 1,
        mask: Tensor | None = None,
        posteriors: Tensor | None = None,
    ) -> Statistics:
        """The statistics of each clip in `(B, T, D)`, or of each run. Order 2 adds the squares.

        With a mask `(B, T)`, only the frames in it count. Posteriors `(B, T, C)` take the place
        of the mixture's own, which then only centres and whitens.
        """
        mixture, dim = self.mixture, features.shape[-1]
        runs = runs or Runs.whole((lengths - 1) // _LONGEST_BLOCK + 1)
        frames, real = cut_blocks(mixture.standardise(features), lengths, runs.blocks)
        if mask is not None:
            real = real & cut_blocks(mask[..., None], lengths, runs.blocks)[0][..., 0]
        if posteriors is None:
            moments = block_moments(frames, real, mixture.coefficients(), order)
        else:
            shares = cut_blocks(posteriors, lengths, runs.blocks)[0] * real[..., None]
            moments = weighted_moments(frames, shares, mixture.terms if order == 2 else 1 + dim)
        counts, first, second = runs.sum(moments).split([1, dim, moments.shape[1] - 1 - dim], 1)
        return Statistics(counts[:, 0], *mixture.whitened(counts, first, second))

    @torch.no_grad()
    def adapted(self, counts: Tensor, sums: Tensor, relevance: float = 16.0) -> "GMM":
        """A copy with MAP means `μ + σ Σγz / (N + relevance)`, from N `(C,)` and Σγz `(D, C)`."""
        model = copy.deepcopy(self)
        model.mixture.shift(sums / (counts + relevance))
        return model

    def empty_batch(self) -> Tensor:
        return self.mixture.locations.detach()[:0]

    def initialise(self, batches: Iterable[Tensor], generator: torch.Generator) -> None:
        self.mixture.initialise(batches, generator)

    def e_step(self, batch: Tensor) -> Sums:
        frames = self.mixture.standardise(batch)
        moments, likelihood = mixture_moments(frames, self.mixture.coefficients())
        return {"moments": moments, "objective": likelihood, "frames": moments[:, 0].sum()}

    def m_step(self, sums: Sums) -> None:
        self.mixture.update(sums["moments"])


class AlignedGMM(GMM):
    """The Gaussians of components whose posteriors come from elsewhere, such as a network.

    An EM batch is frames with their posteriors appended, `(T, D + C)`. One iteration is exact.
    """

    def _split(self, batch: Tensor) -> tuple[Tensor, ...]:
        return batch.tensor_split([len(self.mixture.centre)], 1)

    def empty_batch(self) -> Tensor:
        return self.mixture.centre.new_zeros(0, sum(self.mixture.locations.shape))

    def initialise(self, batches: Iterable[Tensor], generator: torch.Generator) -> None:
        super().initialise((self._split(batch)[0] for batch in batches), generator)

    def e_step(self, batch: Tensor) -> Sums:
        """The objective is `Σ γ ln p(x, c)`."""
        mixture = self.mixture
        moments = as_float64(mixture.centre.new_zeros(len(mixture.logits), mixture.terms))
        for frames, posteriors in map(self._split, batch.split(_LONGEST_BLOCK)):
            standardised = mixture.standardise(frames)[None]
            more = weighted_moments(standardised, posteriors[None], mixture.terms)
            moments += as_float64(more[0].T)
        objective = (moments * as_float64(mixture.coefficients())).sum() * LN2
        return {"moments": moments, "objective": objective, "frames": moments[:, 0].sum()}

    def m_step(self, sums: Sums) -> None:
        # The aligner would not follow a component that moved to another's frames.
        self.mixture.update(sums["moments"], reseed=False)
