"""A long clip as a bag of acoustic words: which of the commonest kinds of window it holds.

One vector for a whole video blurs its many sounds, and a few dozen weak labels cannot teach a
back-end which windows matter. Words are found without labels, from all windows.
"""

import torch
from torch import Tensor, nn

from ivtorch.backends.pooling import clip_peaks
from ivtorch.functional.product import as_float64, product
from ivtorch.models.projections import LEAST_VARIANCE, diagonalise, length_normalise

_RANK, _ITERATIONS = 300, 8
# Windows this many apart no longer overlap, and still tend to hold the same sound.
_LAG = 2


class Words(nn.Module):
    """`f_v = max_w cos(x_w P, word_v)`, centred and at length one: `(M, E)` → `(B, V)`."""

    centre: Tensor
    projection: Tensor
    words: Tensor
    typical: Tensor

    def __init__(self, in_features: int, count: int) -> None:
        super().__init__()
        rank = min(_RANK, in_features)
        self.register_buffer("centre", torch.zeros(in_features))
        self.register_buffer("projection", torch.eye(in_features, rank))
        self.register_buffer("words", torch.randn(count, rank))
        self.register_buffer("typical", torch.zeros(count))

    @torch.no_grad()
    def initialise(self, windows: Tensor, owners: Tensor, clips: int) -> None:
        """P keeps the directions that change slowly within a clip; k-means then finds the words."""
        self.centre.copy_(windows.mean(0))
        units = length_normalise(windows - self.centre)
        changes = (units[_LAG:] - units[:-_LAG])[owners[_LAG:] == owners[:-_LAG]]
        fast, total = (as_float64(product(x.T, x)) for x in (changes, units))
        fast.diagonal().add_(fast.diagonal().mean() + LEAST_VARIANCE)
        directions, spreads = (x[..., : self.words.shape[1]] for x in diagonalise(fast, total))
        # Whitening half-way keeps the first few directions from deciding everything.
        weighted = directions * (spreads + 1e-6 * spreads[0] + LEAST_VARIANCE) ** -0.25
        self.projection.copy_(weighted / weighted.norm(dim=0).mean())

        points = self._points(windows)
        self.words.copy_(points[torch.randint(len(points), self.words.shape[:1])])
        for _ in range(_ITERATIONS):
            nearest = product(points, self.words.T).argmax(1)
            self.words.copy_(length_normalise((1e-3 * self.words).index_add(0, nearest, points)))
        self.typical.copy_(self._nearness(windows, owners, clips).mean(0))

    def _points(self, windows: Tensor) -> Tensor:
        return length_normalise(product(windows - self.centre, self.projection))

    def _nearness(self, windows: Tensor, owners: Tensor, clips: int) -> Tensor:
        return clip_peaks(product(self._points(windows), self.words.T), owners, clips)

    def forward(self, windows: Tensor, owners: Tensor, clips: int) -> Tensor:
        return length_normalise(self._nearness(windows, owners, clips) - self.typical)
