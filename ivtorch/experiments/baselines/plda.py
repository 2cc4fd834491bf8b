"""Elizalde's i-vector system, in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ivtorch.backends import PLDA
from ivtorch.data.clips import Clips
from ivtorch.functional.decisions import fit_thresholds
from ivtorch.metrics.ranking import ranking_metrics
from ivtorch.models import Extractor
from ivtorch.models.extraction import clip_ivectors
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import Waveform


@dataclass
class PLDAConfig:
    """The `ivector-plda` system.

    Args:
        shrinkages: Cross-validation chooses one of these for the within-class covariances.
        iterations: The number of EM iterations after the paper's scatter form.
        folds: The clips are split by source into this many.
    """

    shrinkages: list[float] = field(default_factory=lambda: [0.03, 0.1, 0.3, 0.6, 0.9])
    iterations: int = 0
    folds: int = 5

    def __post_init__(self) -> None:
        require(
            self.shrinkages and all(0 < x <= 1 for x in self.shrinkages),
            "need shrinkages of 0 to 1",
        )
        require(self.folds >= 2 and self.iterations >= 0, "need folds ≥ 2 and iterations ≥ 0")


class PLDASystem:
    """Scores are log-likelihood ratios, less cross-validated thresholds."""

    def __init__(self, extractor: Extractor, config: PLDAConfig, seed: int = 0) -> None:
        self.extractor, self.config, self.seed = extractor, config, seed

    @torch.no_grad()
    def fit(self, clips: Clips) -> Self:
        vectors = ranks.shared_rows(partial(clip_ivectors, self.extractor), clips.waveforms)
        folds = torch.from_numpy(clips.folds(self.config.folds, self.seed))
        require(len(folds.unique()) > 1, "PLDA needs clips from at least two sources")

        def fitted(usable: Tensor, shrinkage: float) -> PLDA:
            backend = PLDA(vectors.shape[1], len(clips.labels), shrinkage, self.config.iterations)
            backend.initialise(vectors[usable], clips.targets[usable])
            return backend

        def cross_validate(shrinkage: float) -> Tensor:
            scores = torch.zeros_like(clips.targets)
            for fold in folds.unique():
                scores[folds == fold] = fitted(folds != fold, shrinkage)(vectors[folds == fold])
            return scores

        trials = ranks.shared_map(cross_validate, self.config.shrinkages)
        best = np.argmax(
            [ranking_metrics(x, clips.targets)["mean_average_precision"] for x in trials]
        )
        self.thresholds = fit_thresholds(trials[best], clips.targets)
        self.backend = fitted(folds >= 0, self.config.shrinkages[best])
        return self

    @torch.no_grad()
    def score_each(self, waveforms: Sequence[Waveform]) -> Tensor:
        return self.backend(clip_ivectors(self.extractor, waveforms)) - self.thresholds
