"""NIST's figures for detection trials, in float64."""

import torch
from torch import Tensor
from torchmetrics.utilities import dim_zero_cat

from ivtorch.functional.curve import Curve
from ivtorch.functional.decisions import FALSE_ALARM_WEIGHT
from ivtorch.metrics.ranking import Ranking


class Detection(Ranking):
    """NIST's figures for scores and targets `(N,)`.

    A trial is detected if its score is strictly above the threshold.

    `ndc` is `P_miss + 12.4875 P_fa`. As in NIST's scorer, `min_ndc` runs over the observed scores
    and so leaves out rejecting everything. A rate without trials is NaN.
    """

    def __init__(self, threshold: float = 0.0) -> None:
        super().__init__(1)
        self.threshold = threshold

    def compute(self) -> dict[str, Tensor]:
        scores, targets = (dim_zero_cat(x).cpu().double() for x in (self.scores, self.targets))
        return detection_metrics(scores, targets, scores > self.threshold)


def detection_metrics(scores: Tensor, targets: Tensor, detected: Tensor) -> dict[str, Tensor]:
    """`(N,)` each."""
    curve, targets = Curve.of(scores, targets), targets > 0
    kinds = torch.stack([targets, ~targets, detected & ~targets, ~detected & targets])
    target_count, other_count, false_alarms, misses = kinds.sum(1).double()
    miss_rate, false_alarm_rate = misses / target_count, false_alarms / other_count
    return {
        "targets": target_count,
        "non_targets": other_count,
        "false_alarms": false_alarms,
        "misses": misses,
        "p_fa": false_alarm_rate,
        "p_miss": miss_rate,
        "ndc": miss_rate + FALSE_ALARM_WEIGHT * false_alarm_rate,
        "min_ndc": (1 - curve.recall + FALSE_ALARM_WEIGHT * curve.false_alarm_rate)[1:].min(),
        "miss_at_4fa": curve.miss_rate_at(0.04),
        "miss_at_2.8fa": curve.miss_rate_at(0.028),
        "eer": curve.equal_error_rate(),
    }
