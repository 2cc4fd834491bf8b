"""The diagonal Gaussian mixture that serves as universal background model (UBM)."""

import copy
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ivtorch.em import EMModel, Sums
from ivtorch.functional.blocks import Runs, cut_blocks
from ivtorch.functional.gaussians import LN2, block_moments, expand, mixture_moments
from ivtorch.functional.product import product
from ivtorch.models.mixture import Mixture

# A whole clip is aligned in blocks of at most this many frames, which stay in cache.
_LONGEST_BLOCK = 2048


class Statistics(NamedTuple):
    """Baum-Welch statistics, centred and whitened by the UBM: `z = (x − μ_c) / σ_c`.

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
    """`p(x) = Σ_c π_c N(x; μ_c, diag σ²_c)`. An EM batch is frames `(T, D)`.

    Args:
        components: C.
        dim: D.
        **limits: `variance_floor` and `min_count`, as in `Mixture`.
    """

    def __init__(self, components: int, dim: int, **limits: float) -> None:
        super().__init__()
        self.mixture = Mixture((components,), dim, **limits)

    def forward(self, frames: Tensor) -> Tensor:
        """`ln p(x)`: `(..., T, D)` → `(..., T)`."""
        expanded = expand(self.mixture.standardise(frames))
        return product(expanded, self.mixture.coefficients().T * LN2).logsumexp(-1)

    def statistics(
        self,
        features: Tensor,
        lengths: Tensor,
        runs: Runs | None = None,
        order: int = 1,
        mask: Tensor | None = None,
    ) -> Statistics:
        """Of each clip in `(B, T, D)`, or else of each of the runs. Order 2 adds the squares.

        With a mask `(B, T)`, only the frames in it count.
        """
        runs = runs or Runs.whole((lengths - 1) // _LONGEST_BLOCK + 1)
        frames, real = cut_blocks(self.mixture.standardise(features), lengths, runs.blocks)
        if mask is not None:
            real = real & cut_blocks(mask[..., None], lengths, runs.blocks)[0][..., 0]
        moments = runs.sum(block_moments(frames, real, self.mixture.coefficients(), order))
        dim = features.shape[-1]
        counts, first, second = moments.split([1, dim, (order - 1) * dim], 1)
        means = self.mixture.locations.T.contiguous()
        precision = torch.exp(-self.mixture.log_variances.T.contiguous() / 2)
        centred = torch.addcmul(first, counts, means, value=-1)
        if order == 1:
            return Statistics(counts[:, 0], centred * precision)
        squares = torch.addcmul(second, first + centred, means, value=-1) * precision.square()
        return Statistics(counts[:, 0], centred * precision, squares)

    @torch.no_grad()
    def adapted(self, counts: Tensor, sums: Tensor, relevance: float = 16.0) -> "GMM":
        """A copy with MAP means `μ + σ Σγz / (N + relevance)`, from N `(C,)` and Σγz `(D, C)`."""
        model = copy.deepcopy(self)
        spreads = (self.mixture.log_variances / 2).exp()
        model.mixture.locations.add_(spreads * (sums / (counts + relevance)).T)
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
