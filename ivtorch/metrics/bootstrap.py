"""Figures with intervals from Rubin's Bayesian bootstrap, which never loses a rare class."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ivtorch.metrics.f1 import f1_figures
from ivtorch.metrics.ranking import ranking_figures

_DRAWS, _DRAWS_AT_ONCE = 1000, 50
# With fewer sources, their weights say too little, and clips are weighted instead.
_LEAST_SOURCES = 10


def bootstrap(
    scores: Tensor, decisions: Tensor, targets: Tensor, groups: Sequence[str], seed: int = 0
) -> dict[str, Tensor]:
    """Each figure with the ends of its 95% interval: `(3, K)` by class, or `(3,)`.

    The inputs are `(N, K)`. Clips of one group share their weight, as they share their errors.
    """
    accepted, present = decisions.bool(), targets > 0
    outcomes = torch.stack([accepted & present, accepted & ~present, ~accepted & present]).double()
    exact = (accepted == present).all(1).double()

    def figures(weights: Tensor) -> dict[str, Tensor]:
        accuracy = {"accuracy": weights @ exact / weights.sum(1)}
        return f1_figures(weights @ outcomes) | ranking_figures(scores, targets, weights) | accuracy

    source = np.unique(np.asarray(groups), return_inverse=True)[1]
    source = source if source.max() + 1 >= _LEAST_SOURCES else np.arange(len(scores))
    rng = np.random.default_rng(seed)
    draws = [
        figures(torch.from_numpy(rng.exponential(1, (_DRAWS_AT_ONCE, source.max() + 1))[:, source]))
        for _ in range(_DRAWS // _DRAWS_AT_ONCE)
    ]
    ends = torch.tensor([0.025, 0.975], dtype=torch.float64)
    return {
        name: torch.cat([value, torch.cat([draw[name] for draw in draws]).quantile(ends, 0)])
        for name, value in figures(torch.ones(1, len(scores), dtype=torch.float64)).items()
    }
