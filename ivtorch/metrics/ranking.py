"""Figures that depend only on the order of the scores, from float64 sorting."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from ivtorch.runtime import ranks


class Curve(NamedTuple):
    """One class's counts as the threshold falls past each distinct score, from accepting none."""

    hits: Tensor
    false_alarms: Tensor

    @classmethod
    def of(cls, scores: Tensor, targets: Tensor, weights: Tensor | None = None) -> "Curve":
        """`(N,)` each. Weights `(..., N)` count clips several times, as a bootstrap does."""
        scores, order = scores.double().sort(descending=True)
        weights = torch.ones_like(scores) if weights is None else weights.double()[..., order]
        last_of_tie = torch.cat([scores[1:] != scores[:-1], torch.tensor([True])])
        present = targets[order] > 0
        counts = [(weights * kind).cumsum(-1)[..., last_of_tie] for kind in (present, ~present)]
        return cls(*(torch.nn.functional.pad(count, (1, 0)) for count in counts))

    @property
    def recall(self) -> Tensor:
        return self.hits / self.hits[..., -1:]

    @property
    def precision(self) -> Tensor:
        return (self.hits / (self.hits + self.false_alarms)).nan_to_num(1)

    @property
    def false_alarm_rate(self) -> Tensor:
        return self.false_alarms / self.false_alarms[..., -1:]

    def average_precision(self) -> Tensor:
        """`Σ (R_n − R_{n−1}) P_n`; NaN without positives."""
        return (self.recall.diff() * self.precision[..., 1:]).sum(-1)

    def miss_rate_at(self, false_alarm_rate: float) -> Tensor:
        """The least that a threshold gives without more false alarms; NaN without either kind."""
        misses = (1 - self.recall).where(self.false_alarm_rate <= false_alarm_rate, 1).amin(-1)
        return misses.where(self.false_alarms[..., -1] > 0, torch.nan)

    def equal_error_rate(self) -> Tensor:
        """Where the miss and false-alarm rates cross; NaN without positives or negatives."""
        rate = self.false_alarm_rate
        gap = rate - (1 - self.recall)
        after = (gap < 0).sum(-1, keepdim=True).clamp(min=1)
        low, high = gap.gather(-1, after - 1), gap.gather(-1, after)
        return rate.gather(-1, after - 1).lerp(rate.gather(-1, after), low / (low - high))[..., 0]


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
        """`(N, K)` each."""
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
