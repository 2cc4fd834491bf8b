"""Elizalde's treatment of frames `(B, T, D)`: repeats removed, then short-time Gaussianisation."""

import torch
from torch import Tensor

from ivtorch.functional.product import chunk_length
from ivtorch.functional.sequences import sliding_mean, take, valid_mask

# Frames that differ by less are the same, but for rounding.
_SAME = 1e-4


def drop_repeats(values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Keep the first of each run of identical frames."""
    kept = valid_mask(values, lengths)
    kept[:, 1:] &= values.detach().diff(dim=1).abs_().amax(2) > _SAME
    lengths = kept.sum(1).to(lengths.device)
    return take(values, (~kept).argsort(dim=1, stable=True)[:, : int(lengths.max())]), lengths


def warp(values: Tensor, lengths: Tensor, reach: int) -> Tensor:
    """`Φ⁻¹((r − ½) / n)`, r being a value's rank among the n frames within `reach` of it.

    Ties share their mean rank. Ranks have no slope, so the gradient is that of dividing by the
    local spread, which is what warping amounts to for Gaussian values.
    """
    valid = valid_mask(values, lengths)[..., None]
    # Gaps of NaN, whose sign is zero, keep the clips apart when they are laid end to end.
    line = values.detach().where(valid, torch.nan)
    line = torch.nn.functional.pad(line, (0, 0, 0, reach), value=torch.nan).flatten(0, 1)
    signs, last = torch.zeros_like(line), len(line) - reach
    step = chunk_length(4 * line.shape[1], line.device)
    for start in range(0, last, step):
        end = min(last, start + step)
        own, own_signs = line[start:end], signs[start:end]
        order = torch.empty_like(own)
        for lag in range(1, reach + 1):
            torch.sub(own, line[start + lag : end + lag], out=order).sign_()
            own_signs += order
            signs[start + lag : end + lag] -= order
    signs = signs.unflatten(0, (len(values), -1))[:, : values.shape[1]]
    steps = torch.arange(values.shape[1], device=lengths.device)
    counts = steps.clamp(max=reach) + (lengths[:, None] - 1 - steps).clamp(0, reach) + 1
    warped = (signs / counts[..., None].to(signs)).erfinv_().mul_(2**0.5)
    if not values.requires_grad:
        return warped
    mean, power = (sliding_mean(values.detach() ** k, lengths, 2 * reach + 1) for k in (1, 2))
    return warped + (values - values.detach()) * (power - mean.square()).clamp(min=1e-2).rsqrt()
