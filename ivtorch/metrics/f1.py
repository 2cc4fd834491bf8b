"""Precision, recall and F1 of clip-level decisions."""

import torch
from torch import Tensor
from torchmetrics import Metric

from ivtorch.functional.decisions import f_beta, outcome_counts, ratio
from ivtorch.runtime import ranks


class F1(Metric):
    """`precision`, `recall` and `f1` by class, and `macro_f1`, `macro_pr_f1` and `micro_f1`.

    `macro_pr_f1` is Huang's Eq. 8, the harmonic mean of mean precision and mean recall. A class
    that is never predicted, or never present, has F1 zero. It stays in the means unless it is both.
    """

    full_state_update = False
    higher_is_better = True
    counts: Tensor

    def __init__(self, num_classes: int) -> None:
        super().__init__(distributed_available_fn=ranks.together)
        self.add_state("counts", torch.zeros(3, num_classes, dtype=torch.long), "sum")

    def update(self, scores: Tensor, targets: Tensor) -> None:
        """Adds scores and targets, both `(N, K)`. A positive score, or `True`, means present."""
        self.counts += outcome_counts((scores > 0).long(), (targets > 0).long())

    def compute(self) -> dict[str, Tensor]:
        return f1_metrics(self.counts.cpu().double())


def f1_metrics(counts: Tensor) -> dict[str, Tensor]:
    """From TP, FP and FN, `(3, ..., K)`."""
    hits, false_alarms, misses = counts
    precision, recall = ratio(hits, hits + false_alarms), ratio(hits, hits + misses)
    classes = (counts.sum(0) > 0).sum(-1)
    mean_precision, mean_recall = ratio(precision.sum(-1), classes), ratio(recall.sum(-1), classes)
    return {
        "precision": precision,
        "recall": recall,
        "f1": f_beta(counts),
        "macro_f1": ratio(f_beta(counts).sum(-1), classes),
        "macro_pr_f1": ratio(2 * mean_precision * mean_recall, mean_precision + mean_recall),
        "micro_f1": f_beta(counts.sum(-1)),
    }
