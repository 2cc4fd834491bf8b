"""The total-variability model, which turns Baum-Welch statistics into i-vectors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ivtorch.em import EMModel, Sums, accumulate
from ivtorch.functional.latent import matrix_grams, posterior_mean, posterior_moments
from ivtorch.functional.product import as_float64, chunk_length, product
from ivtorch.functional.symmetric import Bands, cholesky, solve
from ivtorch.models.gmm import Statistics
from ivtorch.runtime.errors import InputError, require

# A component with fewer frames in the whole corpus keeps its rows of the matrix.
_MIN_COUNT = 1e-3
_VARIANCE_FLOOR = 0.01


class TotalVariability(EMModel[Statistics]):
    """A clip's whitened frames of component c are `N(T_c w, Σ_c)`, with `w ~ N(0, I)`.

    An EM batch is the `Statistics` of some clips or windows.

    Args:
        components: C, the number of Gaussians.
        dim: D, the number of values in a frame.
        rank: R, the length of an i-vector.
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
        self._grams: Bands | None = None
        self.matrix = nn.Parameter(torch.zeros(dim, components, rank))
        self.register_buffer("residual_variances", torch.ones(dim, components))

    def forward(self, statistics: Statistics) -> Tensor:
        """The i-vectors `E[w]`: `(N, D, C)` → `(N, R)`."""
        return posterior_mean(*self._in_residual_units(statistics), self._grams)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """A block that leaves the matrix alone, and so computes its products with itself once."""
        # An inner block, maybe of another thread, must not bring the products back afterwards.
        if outermost := self._grams is None:
            self._grams = matrix_grams(self._in_residual_units(self.empty_batch())[2])
        try:
            yield
        finally:
            if outermost:
                self._grams = None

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
            "clips": counts.new_tensor(len(means)),
            "counts": counts,
            "frames": counts.sum(),
            "objective": as_float64(evidence).sum(),
        }
        # The weights of each component's second moment, and in a last row the prior's.
        weights = torch.cat([batch.counts.T, torch.ones_like(evidence)[None]])
        for number, band in enumerate(second):
            moments = as_float64(product(weights, band.flatten(1)))
            sums[f"band {number}"] = moments.unflatten(1, band.shape[1:])
        if self.update_variances:
            if batch.squares is None:
                raise InputError("update_variances needs statistics of order 2")
            sums["squares"] = squares = as_float64(batch.squares).sum(0)
            variances = as_float64(self.residual_variances)
            sums["objective"] -= (counts * variances.log() + squares / variances).sum() / 2
        return sums

    def m_step(self, sums: Sums) -> None:
        """`T_c = (Σ F_c wᵀ)(Σ N_c E[w wᵀ])⁻¹`, then `T ← T chol(mean E[w wᵀ]) Q`.

        The second step, minimum divergence, makes the prior match the training i-vectors.
        Q is a rotation, which changes no likelihood.
        """
        rank = self.matrix.shape[-1]
        cross = sums["cross"].T.reshape(self.matrix.shape)
        bands = [value for name, value in sums.items() if name.startswith("band")]
        used = sums["counts"] > _MIN_COUNT
        step = max(2, chunk_length(2 * rank * rank, cross.device))
        for first in range(0, len(used), step):
            part = slice(first, min(first + step, len(used)))
            lower = _factor([band[part] for band in bands], ~used[part, None])
            rows = solve(lower, cross[:, part].permute(1, 2, 0)).permute(2, 0, 1)
            self.matrix[:, part] = rows.where(used[part, None], as_float64(self.matrix[:, part]))
        if self.update_variances:
            explained = (as_float64(self.matrix) * cross).sum(-1)
            residual = (sums["squares"] - explained) / sums["counts"]
            self.residual_variances.copy_(residual.clamp(min=_VARIANCE_FLOOR).where(used, 1))
        prior = _factor([band[-1:] / sums["clips"] for band in bands], 0.0)[0]
        turned = prior @ self._grading(prior, sums["counts"] / sums["clips"])
        self.matrix.copy_(product(self.matrix, turned.to(self.matrix)))

    @torch.no_grad()
    def origin(self, batches: Iterable[Statistics]) -> Tensor:
        """EM's estimate of b in `N(b_c + T_c w, Σ_c)`, which is otherwise taken to be zero.

        `b_c = Σ (F_c − N_c T_c w) / Σ N_c + T_c mean(w)`: `(D, C)`. The second term is minimum
        divergence for the prior's mean. Ranks call this together, as they do EM.
        """

        def measure(batch: Statistics) -> Sums:
            means, counts = self(batch), as_float64(batch.counts)
            return {
                "counts": counts.sum(0),
                "sums": as_float64(batch.sums.sum(0)),
                "weighted": counts.T @ as_float64(means),
                "means": as_float64(means).sum(0),
                "clips": counts.new_tensor(len(means)),
            }

        with self.unchanged():
            sums = accumulate(measure, batches, self.empty_batch())
        counts = sums["counts"]
        surplus = sums["weighted"] / counts[:, None] - sums["means"] / sums["clips"]
        origin = sums["sums"] / counts - (as_float64(self.matrix) * surplus).sum(-1)
        return origin.where(counts > _MIN_COUNT, 0).to(self.matrix)

    def _grading(self, prior: Tensor, counts: Tensor) -> Tensor:
        """Q, from one QR step on a typical clip's precision, which it leaves nearly diagonal.

        Large and small directions then no longer share a column of T, so float32 i-vectors of
        long clips stay exact. Eigenvectors would do too, but they jump when the data barely move.
        """
        weighted = (self.matrix * counts.sqrt().to(self.matrix)[:, None]).flatten(0, 1)
        precision = prior.T @ as_float64(product(weighted.T, weighted)) @ prior
        precision.diagonal().add_(1)
        turn, triangle = torch.linalg.qr(precision)
        return turn * triangle.diagonal().sign()


def _factor(moments: Bands, ridge: Tensor | float) -> Tensor:
    """Sums of float32 products can fall short of positive definite by their rounding error."""
    diagonal = torch.cat([band.diagonal(0, 1, 2) for band in moments], 1)
    return cholesky(moments, 1e-6 * diagonal + ridge)
