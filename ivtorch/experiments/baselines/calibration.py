"""From the scores of one system or several to one score between 0 and 1."""

from typing import Literal, Self

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor

from ivtorch.runtime.errors import require

Fusion = Literal["sum", "logistic"]


class Calibration:
    """Logistic regression at even odds, so that a result is `σ(log-likelihood ratio)`.

    Scores are `(N, K, systems)`. Each class's are first centred on its non-targets, which
    makes them comparable; a class has too few targets for a regression of its own.

    Args:
        fusion: `sum` is the paper's: the systems are scaled to [0, 1] and added. With
            `logistic`, the regression weighs them.
    """

    def __init__(self, fusion: Fusion = "logistic") -> None:
        self.fusion = fusion

    def fit(self, scores: Tensor, targets: Tensor) -> Self:
        """On held-out clips, with targets `(N, K)`."""
        require(
            0 < targets.sum() < targets.numel(), "calibration needs held-out targets and others"
        )
        self.range = (scores.amax((0, 1)) - scores.amin((0, 1))).clamp(min=1e-9)
        others = self._fuse(scores).where(targets[..., None] == 0, torch.nan)
        self.centre = others.nanmean(0).nan_to_num()
        self.spread = (others - self.centre).square().nanmean((0, 1)).sqrt().clamp(min=1e-9)
        regression = LogisticRegression(class_weight="balanced")
        regression.fit(self._inputs(scores).flatten(0, 1).numpy(), targets.flatten().numpy())
        # A system that did worse than chance on a few clips is not to be read backwards.
        self.weights = torch.from_numpy(regression.coef_[0]).clamp(min=1e-3)
        self.bias = float(regression.intercept_[0])
        return self

    def __call__(self, scores: Tensor) -> Tensor:
        """`(N, K)`, in float64."""
        return (self._inputs(scores) @ self.weights + self.bias).sigmoid()

    def _fuse(self, scores: Tensor) -> Tensor:
        scaled = scores.double() / self.range
        return scaled.sum(-1, keepdim=True) if self.fusion == "sum" else scaled

    def _inputs(self, scores: Tensor) -> Tensor:
        return (self._fuse(scores) - self.centre) / self.spread
