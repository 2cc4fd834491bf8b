"""Linear maps of i-vectors that are fitted in closed form, and that gradients can then adjust."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from ivtorch.functional.product import as_float64, product
from ivtorch.runtime.errors import require

# A unit of `change` is this share of a typical entry of the closed form.
_CHANGE_UNIT = 0.02
LEAST_VARIANCE = 1e-12


class Classes(NamedTuple):
    """What labelled vectors say about their J classes, in float64."""

    counts: Tensor
    """`(J,)`."""
    means: Tensor
    """`(J, R)`."""
    scatter: Tensor
    """`Σ_j Σ_x (x − m_j)(x − m_j)ᵀ`: `(R, R)`."""

    @classmethod
    def of(cls, vectors: Tensor, targets: Tensor) -> "Classes":
        """`(N, R)`, `(N, K)`. Background is a class, and several labels share their vector."""
        vectors, targets = as_float64(vectors.detach()), as_float64(targets)
        shares = torch.cat([targets, ~targets.any(1, keepdim=True)], 1)
        shares = shares[:, shares.any(0)] / shares.sum(1, keepdim=True)
        counts = shares.sum(0)
        means = shares.T @ vectors / counts[:, None]
        return cls(counts, means, vectors.T @ vectors - means.T * counts @ means)

    def covariances(self, shrinkage: float) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, and the within-class (shrunk) and between-class covariances."""
        weights = self.counts / self.counts.sum()
        offsets = self.means - (mean := weights @ self.means)
        within, between = self.scatter / self.counts.sum(), offsets.T * weights @ offsets
        size = (within + between).trace() / len(mean) + LEAST_VARIANCE
        return mean, within.lerp(size * torch.eye(len(mean)).to(mean), shrinkage), between


def whitening(covariance: Tensor) -> Tensor:
    """A with `Aᵀ Σ A = I`."""
    lower = torch.linalg.cholesky_ex(covariance).L
    return torch.linalg.solve_triangular(lower.T, torch.eye(len(lower)).to(lower), upper=True)


def diagonalise(within: Tensor, between: Tensor) -> tuple[Tensor, Tensor]:
    """A and ψ, falling, with `Aᵀ W A = I` and `Aᵀ B A = diag ψ`. B is never inverted."""
    white = whitening(within)
    values, directions = torch.linalg.eigh(white.T @ between @ white)
    return (white @ directions).flip(1), values.flip(0).clamp(min=0)


def length_normalise(vectors: Tensor) -> Tensor:
    """`x / |x|` along the last axis."""
    return nn.functional.normalize(vectors, dim=-1)


def cosine_scores(vectors: Tensor, models: Tensor) -> Tensor:
    """`(..., R)`, `(K, R)` → `(..., K)`."""
    return length_normalise(vectors) @ length_normalise(models).T


class Projection(nn.Module):
    """`(x − mean) (start + change)`. Descent moves `change`, so that L2 draws towards the start.

    Args:
        dim: R, the length of a vector.
        shrinkage: The share of the within-class covariance that is replaced by a sphere, which
            keeps it invertible with few clips.
    """

    mean: Tensor
    start: Tensor

    def __init__(self, dim: int, shrinkage: float = 0.1) -> None:
        super().__init__()
        require(0 < shrinkage <= 1, "shrinkage must be above 0 and at most 1")
        self.shrinkage = shrinkage
        self.register_buffer("mean", torch.zeros(dim))
        self.register_buffer("start", torch.eye(dim))
        self.change = nn.Parameter(torch.zeros(dim, dim))

    def matrix(self, columns: int | None = None) -> Tensor:
        unit = _CHANGE_UNIT * self.start.norm() / len(self.start)
        return self.start[:, :columns] + unit * self.change[:, :columns]

    @torch.no_grad()
    def restart(self, mean: Tensor, matrix: Tensor) -> None:
        self.mean.copy_(mean)
        self.start.copy_(matrix)
        self.change.zero_()

    def forward(self, vectors: Tensor, columns: int | None = None) -> Tensor:
        """`(..., R)` → `(..., columns)`, by default R."""
        return product(vectors - self.mean, self.matrix(columns))


class WCCN(Projection):
    """Within-class covariance normalisation: afterwards, that covariance is the identity."""

    def initialise(self, vectors: Tensor, targets: Tensor) -> None:
        mean, within, _ = Classes.of(vectors, targets).covariances(self.shrinkage)
        self.restart(mean, whitening(within))


class LDA(Projection):
    """Projects vectors onto the `rank` directions that best tell the classes apart."""

    def __init__(self, dim: int, rank: int, shrinkage: float = 0.1) -> None:
        super().__init__(dim, shrinkage)
        self.rank = rank

    def initialise(self, vectors: Tensor, targets: Tensor) -> None:
        mean, within, between = Classes.of(vectors, targets).covariances(self.shrinkage)
        self.restart(mean, diagonalise(within, between)[0])

    def forward(self, vectors: Tensor, columns: int | None = None) -> Tensor:
        return super().forward(vectors, columns or self.rank)
