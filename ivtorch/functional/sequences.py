"""Operations on padded sequences `(B, T, D)` whose results never depend on the padding.

Lengths `(B,)` may stay on the CPU while the values are on a GPU, which saves host syncs.
"""

import torch
from torch import Tensor
from torch.compiler import is_exporting

from ivtorch.functional.product import widest_float
from ivtorch.functional.transfer import sent


def valid_mask(values: Tensor, lengths: Tensor) -> Tensor:
    """`(B, T)`: true before each sequence's end."""
    steps = torch.arange(values.shape[1], device=values.device)
    return steps < sent(lengths, values.device)[:, None]


def may_be_shorter(lengths: Tensor, least: int) -> bool:
    """Whether any sequence is. An exported graph has to allow for it."""
    return is_exporting() or int(lengths.min()) < least


def take(values: Tensor, steps: Tensor) -> Tensor:
    """`out[b, ...] = values[b, steps[b, ...]]`: `(B, T, D)`, `(B, ...)` → `(B, ..., D)`."""
    offsets = torch.arange(len(values), device=steps.device)[:, None] * values.shape[1]
    rows = sent((steps.flatten(1) + offsets).flatten(), values.device)
    return values.flatten(0, 1).index_select(0, rows).unflatten(0, steps.shape)


def hold_edges(values: Tensor, lengths: Tensor, before: int, after: int) -> Tensor:
    """Extend each sequence with copies of its first and last frame: `(B, before+T+after, D)`."""
    steps = torch.arange(-before, values.shape[1] + after, device=lengths.device).clamp(min=0)
    return take(values, steps.minimum(lengths[:, None] - 1))


def deltas(values: Tensor, lengths: Tensor) -> Tensor:
    """Slopes over five frames: `Δ_t = (x_{t+1} − x_{t−1} + 2 (x_{t+2} − x_{t−2})) / 10`."""
    held = hold_edges(values, lengths, 2, 2)
    return torch.add(held[:, 3:-1] - held[:, 1:-3], held[:, 4:] - held[:, :-4], alpha=2) * 0.1


def sliding_mean(values: Tensor, lengths: Tensor, width: int) -> Tensor:
    """Mean of the `width` frames around each frame, the span moved to lie inside the sequence.

    Returns `(B, T, D)`, or `(B, 1, D)` when one span covers every sequence.
    """
    sizes = lengths.clamp(max=width)[:, None]
    if not is_exporting() and values.shape[1] <= width:
        sums = values.where(valid_mask(values, lengths)[..., None], 0).sum(1, keepdim=True)
    else:
        starts = torch.arange(values.shape[1], device=lengths.device) - width // 2
        starts = starts.clamp(min=0).minimum(lengths[:, None] - sizes)
        sums = take(_span_sums(values, lengths, width, width - 1), starts)
    return sums / sent(sizes[..., None], sums.device)


def trailing_mean(values: Tensor, lengths: Tensor, width: int, ahead: int) -> Tensor:
    """Mean of the `width` frames that end `ahead` frames after each, as far as they exist.

    `(B, T, D)` → `(B, T, D)`. Live input need not wait for more than `ahead` frames.
    """
    ends = torch.arange(values.shape[1], device=values.device) + (ahead + 1)
    counts = ends.minimum(sent(lengths, values.device)[:, None]) - (ends - width).clamp(min=0)
    return _span_sums(values, lengths, width, ahead) / counts.clamp(min=1)[..., None]


def _span_sums(values: Tensor, lengths: Tensor, width: int, ahead: int) -> Tensor:
    """Of the real ones among the `width` frames that end `ahead` frames after each."""
    # A running sum is several times faster along the last axis.
    rows = values.mT.where(valid_mask(values, lengths)[:, None], 0)
    padded = torch.nn.functional.pad(rows, (width - ahead, ahead))
    running = padded.cumsum(2, dtype=widest_float(values.device))
    return (running[..., width:] - running[..., :-width]).to(values.dtype).mT
