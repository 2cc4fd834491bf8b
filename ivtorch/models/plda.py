"""Two-covariance probabilistic linear discriminant analysis."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ivtorch.em import EMModel, Sums
from ivtorch.functional.product import as_float64
from ivtorch.models.projections import LEAST_VARIANCE, Classes, Projection, diagonalise
from ivtorch.runtime import ranks


class TwoCovariance(EMModel[Classes]):
    """A class's centre is `N(m, B)`, and its vectors are `N(centre, W)`.

    It is held in the coordinates where `W = I` and `B = diag ψ`. `initialise` gives the scatter
    form, and EM may follow. An EM batch is some whole `Classes`.

    Args:
        dim: R, the length of a vector.
        rank: Scoring uses this many coordinates; with J classes, ψ is zero past J − 1.
        shrinkage: The share of the within-class covariance that is replaced by a sphere.
    """

    def __init__(self, dim: int, rank: int | None = None, shrinkage: float = 0.1) -> None:
        super().__init__()
        self.rank, self.projection = rank, Projection(dim, shrinkage)
        self.spread = nn.Parameter(torch.ones(dim))
        """`√ψ`."""

    def forward(self, vectors: Tensor, models: Tensor) -> Tensor:
        """`ln p(x, e | one class) − ln p(x) p(e)`: `(..., R)`, `(K, R)` → `(..., K)`.

        In each coordinate: `(ψ x e − ψ² (x² + e²) / (2 + 2ψ)) / (1 + 2ψ) + ln (1+ψ) / √(1+2ψ)`.
        """
        x, e = self.projection(vectors, self.rank), self.projection(models, self.rank)
        psi = self.spread[: self.rank].square()
        cross = psi / (1 + 2 * psi)
        own = cross * psi / (2 + 2 * psi)
        constant = (psi.log1p() - (2 * psi).log1p() / 2).sum()
        return x @ (cross * e).T - (x.square() @ own)[..., None] - e.square() @ own + constant

    def empty_batch(self) -> Classes:
        nothing = as_float64(self.projection.start) * 0
        return Classes(nothing[:0, 0], nothing[:0], nothing)

    @torch.no_grad()
    def initialise(self, batches: Iterable[Classes], generator: object = None) -> None:
        mine = [[x.cpu() for x in batch] for batch in (self.empty_batch(), *batches)]
        counts, means, scatters = zip(
            *(b for some in ranks.gather(mine) for b in some), strict=True
        )
        classes = Classes(torch.cat(counts), torch.cat(means), torch.stack(scatters).sum(0))
        mean, within, between = classes.covariances(self.projection.shrinkage)
        matrix, psi = diagonalise(within, between)
        self.projection.restart(mean, matrix)
        self.spread.copy_(psi.sqrt())

    def e_step(self, batch: Classes) -> Sums:
        """A centre's posterior, from n vectors of mean u: `N(n ψ u / (1 + n ψ), ψ / (1 + n ψ))`."""
        matrix, psi = as_float64(self.projection.matrix()), as_float64(self.spread).square()
        means, counts = (
            (batch.means - as_float64(self.projection.mean)) @ matrix,
            batch.counts[:, None],
        )
        scatter, trust = matrix.T @ batch.scatter @ matrix, 1 + counts * psi
        centres, variances = means * counts * psi / trust, psi / trust
        misses = means - centres
        misfit = scatter.trace() + (counts * means * misses + trust.log()).sum()
        # The triangle of a QR factorisation has the determinant, at no risk of overflow.
        volume = torch.linalg.qr(matrix, "r").R.diagonal().abs().log().sum()
        return {
            "between": centres.T @ centres + variances.sum(0).diag(),
            "within": scatter + misses.T @ (counts * misses) + (counts * variances).sum(0).diag(),
            "classes": psi.new_tensor(len(means)),
            "frames": counts.sum(),
            "objective": counts.sum() * (volume - len(psi) * math.log(2 * math.pi) / 2)
            - misfit / 2,
        }

    def m_step(self, sums: Sums) -> None:
        matrix = as_float64(self.projection.matrix())
        within, between = sums["within"] / sums["frames"], sums["between"] / sums["classes"]
        # The input space's sphere, as it looks in these coordinates.
        sphere = matrix.T @ matrix
        white = torch.linalg.cholesky_ex(sphere).L
        size = torch.cholesky_solve(within + between, white).trace() / len(sphere) + LEAST_VARIANCE
        turn, psi = diagonalise(within.lerp(size * sphere, self.projection.shrinkage), between)
        self.projection.restart(self.projection.mean, matrix @ turn)
        self.spread.copy_(psi.sqrt())
