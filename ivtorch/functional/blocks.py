"""Statistics add up over time: frames are aligned once, in blocks, and a window sums its blocks."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_exporting

from ivtorch.functional.transfer import sent


def ragged_range(sizes: Tensor) -> tuple[Tensor, Tensor]:
    """Each item's group and its place in it: `[2, 3]` → `[0, 0, 1, 1, 1]`, `[0, 1, 0, 1, 2]`."""
    groups = torch.repeat_interleave(sizes)
    return groups, torch.arange(groups.shape[0], device=sizes.device) - starts_of(sizes)[groups]


def starts_of(sizes: Tensor) -> Tensor:
    """Where each group begins when they are laid end to end."""
    return sizes.cumsum(0) - sizes


def cut_blocks(
    values: Tensor, lengths: Tensor, blocks: Tensor, lost: int = 0
) -> tuple[Tensor, Tensor]:
    """Cut sequence b of `(B, T, D)` evenly into `blocks[b]` blocks, leaving out the padding.

    `lost` frames are missing, half at each end, since they would reach past the audio. They are
    counted, so that each frame goes to the block that its middle lies in.
    Returns frames `(all blocks, longest block, D)`, and a mask of the real ones.
    """
    clip, place = ragged_range(blocks.to(lengths.device))
    length, count = lengths[clip, None], blocks.to(lengths.device)[clip, None]
    start, end = ((place[:, None] + n) * (length + lost) // count - lost // 2 for n in (0, 1))
    steps = start + torch.arange((end - start).max().item(), device=lengths.device)
    real = (steps >= 0) & (steps < end.minimum(length))
    if not is_exporting() and steps.numel() == values.shape[:2].numel() and real.all():
        return values.reshape(*steps.shape, -1), values.new_ones(steps.shape, dtype=torch.bool)
    rows = (steps.clamp(min=0).minimum(length - 1) + clip[:, None] * values.shape[1]).flatten()
    frames = values.flatten(0, 1).index_select(0, sent(rows, values.device))
    return frames.unflatten(0, steps.shape), sent(real, values.device)


class Runs(NamedTuple):
    """Runs of successive blocks, the blocks of all clips being numbered through."""

    blocks: Tensor
    """How many each clip is cut into, `(B,)`."""
    first: Tensor
    size: Tensor

    @classmethod
    def whole(cls, blocks: Tensor) -> "Runs":
        """One run a clip."""
        return cls(blocks, starts_of(blocks), blocks)

    def with_windows(self, width: int) -> tuple["Runs", Tensor]:
        """Append every run of `width` blocks, or a shorter clip whole; and count them by clip."""
        windows = (self.blocks - width).clamp(min=0) + 1
        clip, place = ragged_range(windows)
        first = torch.cat([self.first, starts_of(self.blocks)[clip] + place])
        size = torch.cat([self.size, self.blocks[clip].clamp(max=width)])
        return Runs(self.blocks, first, size), windows

    def sum(self, values: Tensor) -> Tensor:
        """`(all blocks, ...)` → `(runs, ...)`."""
        run, place = ragged_range(self.size)
        members, offsets = (
            sent(x, values.device) for x in (self.first[run] + place, starts_of(self.size))
        )
        sums = torch.nn.functional.embedding_bag(members, values.flatten(1), offsets, mode="sum")
        return sums.unflatten(1, values.shape[1:])
