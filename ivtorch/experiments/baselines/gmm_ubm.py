"""Elizalde's GMM-UBM baseline: a MAP-adapted GMM for each class, against the UBM."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from ivtorch.data.clips import Clips
from ivtorch.functional.batches import map_batches, padded_batches
from ivtorch.functional.gaussians import mixture_likelihoods
from ivtorch.functional.product import product
from ivtorch.models import Stream
from ivtorch.runtime import ranks
from ivtorch.runtime.waveforms import Waveform


class GMMUBMSystem:
    """Scores are mean log-likelihood ratios of a clip's frames. The stream's UBM is fitted."""

    def __init__(self, stream: Stream, relevance: float = 16.0) -> None:
        self.stream, self.relevance = stream, relevance

    @torch.no_grad()
    def fit(self, clips: Clips) -> Self:
        ubm, device = self.stream.ubm, self.stream.device
        mine = clips.subset(ranks.share(range(len(clips))))
        shape = len(clips.labels), 1 + self.stream.dim, len(ubm.mixture.logits)
        totals = torch.zeros(shape, device=device)
        for batch, padded, lengths in padded_batches(mine.waveforms, device, "Adapting"):
            counts, sums, _ = self.stream.statistics(padded, lengths)
            both = torch.cat([counts[:, None], sums], 1).flatten(1)
            totals += product(mine.targets[batch].T.to(both), both).view(shape)
        self.models = [ubm.adapted(x[0], x[1:], self.relevance) for x in ranks.sum_(totals)]
        return self

    @torch.no_grad()
    def score_each(self, waveforms: Sequence[Waveform]) -> Tensor:
        ubm = self.stream.ubm
        weights = torch.stack([gmm.mixture.coefficients() for gmm in (ubm, *self.models)])

        def ratios(*audio: Tensor) -> Tensor:
            clips = map(ubm.mixture.standardise, self.stream.frames(*audio))
            means = torch.stack([mixture_likelihoods(x, weights) / len(x) for x in clips])
            return (means[:, 1:] - means[:, :1]).float().cpu()

        return torch.stack(map_batches(ratios, waveforms, self.stream.device))
