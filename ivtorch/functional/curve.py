"""Hits against false alarms, from float64 sorting. It needs no torchmetrics, which loads slowly."""

from typing import NamedTuple

import torch
from torch import Tensor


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

    def least_cost(self, p_target: float) -> Tensor:
        """minDCF: `min (p P_miss + (1 − p) P_fa) / min(p, 1 − p)`, which is at most 1."""
        costs = p_target * (1 - self.recall) + (1 - p_target) * self.false_alarm_rate
        return costs.amin(-1) / min(p_target, 1 - p_target)

    def equal_error_rate(self) -> Tensor:
        """Where the miss and false-alarm rates cross; NaN without positives or negatives."""
        rate = self.false_alarm_rate
        gap = rate - (1 - self.recall)
        after = (gap < 0).sum(-1, keepdim=True).clamp(min=1)
        low, high = gap.gather(-1, after - 1), gap.gather(-1, after)
        return rate.gather(-1, after - 1).lerp(rate.gather(-1, after), low / (low - high))[..., 0]
