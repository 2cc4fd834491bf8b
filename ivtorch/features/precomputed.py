"""Frames that another program computed."""

from torch import Tensor, nn

from ivtorch.runtime.errors import require


class Precomputed(nn.Module):
    """Takes frames that are laid end to end, as `frames.flatten()` gives them, for a waveform.

    The model's sample rate is then `dim` times the frames in a second. So lengths, windows and
    batches mean what they mean for audio.

    Args:
        sample_rate: The number of values in a second.
        dim: The number of values in a frame.
    """

    def __init__(self, sample_rate: int, dim: int) -> None:
        super().__init__()
        require(
            dim > 0 and sample_rate % dim == 0,
            f"sample_rate {sample_rate} must be dim, {dim}, times the frames in a second",
        )
        self.dim = dim

    def forward(self, values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`(B, T·D)` → `(B, T, D)`, and the numbers of frames."""
        require(
            not (lengths % self.dim).any(), f"this model takes whole frames of {self.dim} values"
        )
        frames = values[:, : values.shape[1] // self.dim * self.dim]
        return frames.unflatten(1, (-1, self.dim)), lengths // self.dim
