"""Clips of any lengths, as padded batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ivtorch.functional.transfer import sent
from ivtorch.runtime.progress import track
from ivtorch.runtime.threads import side_by_side
from ivtorch.runtime.waveforms import Waveform, load_ahead

# About 32 clips of 5 s at 16 kHz.
_BATCH_SAMPLES = 2_600_000
_BATCH_CLIPS = 256
_GPU_FACTOR = 8
# A batch's shortest clip has at least this share of the length of its longest.
_LEAST_FILL = 0.7


def pad(clips: Sequence[Tensor], device: torch.device | None = None) -> tuple[Tensor, Tensor]:
    """Zero-padded values `(B, longest, ...)` on the device, and lengths `(B,)` on the CPU."""
    lengths = torch.tensor([len(clip) for clip in clips])
    if lengths.min() == lengths.max():
        return sent(torch.stack(list(clips)) if clips[1:] else clips[0][None], device), lengths
    return sent(pad_sequence(list(clips), batch_first=True), device), lengths


def batch_indices(
    waveforms: Sequence[Waveform], device: torch.device | None = None
) -> list[list[int]]:
    """Batches of clips of like length, each with a bounded number of padded samples."""
    lengths = [len(waveform) for waveform in waveforms]
    batches: list[list[int]] = []
    factor = _GPU_FACTOR if device and device.type == "cuda" else 1
    longest = room = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        if room <= 0 or lengths[index] < _LEAST_FILL * longest:
            batches.append([])
            longest = max(1, lengths[index])
            room = min(factor * _BATCH_CLIPS, factor * _BATCH_SAMPLES // longest)
        batches[-1].append(index)
        room -= 1
    return batches


def padded_batches(
    clips: Sequence[Waveform], device: torch.device | None, description: str
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    """The numbers of each batch's clips, their padded values, and their lengths."""
    batches = batch_indices(clips, device)
    audio = load_ahead([clips[index] for index in batch] for batch in batches)
    for batch, values in zip(track(batches, description), audio, strict=True):
        yield batch, *pad(values, device)


def map_batches[Row](
    function: Callable[[Tensor, Tensor], Iterable[Row]],
    clips: Sequence[Waveform],
    device: torch.device | None = None,
    model: nn.Module | None = None,
) -> list[Row]:
    """Each clip's row of `function(values, lengths)`, which is given padded batches.

    If the function only runs this `model`, batches may run side by side.
    """

    def numbered(batch: tuple[list[int], Tensor, Tensor]) -> dict[int, Row]:
        return dict(zip(batch[0], function(*batch[1:]), strict=True))

    parts = side_by_side(numbered, padded_batches(clips, device, "Clips"), model)
    rows = {index: row for part in parts for index, row in part.items()}
    return [rows[index] for index in range(len(clips))]
