"""Voice activity from energy: which of a stream's frames count."""

import torch
from torch import Tensor, nn

from ivtorch.features import MFCC, Patches
from ivtorch.functional.sequences import take, valid_mask

_PIECE_SECONDS = 0.01
# Pieces on each side of a loud one that are kept with it, as in Kaldi's speaker recipes.
_CONTEXT = 2


def _piece_powers(waveforms: Tensor, lengths: Tensor, size: int) -> Tensor:
    """`(B, S)` → `(B, S // size)`, with zeros for the padding."""
    waveforms = nn.functional.pad(waveforms.detach(), (0, max(0, size - waveforms.shape[1])))
    pieces = waveforms.unfold(1, size, size)
    pieces = pieces.to(torch.promote_types(pieces.dtype, torch.float32))
    # Without its mean, a piece has neither offset nor rumble.
    power = (pieces - pieces.mean(2, keepdim=True)).square_().mean(2)
    return power.where(valid_mask(power, lengths // size), 0)


def active_pieces(waveforms: Tensor, lengths: Tensor, size: int, range_db: float) -> Tensor:
    """Whether each piece of `size` samples is near one with `power > mean power / 10^(dB/10)`.

    `(B, S)` → `(B, S // size)`. The mean is the clip's own, so its gain does not matter.
    """
    power = _piece_powers(waveforms, lengths, size)
    mean = power.sum(1, keepdim=True) / (lengths // size).clamp(min=1)[:, None].to(power)
    nearby = nn.functional.max_pool1d(power[:, None], 2 * _CONTEXT + 1, 1, _CONTEXT)[:, 0]
    return nearby > mean * 10 ** (-range_db / 10)


def part_level(samples: Tensor, sample_rate: int) -> Tensor:
    """The number of a part's pieces, their summed power, and the highest: `(S,)` → `(3,)`."""
    size = round(_PIECE_SECONDS * sample_rate)
    (power,) = _piece_powers(samples[None], torch.tensor([len(samples)]), size)
    return torch.stack([power.new_tensor(len(power)), power.sum(), power.max()])


def active_parts(levels: Tensor, range_db: float) -> list[bool]:
    """Whether each part holds a piece that is active by the whole recording's mean power."""
    pieces, sums, peaks = levels.T
    return (peaks >= sums.sum() / pieces.sum() * 10 ** (-range_db / 10)).tolist()


def active_frames(
    module: nn.Module,
    audio: tuple[Tensor, Tensor],
    features: tuple[Tensor, Tensor],
    sample_rate: int,
    range_db: float,
) -> Tensor:
    """`(B, T)`: the module's frames whose middle lies in an active piece of the padded audio."""
    (waveforms, lengths), (frames, counts) = audio, features
    size = round(_PIECE_SECONDS * sample_rate)
    places = _middles(module, frames.shape[1], counts, lengths) // size
    places = places.minimum((lengths[:, None] // size - 1).clamp(min=0))
    active = active_pieces(waveforms, lengths, size, range_db)
    return take(active[..., None], places)[..., 0] & valid_mask(frames, counts)


def _middles(module: nn.Module, frames: int, counts: Tensor, lengths: Tensor) -> Tensor:
    """Each frame's middle sample, `(T,)` or `(B, T)`. Other modules' frames are evenly spread."""
    steps = torch.arange(frames, device=lengths.device)
    if not isinstance(module, MFCC | Patches):
        return (2 * steps + 1) * lengths[:, None] // (2 * counts[:, None]).clamp(min=1)
    hop, size = module.mel.hop, len(module.mel.window)
    if isinstance(module, Patches):
        steps = steps // len(module.positions) * module.time_step
        size += (module.width - 1) * hop
    return steps * hop + size // 2
