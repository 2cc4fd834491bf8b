"""Frame heads: any `nn.Module` from block vectors `(B, T, E)` to score tracks `(B, T, K)`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ivtorch.runtime.errors import require

# Most blocks hold no event, and a head that starts by saying so learns sooner.
_FIRST_SCORE = -3.0


class TemporalConvolutions(nn.Module):
    """A linear layer, then residual convolutions of width three. The classes never compete.

    Args:
        in_features: E, the length of a block vector.
        num_classes: K, the number of classes.
        hidden: The number of channels in each convolution.
        dilations: The dilation of each convolution. A score hears as many blocks on either side as
            these add up to.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        hidden: int = 64,
        dilations: Sequence[int] = (1, 2, 4, 8, 1, 2, 4),
    ) -> None:
        super().__init__()
        require(min([hidden, *dilations]) > 0, "hidden and dilations must be positive")
        self.first = nn.Linear(in_features, hidden)
        self.layers = nn.Sequential(*(_Residual(hidden, dilation) for dilation in dilations))
        self.norm = nn.LayerNorm(hidden)
        self.last = nn.Linear(hidden, num_classes)
        nn.init.constant_(self.last.bias, _FIRST_SCORE)

    def forward(self, vectors: Tensor) -> Tensor:
        return self.last(nn.functional.gelu(self.norm(self.layers(self.first(vectors)))))


class _Residual(nn.Module):
    """One product over three shifted copies, which keeps the channels last."""

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.norm = nn.LayerNorm(channels)
        self.taps = nn.Linear(3 * channels, channels)

    def forward(self, hidden: Tensor) -> Tensor:
        active, step = nn.functional.gelu(self.norm(hidden)), self.dilation
        padded = nn.functional.pad(active, (0, 0, step, step))
        return hidden + self.taps(
            torch.cat([padded[:, : -2 * step], active, padded[:, 2 * step :]], -1)
        )
