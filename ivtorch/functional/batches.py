"""Clips of any lengths, as padded batches."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

# About 32 clips of 5 s at 16 kHz.
_BATCH_SAMPLES = 2_600_000
_BATCH_CLIPS = 256
# A batch's shortest clip has at least this share of the length of its longest.
_LEAST_FILL = 0.7


def pad(clips: Sequence[Tensor], device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Zero-padded values `(B, longest, ...)` on the device, and lengths `(B,)` on the CPU."""
    lengths = torch.tensor([len(clip) for clip in clips])
    return pad_sequence(list(clips), batch_first=True).to(device), lengths


def unpad(values: Tensor, lengths: Tensor) -> list[Tensor]:
    return [clip[:length] for clip, length in zip(values, lengths.tolist(), strict=True)]


def batch_indices(waveforms: Sequence[Tensor]) -> list[list[int]]:
    """Batches of clips of like length, each with a bounded number of padded samples."""
    lengths = [len(waveform) for waveform in waveforms]
    batches: list[list[int]] = []
    longest = room = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if room <= 0 or lengths[index] < _LEAST_FILL * longest:
            batches.append([])
            longest = max(1, lengths[index])
            room = min(_BATCH_CLIPS, _BATCH_SAMPLES // longest)
        batches[-1].append(index)
        room -= 1
    return batches


def map_batches(
    function: Callable[[Tensor, Tensor], Iterable[Tensor]],
    clips: Sequence[Tensor],
    device: torch.device | None = None,
) -> list[Tensor]:
    """Each clip's row of `function(values, lengths)`, which is given padded batches."""
    rows: dict[int, Tensor] = {}
    for batch in batch_indices(clips):
        rows |= zip(batch, function(*pad([clips[i] for i in batch], device)), strict=True)
    return [rows[index] for index in range(len(clips))]
