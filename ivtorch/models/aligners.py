"""Aligners: modules that say which component a frame belongs to, in the UBM's place.

One is called like a feature module, and its frames hold a log posterior for each component.
"""

import torch
from torch import Tensor, nn

from ivtorch.config import Covariance
from ivtorch.features import Precomputed
from ivtorch.functional.sequences import take
from ivtorch.models.gmm import GMM

# A posterior this far below the largest changes no sum, and flooring it avoids denormals.
_LOG_FLOOR = -40.0


class FrameGMM(nn.Module):
    """Aligns precomputed frames with a mixture of its own, as a model from Kaldi needs.

    Args:
        sample_rate: The number of values in a second.
        components: C, the number of Gaussians.
        dim: The number of values in a frame.
        covariance: Whether its Gaussians have `diagonal` or `full` covariances.
    """

    def __init__(
        self, sample_rate: int, components: int, dim: int, covariance: Covariance = "diagonal"
    ) -> None:
        super().__init__()
        self.frames, self.gmm = Precomputed(sample_rate, dim), GMM(components, dim, covariance)

    def forward(self, values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`(B, T·D)` → `(B, T, C)`, and the numbers of frames."""
        frames, counts = self.frames(values, lengths)
        return self.gmm.log_joints(frames.to(self.gmm.mixture.centre)), counts


def frame_posteriors(scores: Tensor, own_counts: Tensor, frames: Tensor, counts: Tensor) -> Tensor:
    """The softmax of the scores `(B, T', C)` that lie nearest to each of the frames `(B, T, D)`.

    A clip's `own_counts` scores and its `counts` frames are each spread evenly over it.
    """
    if scores.shape[1] != frames.shape[1] or not torch.equal(own_counts, counts):
        middles = 2 * torch.arange(frames.shape[1], device=counts.device) + 1
        nearest = middles * own_counts[:, None] // (2 * counts[:, None]).clamp(min=1)
        scores = take(scores, nearest.minimum(own_counts[:, None] - 1).clamp(min=0))
    scores = scores.to(frames.dtype)
    return (scores - scores.detach().amax(2, keepdim=True)).clamp_(min=_LOG_FLOOR).softmax(2)
