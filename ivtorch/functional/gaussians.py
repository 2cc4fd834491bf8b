"""Gaussian mixtures as two products: one for the densities, one for the moments.

Both are linear in a frame's P terms: `[1, x, x²]` for diagonal covariances, followed for full
ones by the products of different values. The width of the coefficients tells which it is.
Logarithms are to base 2 throughout, because `exp2` takes half the time of `exp`.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ivtorch.functional.product import as_float64, chunk_length, full_precision, multiply, product
from ivtorch.functional.quadratic import pair_coefficients, pair_products

LN2 = math.log(2)
# Terms this far below the largest are lost even in float64, and flooring them avoids denormals.
_FLOOR = -60.0
# A frame's pairs count as a row of this width, which gives a core 1,024 frames at a time. They
# outgrow the cache, but with fewer frames, reading the coefficients would cost more.
_FULL_ROW = 512


def _is_full(dim: int, terms: int) -> bool:
    return terms > 1 + 2 * dim


def _chunk_length(frames: Tensor, components: int, terms: int) -> int:
    """Twice a cacheful of rows: the products dominate here, and each has a set-up cost."""
    widest = max(components, _FULL_ROW * _is_full(frames.shape[-1], terms))
    return chunk_length(frames.shape[1:-1].numel() * widest // 2, frames.device)


def expand(frames: Tensor, terms: int = 0) -> Tensor:
    """`x → [1, x, x²]`, or with all `pair_products` if there are more terms: `(..., P)`."""
    dim, ones = frames.shape[-1], torch.ones_like(frames[..., :1])
    if not _is_full(dim, terms):
        return torch.cat([ones, frames, frames * frames], -1)
    if frames.requires_grad:
        return torch.cat([ones, frames, pair_products(frames)], -1)
    expanded = frames.new_empty(*frames.shape[:-1], terms)
    expanded[..., : 1 + dim] = torch.cat([ones, frames], -1)
    pair_products(frames, out=expanded[..., 1 + dim :])
    return expanded


def coefficients(log_weights: Tensor, means: Tensor, log_variances: Tensor) -> Tensor:
    """W with `[1, x, x²] · W_c = log₂ π_c N(x; μ_c, σ²_c)`.

    `(..., C)`, `(..., C, D)`, `(..., C, D)` → `(..., C, 1+2D)`.
    """
    precisions = torch.exp(-log_variances)
    spread = (means.square() * precisions + log_variances + math.log(2 * math.pi)).sum(-1)
    constant = log_weights - spread / 2
    return torch.cat([constant[..., None], means * precisions, -precisions / 2], -1) / LN2


def full_coefficients(log_weights: Tensor, means: Tensor, whitening: Tensor) -> Tensor:
    """W with `expand(x) · W_c = log₂ π_c N(x; μ_c, (A_cᵀ A_c)⁻¹)`, for a triangular A.

    `(C,)`, `(C, D)`, `(C, D, D)` → `(C, P)`.
    """
    with full_precision(means.device):
        whitened = whitening @ means[..., None]
        linear, precisions = (whitening.mT @ whitened)[..., 0], whitening.mT @ whitening
    spread = whitened[..., 0].square() - 2 * whitening.diagonal(0, 1, 2).log()
    constant = log_weights - (spread + math.log(2 * math.pi)).sum(-1) / 2
    return torch.cat([constant[:, None], linear, -pair_coefficients(precisions) / 2], -1) / LN2


def exponentiate_(scores: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Overwrite s with `2^(s − max s)`; return its sum and `log₂ Σ 2^s`, keeping `dim`."""
    peak = scores.amax(dim, keepdim=True)
    total = scores.sub_(peak).clamp_(min=_FLOOR).exp2_().sum(dim, keepdim=True)
    return total, total.log2() + peak


def mixture_moments(frames: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """`Σ_t γ_tc expand(x_t)` `(C, P)` and `Σ_t ln p(x_t)`, in float64, without gradient.

    `frames` is `(T, D)` and `weights` comes from `coefficients`.
    """
    full = _is_full(frames.shape[-1], weights.shape[1])
    moments = as_float64(
        torch.zeros_like(weights.T) if full else weights.new_zeros(weights.T.shape)
    )
    likelihood = moments.new_zeros(())
    with torch.no_grad(), full_precision(frames.device):
        for chunk in frames.split(_chunk_length(frames, *weights.shape)):
            expanded = expand(chunk, weights.shape[1])
            densities = multiply(expanded, weights.T)
            total, log_total = exponentiate_(densities, -1)
            # Whichever factor is usually the narrow one is divided, and transposed.
            if full:
                moments += multiply(densities.div_(total).T, expanded).T.to(moments.device)
            else:
                moments += multiply(expanded.div_(total).T, densities).to(moments.device)
            likelihood += log_total.sum().to(moments.device)
    return moments.T, likelihood * LN2


def weighted_moments(frames: Tensor, posteriors: Tensor, terms: int) -> Tensor:
    """Differentiable `Σ_t γ_tc expand(x_t)` for given γ, as far as its first `terms` terms.

    `(N, T, D)`, `(N, T, C)` → `(N, terms, C)`.
    """
    step = _chunk_length(frames, posteriors.shape[-1], terms)
    chunks = zip(frames.split(step), posteriors.split(step), strict=True)
    with full_precision(frames.device):
        return torch.cat([expand(x, terms)[..., :terms].mT @ shares for x, shares in chunks])


def log_joints(frames: Tensor, weights: Tensor) -> Tensor:
    """Differentiable `ln π_c N(x_t; c)`: `(..., D)`, `(C, P)` → `(..., C)`."""
    rows, natural = frames.reshape(-1, frames.shape[-1]), (weights * LN2).T
    chunks = rows.split(_chunk_length(rows, *weights.shape))
    scores = [product(expand(chunk, len(natural)), natural) for chunk in chunks]
    return torch.cat(scores).view(*frames.shape[:-1], len(weights))


def mixture_likelihoods(frames: Tensor, weights: Tensor) -> Tensor:
    """`Σ_t ln p(x_t)` under each of M mixtures, in float64: `(T, D)`, `(M, C, P)` → `(M,)`."""
    sums = []
    with torch.no_grad(), full_precision(frames.device):
        for chunk in frames.split(_chunk_length(frames, *weights.shape[1:])):
            expanded = expand(chunk, weights.shape[2])
            logs = [exponentiate_(multiply(expanded, one.T), -1)[1] for one in weights]
            sums.append(as_float64(torch.cat(logs, 1)).sum(0))
    return torch.stack(sums).sum(0) * LN2


class _BlockMoments(torch.autograd.Function):
    """With `γ = softmax(s)` and `a = ∂/∂γ`, the scores' gradient is `γ (a − Σ_c γ a)`."""

    @staticmethod
    def forward(ctx: Any, expanded: Tensor, real: Tensor, weights: Tensor, width: int) -> Tensor:
        with full_precision(expanded.device):
            densities = multiply(expanded.flatten(0, 1), weights.T).unflatten(0, real.shape)
            total, _ = exponentiate_(densities, -1)
            share = real[..., None] / total
            shared = expanded[..., :width] * share
            ctx.save_for_backward(expanded, shared, densities, share, weights)
            return multiply(shared.mT, densities)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor, None]:
        expanded, shared, densities, share, weights = ctx.saved_tensors
        with full_precision(gradient.device):
            gradient = gradient.contiguous()
            d_scores = multiply(shared, gradient).mul_(densities)
            d_scores.addcmul_(densities, d_scores.sum(-1, keepdim=True) * share, value=-1)
            d_scores = d_scores.flatten(0, 1)
            d_weights = multiply(expanded.flatten(0, 1).T, d_scores).T * LN2
            if not ctx.needs_input_grad[0]:
                return None, None, d_weights, None
            d_expanded = multiply(d_scores, weights * LN2).view_as(expanded)
            d_expanded[..., : shared.shape[-1]] += multiply(densities, gradient.mT) * share
            return d_expanded, None, d_weights, None


def block_moments(frames: Tensor, real: Tensor, weights: Tensor, order: int = 1) -> Tensor:
    """Differentiable `Σ_t γ_tc [1, x_t]` of each block's real frames; order 2 has all P terms.

    `(N, T, D)`, `(N, T)`, `(C, P)` → `(N, 1+D or P, C)`.
    """
    step, terms = _chunk_length(frames, *weights.shape), weights.shape[1]
    width = terms if order == 2 else 1 + frames.shape[-1]
    chunks = zip(frames.split(step), real.split(step), strict=True)
    return torch.cat([_BlockMoments.apply(expand(x, terms), y, weights, width) for x, y in chunks])
