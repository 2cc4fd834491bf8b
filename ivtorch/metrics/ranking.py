"""Figures that depend only on the order of the scores, from float64 sorting."""

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from ivtorch.functional.curve import Curve
from ivtorch.runtime import ranks


class Ranking(Metric):
    """`average_precision` and `eer` by class, and their means over the classes that have them.

    Scores are kept as they are, so log-likelihood ratios of any size keep their order.
    """

    full_state_update = False
    scores: list[Tensor]
    targets: list[Tensor]

    def __init__(self, num_classes: int) -> None:
        super().__init__(distributed_available_fn=ranks.together)
        self.num_classes = num_classes
        self.add_state("scores", [], "cat")
        self.add_state("targets", [], "cat")

    def update(self, scores: Tensor, targets: Tensor) -> None:
        """Adds scores and targets, both `(N, K)`."""
        self.scores.append(scores.detach().flatten())
        self.targets.append(targets.flatten().float())

    def compute(self) -> dict[str, Tensor]:
        states = self.scores, self.targets
        return ranking_metrics(*(dim_zero_cat(x).cpu().view(-1, self.num_classes) for x in states))


def ranking_metrics(
    scores: Tensor, targets: Tensor, weights: Tensor | None = None
) -> dict[str, Tensor]:
    """From scores and targets `(N, K)`, and any weights `(..., N)` of the clips."""
    curves = (Curve.of(*pair, weights) for pair in zip(scores.T, targets.T, strict=True))
    pairs = [(curve.average_precision(), curve.equal_error_rate()) for curve in curves]
    precision, errors = (torch.stack(figures, -1) for figures in zip(*pairs, strict=True))
    return {
        "average_precision": precision,
        "eer": errors,
        "mean_average_precision": precision.nanmean(-1),
        "mean_eer": errors.nanmean(-1),
    }
