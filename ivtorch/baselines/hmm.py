"""Huang's baseline: for each class, an HMM of the clips with it against one of those without."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from ivtorch.data.clips import Clips
from ivtorch.em import fit_em
from ivtorch.errors import require
from ivtorch.functional.batches import map_batches, pad, unpad
from ivtorch.functional.decisions import fit_thresholds
from ivtorch.models.hmm import HMM, Sequences, Topology
from ivtorch.progress import track

# The time recursion costs the same for few clips as for many, so batches are large.
_BATCH_CLIPS = 256


@dataclass
class HMMConfig:
    """The GMM-HMM baseline.

    Args:
        states: In each HMM.
        components: Gaussians in each state.
        topology: Which moves between states are allowed.
        shared_iterations: Baum-Welch iterations on all clips, from which every model starts.
        iterations: Further ones on each model's own clips.
        folds: Thresholds come from cross-validation with this many folds.
    """

    states: int = 5
    components: int = 15
    topology: Topology = "ergodic"
    shared_iterations: int = 8
    iterations: int = 1
    folds: int = 3

    def __post_init__(self) -> None:
        require(min(self.shared_iterations, self.iterations) > 0, "iterations must be positive")
        require(self.folds >= 2, "folds must be at least 2")


class HMMSystem:
    """Scores are log-likelihood ratios per frame, less cross-validated thresholds."""

    def __init__(self, features: nn.Module, config: HMMConfig, seed: int = 0) -> None:
        self.features, self.config, self.seed = features, config, seed

    def fit(self, clips: Clips) -> Self:
        config, frames, present = self.config, self._frames(clips.waveforms), clips.targets > 0
        shared = HMM(config.states, config.components, frames[0].shape[1], config.topology)
        fit_em(shared, _batches(frames), config.shared_iterations, self.seed)

        def adapt(chosen: Tensor) -> HMM:
            model = copy.deepcopy(shared)
            if batches := _batches(_select(frames, chosen)):
                fit_em(model, batches, config.shared_iterations + config.iterations)
            return model

        def pairs(usable: Tensor) -> list[tuple[HMM, HMM]]:
            return [(adapt(usable & column), adapt(usable & ~column)) for column in present.T]

        held_out_scores = torch.zeros(present.shape)
        folds = clips.folds(config.folds, self.seed)
        for fold in track(np.unique(folds), "HMM cross-validation"):
            held = torch.from_numpy(folds == fold)
            held_out_scores[held] = _ratios(pairs(~held), _select(frames, held))
        self.thresholds = fit_thresholds(held_out_scores, clips.targets)
        self.models = pairs(torch.ones(len(clips), dtype=torch.bool))
        return self

    def score_each(self, waveforms: Sequence[Tensor]) -> Tensor:
        return _ratios(self.models, self._frames(waveforms)) - self.thresholds

    @torch.no_grad()
    def _frames(self, waveforms: Sequence[Tensor]) -> list[Tensor]:
        return map_batches(lambda *batch: unpad(*self.features(*batch)), waveforms)


def _select(frames: Sequence[Tensor], chosen: Tensor) -> list[Tensor]:
    return [clip for clip, keep in zip(frames, chosen.tolist(), strict=True) if keep]


def _batches(frames: Sequence[Tensor]) -> list[Sequences]:
    return [pad(frames[at : at + _BATCH_CLIPS]) for at in range(0, len(frames), _BATCH_CLIPS)]


def _ratios(models: Sequence[tuple[HMM, HMM]], frames: Sequence[Tensor]) -> Tensor:
    return torch.cat(
        [
            torch.stack([(event(*batch) - other(*batch)) / batch[1] for event, other in models], 1)
            for batch in _batches(frames)
        ]
    ).float()
