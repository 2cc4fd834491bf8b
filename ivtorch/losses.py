"""Maximal figure-of-merit (MFoM) learning: F1 and detection cost made differentiable."""

from typing import Literal

import torch
from torch import Tensor, nn

from ivtorch.functional.decisions import (
    FALSE_ALARM_WEIGHT,
    competing_margins,
    f_beta,
    outcome_counts,
    ratio,
)
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require


class MFoM(nn.Module):
    """One minus the Fβ of soft counts, a clip being rejected to the degree `σ(α d_k + offset)`.

    Under `torch.distributed` the counts are those of all ranks, so every rank must call it.

    Args:
        average: With `macro`, the mean of the classes' Fβ. With `micro`, the Fβ of their summed
            counts.
        beta: How many times as much recall matters as precision.
        eta: With None, the measure is `d_k = −g_k`. With a number, the classes compete, and this is
            the sharpness of their competition.
        alpha: The slope of the soft error.
        offset: The shift of the soft error, which the papers call β.
    """

    def __init__(
        self,
        average: Literal["macro", "micro"] = "macro",
        beta: float = 1.0,
        eta: float | None = None,
        alpha: float = 1.0,
        offset: float = 0.0,
    ) -> None:
        super().__init__()
        require(average in ("macro", "micro"), f"average must be macro or micro, not {average!r}")
        require(alpha > 0 and beta > 0, "alpha and beta must be positive")
        require(eta is None or eta > 0, "eta must be positive")
        self.average, self.beta = average, beta
        self.eta, self.alpha, self.offset = eta, alpha, offset

    def margins(self, scores: Tensor) -> Tensor:
        """`−(α d + offset)`: decide on these. Positive means present."""
        measure = scores if self.eta is None else competing_margins(scores, self.eta)
        return self.alpha * measure - self.offset

    def forward(self, scores: Tensor, targets: Tensor) -> Tensor:
        """Scores and 0/1 targets `(N, K)` → the loss."""
        require(scores.shape == targets.shape, "scores and targets must both be (clips, classes)")
        margins = self.margins(scores.float() if scores.itemsize < 4 else scores)
        return self.shortfall(margins.sigmoid(), targets.to(margins))

    def shortfall(self, accepted: Tensor, targets: Tensor) -> Tensor:
        counts = ranks.sum_with_gradient(outcome_counts(accepted, targets))
        if self.average == "micro":
            return 1 - f_beta(counts.sum(1), self.beta)
        # A class without positives has Fβ = 0 whatever its scores: no gradient, and no share.
        present = (counts[0] + counts[2] > 1e-3).sum()
        return 1 - f_beta(counts, self.beta).sum() / present.clamp(min=1)


class DetectionCost(MFoM):
    """The mean over classes of `P_miss + weight · P_fa`, from soft counts: by default NIST's NDC.

    Args:
        false_alarm_weight: The cost of the false-alarm rate beside the miss rate. It sets the
            operating point that the model is tuned for.
        alpha: The slope of the soft error.
        offset: The shift of the soft error.
    """

    def __init__(
        self,
        false_alarm_weight: float = FALSE_ALARM_WEIGHT,
        alpha: float = 1.0,
        offset: float = 0.0,
    ) -> None:
        super().__init__(alpha=alpha, offset=offset)
        require(false_alarm_weight > 0, "false_alarm_weight must be positive")
        self.false_alarm_weight = false_alarm_weight

    def shortfall(self, accepted: Tensor, targets: Tensor) -> Tensor:
        counts = torch.cat([outcome_counts(accepted, targets), (1 - targets).sum(0, keepdim=True)])
        hits, false_alarms, misses, others = ranks.sum_with_gradient(counts)
        costs = ratio(misses, hits + misses) + self.false_alarm_weight * ratio(false_alarms, others)
        # A class without positives would only be pushed towards silence, so it is left out.
        present = hits + misses > 1e-3
        return (costs * present).sum() / present.sum().clamp(min=1)
