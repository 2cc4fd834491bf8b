"""Elizalde's forest baseline: a random forest's leaves are words, and a clip is a document."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import TfidfTransformer
from torch import Tensor

from ivtorch.data.clips import Clips
from ivtorch.experiments.baselines.svm import SVMConfig, SVMSystem
from ivtorch.functional.batches import map_batches
from ivtorch.models import Stream
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import Waveform


@dataclass
class ForestConfig:
    """The `forest` system.

    Args:
        trees: The number of trees in the forest.
        leaves: The most in a tree.
        frames: About this many are drawn evenly from the clips; a tree sees a quarter of them.
    """

    trees: int = 16
    leaves: int = 256
    frames: int = 200_000

    def __post_init__(self) -> None:
        require(
            min(self.trees, self.leaves - 1, self.frames) > 0, "the forest needs positive sizes"
        )


class ForestSystem:
    """Trees learn each frame's clip label; SVMs classify the leaves' log TF-IDF histograms.

    Of the stream, only the features are used.
    """

    def __init__(self, stream: Stream, config: ForestConfig, svm: SVMConfig, seed: int = 0) -> None:
        self.stream, self.config, self.seed = stream, config, seed
        self.svm = SVMSystem(
            lambda clips: self._weigh(self._histograms(clips)), "gaussian", svm, seed
        )

    @torch.no_grad()
    def fit(self, clips: Clips) -> Self:
        most = math.ceil(self.config.frames / len(clips))

        def sample(*audio: Tensor) -> list[Tensor]:
            return [
                x[:: math.ceil(len(x) / most)].cpu().clone() for x in self.stream.frames(*audio)
            ]

        frames = ranks.shared_list(
            lambda x: map_batches(sample, x, self.stream.device), clips.waveforms
        )
        kinds = clips.targets.unique(dim=0, return_inverse=True)[1]
        forest = RandomForestClassifier(
            self.config.trees,
            max_leaf_nodes=self.config.leaves,
            max_samples=0.25,
            n_jobs=torch.get_num_threads(),
            random_state=self.seed,
        )
        labels = kinds.repeat_interleave(torch.tensor([len(x) for x in frames]))
        self.forest = ranks.from_first(
            lambda: forest.fit(torch.cat(frames).numpy(), labels.numpy())
        )
        histograms = ranks.shared_rows(self._histograms, clips.waveforms)
        self.weighting = TfidfTransformer(sublinear_tf=True).fit(histograms.numpy())
        self.svm.fit(clips, self._weigh(histograms))
        return self

    def score_each(self, waveforms: Sequence[Waveform]) -> Tensor:
        return self.svm.score_each(waveforms)

    @torch.no_grad()
    def _histograms(self, waveforms: Sequence[Waveform]) -> Tensor:
        """How many frames end in each node of each tree."""

        def count(frames: Tensor) -> Tensor:
            values, nodes = frames.contiguous().numpy(force=True), 2 * self.config.leaves
            leaves = (tree.apply(values, check_input=False) for tree in self.forest)
            return torch.from_numpy(np.concatenate([np.bincount(x, None, nodes) for x in leaves]))

        rows = map_batches(
            lambda *x: map(count, self.stream.frames(*x)), waveforms, self.stream.device
        )
        return torch.stack(rows).float()

    def _weigh(self, histograms: Tensor) -> Tensor:
        return torch.from_numpy(self.weighting.transform(histograms.numpy()).toarray())
