"""The posterior of the latent vector w in `supervector = m + T w`, from whitened statistics.

    L = I + Σ_c N_c T_cᵀ T_c        w = L⁻¹ Σ_c T_cᵀ F_c        Cov[w] = L⁻¹

Symmetric matrices are packed to their lower triangles, which halves the product with the counts.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ivtorch.functional.product import chunk_length, full_precision, multiply

# With fewer clips a chunk, reading the packed matrices would take longer than multiplying them.
_MIN_CHUNK = 128


@lru_cache(maxsize=16)
def _triangle(rank: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Where each packed entry lies in the flat square, and each square entry in the triangle."""
    rows, columns = torch.tril_indices(rank, rank)
    places = torch.empty(rank, rank, dtype=torch.long)
    places[rows, columns] = places[columns, rows] = torch.arange(len(rows))
    return (rows * rank + columns).to(device), places.flatten().to(device)


def pack(symmetric: Tensor) -> Tensor:
    """`(N, R, R)` → `(N, R(R+1)/2)`."""
    entries, _ = _triangle(symmetric.shape[-1], symmetric.device)
    return symmetric.flatten(1).gather(1, entries.expand(len(symmetric), -1))


def unpack(packed: Tensor, rank: int) -> Tensor:
    """`(N, R(R+1)/2)` → `(N, R, R)`."""
    _, places = _triangle(rank, packed.device)
    return packed.gather(1, places.expand(len(packed), -1)).unflatten(1, (rank, rank))


def _solve(upper: Tensor, vectors: Tensor) -> Tensor:
    """`(UᵀU)⁻¹ v`: `(N, R, R)`, `(N, R)` → `(N, R)`."""
    halfway = torch.linalg.solve_triangular(upper.mT, vectors[..., None], upper=False)
    return torch.linalg.solve_triangular(upper, halfway, upper=True)[..., 0]


def packed_grams(matrix: Tensor) -> Tensor:
    """Each `T_cᵀ T_c`: `(D, C, R)` → `(C, R(R+1)/2)`."""
    with torch.no_grad(), full_precision(matrix.device):
        parts = matrix.split(max(8, chunk_length(matrix.shape[-1] ** 2, matrix.device)), 1)
        return torch.cat([pack(part.permute(1, 2, 0) @ part.transpose(0, 1)) for part in parts])


def _posteriors(
    counts: Tensor, sums: Tensor, matrix: Tensor, grams: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """The means w and the Cholesky factors U of `L = UᵀU`, chunk by chunk."""
    rank = matrix.shape[-1]
    grams = packed_grams(matrix) if grams is None else grams
    projected = multiply(sums.flatten(1), matrix.flatten(0, 1))
    step = max(_MIN_CHUNK, chunk_length(rank * rank, matrix.device))
    for chunk_counts, chunk_projected in zip(
        counts.split(step), projected.split(step), strict=True
    ):
        precision = unpack(multiply(chunk_counts.contiguous(), grams), rank)
        precision.diagonal(dim1=1, dim2=2).add_(1)
        # The transpose of a symmetric matrix is itself, already in LAPACK's column order.
        upper = torch.linalg.cholesky_ex(precision.mT, upper=True).L
        yield _solve(upper, chunk_projected), upper


class _PosteriorMean(torch.autograd.Function):
    """With `u = L⁻¹ ∂w`, one more solve with the same factor:

    `∂F_c = T_c u`,  `∂N_c = −(T_c u)·(T_c w)`,  `∂T_c = (F_c − N_c T_c w) uᵀ − N_c T_c u wᵀ`.
    """

    @staticmethod
    def forward(
        ctx: Any, counts: Tensor, sums: Tensor, matrix: Tensor, grams: Tensor | None, keep: bool
    ) -> Tensor:
        chunks, factors = [], []
        with full_precision(matrix.device):
            for chunk, upper in _posteriors(counts, sums, matrix, grams):
                chunks.append(chunk)
                if keep:
                    factors.append(upper)
        means = torch.cat(chunks)
        ctx.save_for_backward(counts, sums, matrix, means, *factors)
        return means

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        counts, sums, matrix, means, *factors = ctx.saved_tensors
        with full_precision(matrix.device):
            solved = torch.cat(list(map(_solve, factors, gradient.split(len(factors[0])))))
            loadings = matrix.flatten(0, 1).T
            d_sums = multiply(solved, loadings).view_as(sums)
            offsets = multiply(means, loadings).view_as(sums)
            residuals = torch.addcmul(sums, counts[:, None], offsets, value=-1)
            d_matrix = multiply(solved.T, residuals.flatten(1))
            d_matrix -= multiply(means.T, (counts[:, None] * d_sums).flatten(1))
            return (
                -offsets.mul_(d_sums).sum(1),
                d_sums,
                d_matrix.T.reshape(matrix.shape),
                None,
                None,
            )


def posterior_mean(
    counts: Tensor, sums: Tensor, matrix: Tensor, grams: Tensor | None = None
) -> Tensor:
    """Differentiable i-vectors: `(N, C)`, `(N, D, C)`, `(D, C, R)` → `(N, R)`.

    `grams` are the matrix's `packed_grams`, if they are at hand.
    """
    keep = torch.is_grad_enabled() and any(x.requires_grad for x in (counts, sums, matrix))
    return _PosteriorMean.apply(counts, sums, matrix, grams, keep)


def posterior_moments(
    counts: Tensor, sums: Tensor, matrix: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """w `(N, R)`, packed `E[w wᵀ] = L⁻¹ + w wᵀ`, and evidence `(wᵀ L w − ln |L|) / 2` `(N,)`."""
    chunks = []
    with torch.no_grad(), full_precision(matrix.device):
        for means, upper in _posteriors(counts, sums, matrix, None):
            second = torch.cholesky_inverse(upper, upper=True).mT
            second.addcmul_(means[:, :, None], means[:, None, :])
            fit = (means[:, None, :] @ upper.mT).square().sum((1, 2)) / 2
            chunks.append((means, pack(second), fit - upper.diagonal(0, 1, 2).log().sum(1)))
    means, second, evidence = map(torch.cat, zip(*chunks, strict=True))
    return means, second, evidence
