"""Huang's baseline: for each class, an HMM of the clips with it against one of those without."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from ivtorch.data.clips import Clips
from ivtorch.em import fit_em
from ivtorch.functional.batches import map_batches, pad
from ivtorch.functional.decisions import fit_thresholds
from ivtorch.models.hmm import HMM, Sequences, Topology
from ivtorch.models.stream import Stream
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import track
from ivtorch.runtime.waveforms import Waveform

# The time recursion costs the same for few clips as for many, so batches are large.
_BATCH_CLIPS = 256


@dataclass
class HMMConfig:
    """The GMM-HMM baseline.

    Args:
        states: The number of states in each HMM.
        components: The number of Gaussians in each state.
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
    """Scores are log-likelihood ratios per frame, less cross-validated thresholds.

    Of the stream, only the features are used.
    """

    def __init__(self, stream: Stream, config: HMMConfig, seed: int = 0) -> None:
        self.stream, self.config, self.seed = stream, config, seed

    def fit(self, clips: Clips) -> Self:
        config, present = self.config, clips.targets > 0
        mine = torch.tensor(ranks.share(range(len(clips))), dtype=torch.long)
        frames = self._frames(ranks.share(clips.waveforms))
        shared = HMM(config.states, config.components, self.stream.dim, config.topology)
        fit_em(shared.to(self.stream.device), _batches(frames), config.shared_iterations, self.seed)

        def adapt(chosen: Tensor) -> HMM:
            model = copy.deepcopy(shared)
            if chosen.any():
                batches = _batches(_select(frames, chosen[mine]))
                fit_em(model, batches, config.shared_iterations + config.iterations)
            return model

        def pairs(usable: Tensor) -> list[tuple[HMM, HMM]]:
            return [(adapt(usable & column), adapt(usable & ~column)) for column in present.T]

        scores = torch.zeros(present.shape)
        folds = clips.folds(config.folds, self.seed)
        for fold in track(np.unique(folds), "HMM cross-validation"):
            held = torch.from_numpy(folds == fold)
            scores[mine[held[mine]]] = _ratios(pairs(~held), _select(frames, held[mine]))
        self.thresholds = fit_thresholds(torch.stack(ranks.gather(scores)).sum(0), clips.targets)
        self.models = pairs(torch.ones(len(clips), dtype=torch.bool))
        return self

    def score_each(self, waveforms: Sequence[Waveform]) -> Tensor:
        return _ratios(self.models, self._frames(waveforms)) - self.thresholds

    @torch.no_grad()
    def _frames(self, waveforms: Sequence[Waveform]) -> list[Tensor]:
        return map_batches(self.stream.frames, waveforms, self.stream.device)


def _select(frames: Sequence[Tensor], chosen: Tensor) -> list[Tensor]:
    return [clip for clip, keep in zip(frames, chosen.tolist(), strict=True) if keep]


def _batches(frames: Sequence[Tensor]) -> list[Sequences]:
    return [pad(frames[at : at + _BATCH_CLIPS]) for at in range(0, len(frames), _BATCH_CLIPS)]


def _ratios(models: Sequence[tuple[HMM, HMM]], frames: Sequence[Tensor]) -> Tensor:
    rows = [
        torch.stack([event(*batch) - other(*batch) for event, other in models], 1).cpu()
        / batch[1][:, None]
        for batch in _batches(frames)
    ]
    return torch.cat([torch.zeros(0, len(models)), *rows]).float()
