"""The statistics of short blocks, projected as soon as they are taken.

A block has few frames, so its statistics are far larger than the frames and posteriors that they
come from. They are therefore never kept: both passes make them a cacheful at a time.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ivtorch.functional.product import chunk_length, chunked, full_precision, multiply


class _ProjectedMoments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frames: Tensor, posteriors: Tensor, matrix: Tensor) -> Tensor:
        ctx.save_for_backward(frames, posteriors, matrix)
        ctx.step = step = chunk_length(len(matrix), matrix.device)
        with full_precision(matrix.device):
            chunks = zip(chunked(frames, step), chunked(posteriors, step), strict=True)
            return torch.cat([multiply((x.mT @ gamma).flatten(1), matrix) for x, gamma in chunks])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, Tensor]:
        frames, posteriors, matrix = ctx.saved_tensors
        d_frames, d_posteriors, d_matrix = [], [], torch.zeros_like(matrix)
        chunks = (x.split(ctx.step) for x in (frames, posteriors, gradient.contiguous()))
        with full_precision(matrix.device):
            for x, gamma, d_projected in zip(*chunks, strict=True):
                d_matrix.addmm_((x.mT @ gamma).flatten(1).T, d_projected)
                d_moments = multiply(d_projected, matrix.T).view(len(x), x.shape[2], -1)
                d_posteriors.append(x @ d_moments)
                if ctx.needs_input_grad[0]:
                    d_frames.append(gamma @ d_moments.mT)
        return torch.cat(d_frames) if d_frames else None, torch.cat(d_posteriors), d_matrix


def projected_moments(frames: Tensor, posteriors: Tensor, matrix: Tensor) -> Tensor:
    """`Σ_t Σ_c γ_tc x_tᵀ T_c` of each block: `(N, T, D)`, `(N, T, C)`, `(D, C, R)` → `(N, R)`."""
    return _ProjectedMoments.apply(frames, posteriors, matrix.flatten(0, 1))
