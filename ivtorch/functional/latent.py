"""The posterior of the latent vector w in `supervector = m + T w`, from whitened statistics.

L = I + Σ_c N_c T_cᵀ T_c        w = L⁻¹ Σ_c T_cᵀ F_c        Cov[w] = L⁻¹
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ivtorch.functional.product import chunk_length, full_precision, multiply
from ivtorch.functional.symmetric import Bands, bands_of, cholesky, gram_bands, inverse, solve

# With fewer clips at a time, reading the matrix's products would take longer than using them.
_LEAST_CLIPS, _LEAST_FACTORED = 128, 4


def _solve(lower: Tensor, vectors: Tensor) -> Tensor:
    return solve(lower, vectors[..., None])[..., 0]


def matrix_grams(matrix: Tensor) -> Bands:
    """Each `T_cᵀ T_c`, from `(D, C, R)`."""
    with torch.no_grad(), full_precision(matrix.device):
        return list(gram_bands(matrix.transpose(0, 1)))


def _posteriors(
    counts: Tensor, sums: Tensor, matrix: Tensor, grams: Bands | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """The means w and the Cholesky factors K of `L = K Kᵀ`, chunk by chunk."""
    step = max(_LEAST_FACTORED, chunk_length(matrix.shape[-1] ** 2, matrix.device))
    clips = max(_LEAST_CLIPS, step)
    if grams is None and len(counts) > clips:
        grams = matrix_grams(matrix)
    projected = multiply(sums.flatten(1), matrix.flatten(0, 1))
    for some, vectors in zip(counts.split(clips), projected.split(clips), strict=True):
        precisions = [
            multiply(some.contiguous(), band.flatten(1)).unflatten(1, band.shape[1:]).split(step)
            for band in grams or gram_bands(matrix.transpose(0, 1))
        ]
        for part, *bands in zip(vectors.split(step), *precisions, strict=True):
            lower = cholesky(bands, 1.0)
            yield _solve(lower, part), lower


class _PosteriorMean(torch.autograd.Function):
    """With `u = L⁻¹ ∂w`, one more solve with the same factor:

    `∂F_c = T_c u`,  `∂N_c = −(T_c u)·(T_c w)`,  `∂T_c = (F_c − N_c T_c w) uᵀ − N_c T_c u wᵀ`.
    """

    @staticmethod
    def forward(
        ctx: Any, counts: Tensor, sums: Tensor, matrix: Tensor, grams: Bands | None, keep: bool
    ) -> Tensor:
        chunks, factors = [], []
        with full_precision(matrix.device):
            for chunk, lower in _posteriors(counts, sums, matrix, grams):
                chunks.append(chunk)
                if keep:
                    factors.append(lower)
        means = torch.cat(chunks)
        ctx.save_for_backward(counts, sums, matrix, means, *factors)
        return means

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        counts, sums, matrix, means, *factors = ctx.saved_tensors
        with full_precision(matrix.device):
            solved = torch.cat(
                list(map(_solve, factors, gradient.split([len(x) for x in factors])))
            )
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
    counts: Tensor, sums: Tensor, matrix: Tensor, grams: Bands | None = None
) -> Tensor:
    """Differentiable i-vectors: `(N, C)`, `(N, D, C)`, `(D, C, R)` → `(N, R)`.

    `grams` are the matrix's `matrix_grams`, if they are at hand.
    """
    keep = torch.is_grad_enabled() and any(x.requires_grad for x in (counts, sums, matrix))
    return _PosteriorMean.apply(counts, sums, matrix, grams, keep)


def posterior_moments(counts: Tensor, sums: Tensor, matrix: Tensor) -> tuple[Tensor, Bands, Tensor]:
    """w `(N, R)`, `E[w wᵀ] = L⁻¹ + w wᵀ`, and the evidence `(wᵀ L w − ln |L|) / 2` `(N,)`."""
    chunks = []
    with torch.no_grad(), full_precision(matrix.device):
        for means, lower in _posteriors(counts, sums, matrix, None):
            second = inverse(lower)
            second.addcmul_(means[:, :, None], means[:, None, :])
            fit = (means[:, None, :] @ lower).square().sum((1, 2)) / 2
            evidence = fit - lower.diagonal(0, 1, 2).log().sum(1)
            chunks.append((means, evidence, *(band.clone() for band in bands_of(second))))
    means, evidence, *bands = map(torch.cat, zip(*chunks, strict=True))
    return means, bands, evidence
