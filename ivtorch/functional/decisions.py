"""From scores `(N, K)` to decisions: competing classes, counts, figures of merit, thresholds."""

import math

import torch
from torch import Tensor

FALSE_ALARM_WEIGHT = 0.999 / (80 * 0.001)
"""Of `P_fa` in NIST's cost: a miss costs 80, a false alarm 1, and the prior is 0.001."""
# A class's own threshold counts as much as the shared one when it has this many positives.
_SHARED_THRESHOLD_WEIGHT = 10


def competing_margins(scores: Tensor, eta: float) -> Tensor:
    """`−d_k = g_k − (1/η) ln mean_j exp(η g_j)`, j being the other classes and an anchor at zero.

    The anchor stands for "no event". `(..., K)` → `(..., K)`.
    """
    classes, sharpened = scores.shape[-1], torch.nn.functional.pad(eta * scores, (0, 1))
    total = sharpened.logsumexp(-1, keepdim=True)
    # Taking one term from the total is exact enough for all but the largest, which is summed anew.
    best = sharpened.argmax(-1, keepdim=True) == torch.arange(classes + 1, device=scores.device)
    others = sharpened.masked_fill(best, -torch.inf)
    without = total + torch.log1p(-(others - total).exp())
    rivals = torch.where(best, others.logsumexp(-1, keepdim=True), without)[..., :-1]
    return scores - (rivals - math.log(classes)) / eta


def outcome_counts(accepted: Tensor, targets: Tensor) -> Tensor:
    """TP, FP and FN `(3, ..., K)` from hard or soft acceptances `(..., N, K)` in [0, 1]."""
    hits = (accepted * targets).sum(-2)
    return torch.stack([hits, accepted.sum(-2) - hits, targets.sum(-2) - hits])


def ratio(part: Tensor, whole: Tensor) -> Tensor:
    """`part / whole`, and zero where the whole is."""
    return part / whole.where(whole > 0, 1)


def f_beta(counts: Tensor, beta: float = 1.0) -> Tensor:
    """`(1+β²) TP / ((1+β²) TP + FP + β² FN)`: `(3, ...)` → `(...)`."""
    hits, false_alarms, misses = counts
    return ratio((1 + beta**2) * hits, (1 + beta**2) * hits + false_alarms + beta**2 * misses)


def fit_thresholds(scores: Tensor, targets: Tensor) -> Tensor:
    """Thresholds `(K,)` of best F1 on held-out scores, steadied for small data.

    F1 is smoothed, so a threshold lands inside a gap and not beside one lucky clip. Each class's
    is then drawn towards the best shared one, the more the fewer positives the class has.
    """
    scores, targets = scores.cpu().double(), targets.cpu().double()
    width = 0.5 * scores.std(0, correction=0).mean().clamp(min=1e-6) / len(scores) ** 0.25
    candidates = torch.linspace(float(scores.min() - width), float(scores.max() + width), 400)
    merits = torch.stack(
        [f_beta(outcome_counts(((scores - at) / width).sigmoid(), targets)) for at in candidates]
    )
    own, shared = candidates[merits.argmax(0)], candidates[merits.sum(1).argmax()]
    positives = targets.sum(0)
    return shared + (own - shared) * (positives / (positives + _SHARED_THRESHOLD_WEIGHT)).float()
