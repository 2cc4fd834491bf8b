"""What validation clips decide for a detector, and the metrics that they give."""

import torch
from torch import Tensor

from ivtorch.detector import Detector
from ivtorch.functional.decisions import fit_thresholds
from ivtorch.metrics import F1, Ranking
from ivtorch.runtime import ranks
from ivtorch.training.objective import cross_entropy

LEAST_VALIDATION = 20
"""Fewer validation clips can neither show that tuning helps nor place a threshold."""
_LEAST_POSITIVES = 3


def has_both_kinds(targets: Tensor) -> bool:
    """Whether any label has clips with it and clips without. Else no metric can say anything."""
    return bool((targets.any(0) & ~targets.all(0)).any())


@torch.no_grad()
def calibrate_clips(detector: Detector, opinions: Tensor, targets: Tensor) -> None:
    """Set the fusion weights, and a multi-label task's thresholds, alike on every rank.

    `opinions` `(N, parts, K)` are those of `Detector.opinions`, on the CPU.
    """

    def choose() -> tuple[Tensor, Tensor]:
        weights, thresholds = detector.even_fusion(), torch.zeros(len(detector.labels))
        telling = len(targets) >= LEAST_VALIDATION and has_both_kinds(targets)
        if telling and len(weights) > 1:
            weights = _fusion_weights(detector, opinions, targets)
        if telling and not detector.single_label:
            thresholds = fit_thresholds(detector.fuse(opinions.unbind(1), weights), targets)
        if len(targets) >= _LEAST_POSITIVES and targets.shape[1] == 1 and targets.all():
            # Only made-up sounds stood against the class, and real ones lie nearer to it.
            lowest = detector.fuse(opinions.unbind(1), weights).quantile(0.1, 0)
            thresholds = (lowest / 2).clamp(min=0)
        return weights, thresholds

    weights, thresholds = ranks.from_first(choose)
    detector.fusion.copy_(weights)
    detector.thresholds.copy_(thresholds)


def _fusion_weights(detector: Detector, opinions: Tensor, targets: Tensor) -> Tensor:
    """Those of least cross-entropy, by a compass search over their logarithms."""
    even = detector.even_fusion()

    def misfit(log_gains: Tensor) -> float:
        margins = detector.fuse(opinions.unbind(1), even * log_gains.exp())
        # The prior keeps the weights near even when few clips, or only easy ones, speak.
        return float(cross_entropy(margins, targets) + log_gains.square().sum() / len(targets))

    best, directions = torch.zeros_like(even), torch.eye(len(even))
    moves = torch.cat([0 * directions[:1], directions, -directions])
    for size in torch.logspace(-0.3, -1.7, 24):
        best = min(best + size * moves, key=misfit)
    return even * best.exp()


def average_precision(scores: Tensor, targets: Tensor) -> float:
    """The mean over the classes that have positives; zero if none has."""
    with ranks.alone():
        metrics = Ranking(scores.shape[1])(scores.cpu(), targets.cpu())
    return float(metrics["mean_average_precision"].nan_to_num())


def heads_precision(detector: Detector, opinions: Tensor, targets: Tensor) -> float:
    """The average precision of the heads alone, which is what their tuning can improve."""
    own = opinions[:, : len(detector.heads)].unbind(1)
    return average_precision(detector.fuse(own, detector.even_fusion()), targets)


def clip_metrics(detector: Detector, opinions: Tensor, targets: Tensor) -> dict[str, float]:
    """From `opinions` `(N, parts, K)`, at the detector's thresholds; none without negatives."""
    if not has_both_kinds(targets):
        return {}
    scores = detector.score(opinions)
    decisions = detector.decide(scores)
    with ranks.alone():
        counted = F1(scores.shape[1])(decisions, targets)
    return {
        "clips": len(targets),
        "average_precision": average_precision(scores, targets),
        "macro_f1": float(counted["macro_f1"]),
        "micro_f1": float(counted["micro_f1"]),
        "accuracy": float((decisions == targets).all(1).float().mean()),
    }
