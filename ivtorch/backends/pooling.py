"""From the scores of windows to the scores of clips, whatever their lengths.

The windows of all clips are packed in one tensor `(M, ...)`; `owners` `(M,)` gives each one's clip.
"""

import torch
from torch import Tensor, nn


def clip_means(values: Tensor, owners: Tensor, clips: int) -> Tensor:
    """`(M, K)` → `(clips, K)`."""
    sums = values.new_zeros(clips, values.shape[1]).index_add(0, owners, values)
    return sums / values.new_zeros(clips, 1).index_add(0, owners, torch.ones_like(values[:, :1]))


def clip_peaks(values: Tensor, owners: Tensor, clips: int) -> Tensor:
    """`(M, K)` → `(clips, K)`."""
    lowest = values.new_full((clips, values.shape[1]), -torch.inf)
    return lowest.scatter_reduce(0, owners[:, None].expand_as(values), values, "amax")


def _log_mean_exp(values: Tensor, owners: Tensor, clips: int) -> Tensor:
    peaks = clip_peaks(values.detach(), owners, clips)
    return clip_means((values - peaks[owners]).exp(), owners, clips).log() + peaks


class Mean(nn.Module):
    """`mean_w g_w`."""

    def forward(self, scores: Tensor, vectors: Tensor, owners: Tensor, clips: int) -> Tensor:
        return clip_means(scores, owners, clips)


class LogSumExp(nn.Module):
    """`ln mean_w exp g_w`: a soft maximum that does not grow with the number of windows."""

    def forward(self, scores: Tensor, vectors: Tensor, owners: Tensor, clips: int) -> Tensor:
        return _log_mean_exp(scores, owners, clips)


class Attention(nn.Module):
    """`Σ_w softmax_w(a_k g_w + v·x_w) g_w`: v learns which windows to heed for all classes."""

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.sharpness = nn.Parameter(torch.ones(num_classes))
        self.weight = nn.Parameter(torch.zeros(1, in_features))

    def forward(self, scores: Tensor, vectors: Tensor, owners: Tensor, clips: int) -> Tensor:
        salience = self.sharpness * scores + vectors @ self.weight.T / vectors.shape[1] ** 0.5
        weights = (salience - _log_mean_exp(salience, owners, clips)[owners]).exp()
        return clip_means(weights * scores, owners, clips)
