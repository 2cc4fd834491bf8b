"""The total-variability model, which turns Baum-Welch statistics into i-vectors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ivtorch.em import EMModel, Sums
from ivtorch.errors import InputError, require
from ivtorch.functional.latent import packed_grams, posterior_mean, posterior_moments, unpack
from ivtorch.functional.product import as_float64, product
from ivtorch.models.gmm import Statistics

# A component with fewer frames in the whole corpus keeps its rows of the matrix.
_MIN_COUNT = 1e-3
_VARIANCE_FLOOR = 0.01


class TotalVariability(EMModel[Statistics]):
    """A clip's whitened frames of component c are `N(T_c w, Σ_c)`, with `w ~ N(0, I)`.

    An EM batch is the `Statistics` of some clips or windows.

    Args:
        components: C.
        dim: D.
        rank: R.
        update_variances: Whether EM fits the residual Σ, from statistics of order 2.
            Otherwise Σ is one, which is the UBM's variance.
    """

    residual_variances: Tensor

    def __init__(
        self, components: int, dim: int, rank: int, update_variances: bool = False
    ) -> None:
        super().__init__()
        require(
            0 < rank <= components * dim,
            f"rank {rank} must be 1 to {components * dim} (components × features)",
        )
        self.update_variances = update_variances
        self._grams: Tensor | None = None
        self.matrix = nn.Parameter(torch.zeros(dim, components, rank))
        self.register_buffer("residual_variances", torch.ones(dim, components))

    def forward(self, statistics: Statistics) -> Tensor:
        """The i-vectors `E[w]`: `(N, D, C)` → `(N, R)`."""
        return posterior_mean(*self._in_residual_units(statistics), self._grams)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """A block that leaves the matrix alone, and so computes its products with itself once."""
        outer = self._grams
        if outer is None:
            self._grams = packed_grams(self._in_residual_units(self.empty_batch())[2])
        try:
            yield
        finally:
            self._grams = outer

    def _in_residual_units(self, statistics: Statistics) -> tuple[Tensor, Tensor, Tensor]:
        if not self.update_variances:
            return statistics.counts, statistics.sums, self.matrix
        precision = self.residual_variances.rsqrt()
        return statistics.counts, statistics.sums * precision, self.matrix * precision[..., None]

    def empty_batch(self) -> Statistics:
        sums = self.residual_variances[None][:0]
        return Statistics(sums[:, 0], sums, sums)

    def initialise(self, batches: Iterable[Statistics], generator: torch.Generator) -> None:
        noise = torch.randn(self.matrix.shape, generator=generator)
        self.matrix.copy_(0.1 * noise / noise.shape[-1] ** 0.5)

    def e_step(self, batch: Statistics) -> Sums:
        means, second, evidence = posterior_moments(*self._in_residual_units(batch))
        counts = as_float64(batch.counts).sum(0)
        sums = {
            "cross": as_float64(product(means.T, batch.sums.flatten(1))),
            "weighted_second": as_float64(product(batch.counts.T, second)),
            "second": as_float64(second.sum(0)),
            "clips": counts.new_tensor(len(means)),
            "counts": counts,
            "frames": counts.sum(),
            "objective": as_float64(evidence).sum(),
        }
        if self.update_variances:
            if batch.squares is None:
                raise InputError("update_variances needs statistics of order 2")
            sums["squares"] = squares = as_float64(batch.squares).sum(0)
            variances = as_float64(self.residual_variances)
            sums["objective"] -= (counts * variances.log() + squares / variances).sum() / 2
        return sums

    def m_step(self, sums: Sums) -> None:
        """`T_c = (Σ F_c wᵀ)(Σ N_c E[w wᵀ])⁻¹`, then `T ← T chol(mean E[w wᵀ])`.

        The second step, minimum divergence, makes the prior match the training i-vectors.
        """
        rank = self.matrix.shape[-1]
        cross = sums["cross"].T.reshape(self.matrix.shape)
        used = sums["counts"] > _MIN_COUNT
        weighted = unpack(sums["weighted_second"], rank)
        weighted.diagonal(0, 1, 2).add_(~used[:, None])
        matrix = torch.cholesky_solve(cross.permute(1, 2, 0), _cholesky(weighted)).permute(2, 0, 1)
        matrix = matrix.where(used[:, None], as_float64(self.matrix))
        if self.update_variances:
            residual = (sums["squares"] - (matrix * cross).sum(-1)) / sums["counts"]
            self.residual_variances.copy_(residual.clamp(min=_VARIANCE_FLOOR).where(used, 1))
        self.matrix.copy_(matrix @ _cholesky(unpack(sums["second"][None] / sums["clips"], rank))[0])


def _cholesky(moments: Tensor) -> Tensor:
    """Sums of float32 products can fall short of positive definite by their rounding error."""
    moments.diagonal(0, 1, 2).mul_(1 + 1e-6)
    return torch.linalg.cholesky_ex(moments).L
