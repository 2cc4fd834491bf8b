"""Huang's i-vector systems: one binary SVM a class, from scikit-learn's libsvm."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import product
from typing import Literal, Self

import numpy as np
import torch
from sklearn.metrics.pairwise import linear_kernel, rbf_kernel
from sklearn.svm import SVC
from torch import Tensor

from ivtorch.data.clips import Clips
from ivtorch.functional.decisions import fit_thresholds
from ivtorch.metrics import Ranking
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import track
from ivtorch.runtime.waveforms import Waveform


@dataclass
class SVMConfig:
    """The SVMs' grid, searched by cross-validation on the training clips.

    Args:
        costs: Values of C.
        gammas: Widths of the Gaussian kernel, for vectors of mean square length one.
        folds: The clips are split by source into this many.
        folds_tried: How many of them take their turn as the held-out one.
    """

    costs: list[float] = field(default_factory=lambda: [0.1, 1.0, 10.0])
    gammas: list[float] = field(default_factory=lambda: [0.3, 1.0, 3.0])
    folds: int = 5
    folds_tried: int = 5

    def __post_init__(self) -> None:
        require(self.costs and self.gammas, "costs and gammas each need a value")
        require(min(self.costs + self.gammas) > 0, "costs and gammas must be positive")
        require(self.folds >= 2 and self.folds_tried >= 1, "need folds ≥ 2 and folds_tried ≥ 1")


class SVMSystem:
    """On the vectors that `embed` gives for clips. Classes are weighted to balance."""

    def __init__(
        self,
        embed: Callable[[Sequence[Waveform]], Tensor],
        kernel: Literal["linear", "gaussian"],
        config: SVMConfig,
        seed: int = 0,
    ) -> None:
        self.embed, self.config, self.seed = embed, config, seed
        self.gammas: Sequence[float | None] = config.gammas if kernel == "gaussian" else [None]

    def fit(self, clips: Clips, vectors: Tensor | None = None) -> Self:
        """`vectors` are those of the clips, if they are at hand."""
        vectors = ranks.shared_rows(self.embed, clips.waveforms) if vectors is None else vectors
        self.vectors = vectors.double().numpy()
        present, folds = clips.targets.numpy() > 0, clips.folds(self.config.folds, self.seed)
        require(len(set(folds)) > 1, "the SVMs need clips from at least two sources")
        held_out = [folds == fold for fold in np.unique(folds)[: self.config.folds_tried]]
        targets = torch.cat([clips.targets[held] for held in held_out])
        kernel_of = lru_cache(1)(partial(self._kernel, self.vectors))

        def cross_validate(gamma: float | None, cost: float) -> tuple[float, Tensor]:
            kernel, parts = kernel_of(gamma), []
            for held in held_out:
                weights, biases = _machines(kernel[~held][:, ~held], present[~held], cost)
                parts.append(torch.from_numpy(kernel[held][:, ~held] @ weights + biases))
            merit = Ranking(len(clips.labels))(torch.cat(parts), targets)
            return float(merit["mean_average_precision"]), torch.cat(parts)

        grid = list(product(self.gammas, self.config.costs))
        trials = ranks.shared_list(
            lambda mine: [cross_validate(*x) for x in track(mine, "SVM cross-validation")], grid
        )
        (_, scores), (self.gamma, cost) = max(zip(trials, grid, strict=True), key=lambda x: x[0][0])
        # Where one label wins by its score, a threshold for each class would only bias the race.
        self.thresholds = 0 if clips.one_label_each else fit_thresholds(scores, targets)
        self.weights, self.biases = ranks.from_first(
            lambda: _machines(kernel_of(self.gamma), present, cost)
        )
        return self

    def score_each(self, waveforms: Sequence[Waveform]) -> Tensor:
        kernel = self._kernel(self.embed(waveforms).double().numpy(), self.gamma)
        return torch.from_numpy(kernel @ self.weights + self.biases).float() - self.thresholds

    def _kernel(self, vectors: np.ndarray, gamma: float | None) -> np.ndarray:
        centre, spread = self.vectors.mean(0), np.sqrt(self.vectors.var(0).sum() + 1e-12)
        pair = (vectors - centre) / spread, (self.vectors - centre) / spread
        return linear_kernel(*pair) if gamma is None else rbf_kernel(*pair, gamma=gamma)


def _machines(kernel: np.ndarray, present: np.ndarray, cost: float) -> tuple[np.ndarray, ...]:
    """Dual weights `(N, K)` and biases `(K,)`."""
    kernel = np.ascontiguousarray(kernel)
    weights, biases = np.zeros(present.shape), np.where(present[0], 1.0, -1.0)

    def fit(label: int) -> None:
        machine = SVC(C=cost, kernel="precomputed", class_weight="balanced")
        machine.fit(kernel, present[:, label])
        weights[machine.support_, label] = machine.dual_coef_[0]
        biases[label] = machine.intercept_[0]

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(fit, np.flatnonzero(present.any(0) & ~present.all(0))))
    return weights, biases
