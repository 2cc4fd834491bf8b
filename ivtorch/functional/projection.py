"""The statistics of short blocks, projected as soon as they are taken.

A block has few frames, so its statistics are far larger than the frames that they come from.
They are therefore made a cacheful at a time, and kept only for a gradient.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ivtorch.functional.gaussians import LN2, expand, exponentiate_
from ivtorch.functional.product import chunk_length, chunked, full_precision, multiply


class _ProjectedMoments(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, expanded: Tensor, real: Tensor, weights: Tensor, matrix: Tensor, damping: float
    ) -> tuple[Tensor, Tensor]:
        with full_precision(matrix.device):
            posteriors = multiply(expanded.flatten(0, 1), weights.T).unflatten(0, real.shape)
            total, _ = exponentiate_(posteriors, -1)
            counts = posteriors.mul_(real[..., None] / total).sum(1)
            shrinkage = (counts[:, None] + 1) ** -damping
            moments = (expanded[..., : len(matrix)].mT @ (posteriors * shrinkage)).flatten(1)
            ctx.save_for_backward(expanded, posteriors, counts, shrinkage, moments, weights, matrix)
            ctx.damping = damping
            return multiply(moments, matrix.flatten(0, 1)), counts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_sums: Tensor, d_counts: Tensor) -> tuple[Tensor | None, ...]:
        expanded, posteriors, counts, shrinkage, moments, weights, matrix = ctx.saved_tensors
        with full_precision(matrix.device):
            d_sums, terms = d_sums.contiguous(), len(matrix)
            d_matrix = multiply(d_sums.T.contiguous(), moments).T.reshape(matrix.shape)
            d_moments = multiply(d_sums, matrix.flatten(0, 1).T).unflatten(1, (terms, -1))
            # With a = ∂/∂γ, the scores' gradient is γ (a − Σ_c γ a). The counts add to a.
            d_scores = (expanded[..., :terms] @ d_moments).mul_(shrinkage).mul_(posteriors)
            d_counts = d_counts - ctx.damping * d_scores.sum(1) / (counts + 1)
            d_scores.addcmul_(posteriors, d_counts[:, None])
            d_scores.addcmul_(posteriors, d_scores.sum(-1, keepdim=True), value=-1)
            d_scores, d_expanded = d_scores.flatten(0, 1), None
            d_weights = multiply(expanded.flatten(0, 1).T, d_scores).T * LN2
            if ctx.needs_input_grad[0]:
                d_expanded = multiply(d_scores, weights * LN2).view_as(expanded)
                d_expanded[..., :terms] += (posteriors * shrinkage) @ d_moments.mT
        return d_expanded, None, d_weights, d_matrix, None


def projected_moments(
    frames: Tensor, real: Tensor, weights: Tensor, matrix: Tensor, damping: float
) -> tuple[Tensor, Tensor]:
    """`Σ_c (N_c + 1)^−damping Σ_t γ_tc expand(x_t)ᵀ T_c` of each block's real frames, and N.

    `weights` are a diagonal mixture's `coefficients`. The matrix covers the first K terms.
    `(N, T, D)`, `(N, T)`, `(C, P)`, `(K, C, R)` → `(N, R)`, `(N, C)`.
    """
    step = chunk_length(matrix.shape[:2].numel() // 2, matrix.device)
    chunks = zip(chunked(frames, step), chunked(real, step), strict=True)
    parts = [_ProjectedMoments.apply(expand(x), y, weights, matrix, damping) for x, y in chunks]
    sums, counts = map(torch.cat, zip(*parts, strict=True))
    return sums, counts
