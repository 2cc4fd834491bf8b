"""Figures with intervals from Rubin's Bayesian bootstrap, which never loses a rare class.

A bootstrap cannot draw an error that it has not seen. So the lower end allows for one more source
that is all wrong, and the upper end for one that is all right. For a share of independent clips,
that is Clopper and Pearson's interval: four right of four give 0.40 to 1.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ivtorch.metrics.f1 import f1_metrics
from ivtorch.metrics.ranking import ranking_metrics

_DRAWS, _DRAWS_AT_ONCE = 1000, 50


def bootstrap(
    scores: Tensor, decisions: Tensor, targets: Tensor, groups: Sequence[str], seed: int = 0
) -> dict[str, Tensor]:
    """Each figure with the ends of its 95% interval: `(3, K)` by class, or `(3,)`.

    The inputs are `(N, K)`. Clips of one group share their weight, as they share their errors.
    A class that is neither present nor predicted has no figures: they are NaN.
    """
    accepted, present = decisions.bool(), targets > 0
    outcomes = torch.stack([accepted & present, accepted & ~present, ~accepted & present]).double()
    exact = (accepted == present).all(1).double()

    def figures(weights: Tensor) -> dict[str, Tensor]:
        accuracy = {"accuracy": weights @ exact / weights.sum(1)}
        return f1_metrics(weights @ outcomes) | ranking_metrics(scores, targets, weights) | accuracy

    source = np.unique(np.asarray(groups), return_inverse=True)[1]
    rng = np.random.default_rng(seed)
    draws = [
        figures(torch.from_numpy(rng.exponential(1, (_DRAWS_AT_ONCE, source.max() + 1))[:, source]))
        for _ in range(_DRAWS // _DRAWS_AT_ONCE)
    ]
    supports = _supports(accepted, present, torch.from_numpy(source))
    chances = torch.from_numpy((rng.permutation(_DRAWS) + 0.5) / _DRAWS)
    intervals = {}
    for name, value in figures(torch.ones(1, len(scores), dtype=torch.float64)).items():
        # The weight of one more source among n is Beta(1, n).
        share = 1 - (chances[:, None] if value.ndim == 2 else chances) ** (1 / supports[name])
        kept = torch.cat([draw[name] for draw in draws]) * (1 - share)
        low, high = kept.quantile(0.025, 0), (kept + share).quantile(0.975, 0)
        intervals[name] = torch.stack([value[0], low.minimum(value[0]), high.maximum(value[0])])
        if value.ndim == 2:
            intervals[name][:, supports["f1"] == 0] = torch.nan
    return intervals


def _supports(accepted: Tensor, present: Tensor, source: Tensor) -> dict[str, Tensor]:
    """How many sources each figure rests on."""

    def sources(clips: Tensor) -> Tensor:
        held = torch.zeros(int(source.max()) + 1, *clips.shape[1:])
        return (held.index_add_(0, source, clips.float()) > 0).sum(0).double()

    def of_mean(counts: Tensor) -> Tensor:
        """The count at which one class would be as certain as the mean of these."""
        counts = counts[counts > 0]
        return (len(counts) ** 2 / (1 / counts).sum()).nan_to_num().minimum(everything)

    everything = source.max().double() + 1
    positives, either = sources(present), sources(accepted | present)
    both_kinds = positives.minimum(sources(~present))
    return {
        "precision": sources(accepted),
        "recall": positives,
        "f1": either,
        "macro_f1": of_mean(either),
        "macro_pr_f1": of_mean(either),
        "micro_f1": sources((accepted | present).any(1)),
        "average_precision": positives,
        "eer": both_kinds,
        "mean_average_precision": of_mean(positives),
        "mean_eer": of_mean(both_kinds),
        "accuracy": everything,
    }
