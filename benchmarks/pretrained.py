"""ESC-50 accuracy of a frozen pretrained encoder: pooled, as a stream, and beside the default ones.

Every system describes a whole clip by one vector, and has the same linear classifier. There is no
tracker, window or tuning. All choices are made by cross-validation within the training folds.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from torch import Tensor

from ivtorch.config import PRETRAINED, USUAL_RATE, ModelConfig, StreamConfig
from ivtorch.data.silence import trim_padding
from ivtorch.experiments.esc50 import list_esc50
from ivtorch.features.pretrained import keeping_frames
from ivtorch.functional.batches import map_batches
from ivtorch.models import Extractor
from ivtorch.models.extraction import embed_clips
from ivtorch.models.fitting import fit_extractor
from ivtorch.report.text import Cell, print_table
from ivtorch.runtime.errors import clean_exit
from ivtorch.runtime.progress import note
from ivtorch.workspace import Workspace

DEFAULT_STREAMS = ModelConfig().streams
LAYERS = 1, 2
SIZES = (1, 256), (4, 128)
"""Components and rank."""
PENALTIES = 0.1, 0.3, 1.0
LINEAR, STREAM, DEFAULT, JOINED = "pooled frames", "as a stream", "default streams", "joined"


class Outcome(NamedTuple):
    choice: Any
    right: np.ndarray
    """For each test clip."""


class Benchmark:
    """Holds every stream's frames of every clip, so that all folds share them."""

    def __init__(self, esc50: Path | None, encoder: str, work: Path | None) -> None:
        listing = list_esc50(esc50)
        clips = trim_padding(listing.read(USUAL_RATE))
        self.classes, self.folds = clips.targets.argmax(1).numpy(), np.array(listing.folds)
        layers = [StreamConfig(PRETRAINED, {"encoder": encoder, "layer": n}) for n in LAYERS]
        extractor = Extractor(ModelConfig(streams=[*layers, *DEFAULT_STREAMS]))

        def frames(*batch: Tensor) -> Iterator[tuple[Tensor, ...]]:
            streams = (zip(*x, strict=True) for x in extractor.features(*batch))
            return zip(*([x[:n] for x, n in stream] for stream in streams), strict=True)

        with keeping_frames(extractor, Workspace(work)):
            by_stream = list(zip(*map_batches(frames, clips.waveforms), strict=True))
        self.layers = dict(zip(LAYERS, by_stream, strict=False))
        self.default = list(zip(DEFAULT_STREAMS, by_stream[len(LAYERS) :], strict=True))
        self.pooled = {
            layer: torch.stack([torch.cat(torch.std_mean(x, 0, correction=0)) for x in each])
            for layer, each in self.layers.items()
        }

    def fold(self, fold: int) -> dict[str, Outcome]:
        train = self.folds != fold
        linear = self._best({n: x / x[train].std(0) for n, x in self.pooled.items()}, train)
        streams = {
            size: _vectors(
                StreamConfig(PRETRAINED, {}, *size, order=2, damping=0.5),
                self.layers[linear.choice],
                train,
            )
            for size in SIZES
        }
        # EM fits each stream by itself, so a model's vector is that of its streams, side by side.
        default = torch.cat([_vectors(*stream, train) for stream in self.default], 1)
        joined = {size: torch.cat([default, x], 1) for size, x in streams.items()}
        return {
            LINEAR: linear,
            STREAM: self._best(streams, train),
            DEFAULT: self._best({None: default}, train),
            JOINED: self._best(joined, train),
        }

    def _best(self, candidates: Mapping, train: np.ndarray) -> Outcome:
        """The test clips meet only the vectors and the penalty that validate best."""
        trials = []
        for choice, vectors in candidates.items():
            scaled = (vectors / vectors[train].var(0).sum().sqrt()).numpy()
            search = GridSearchCV(RidgeClassifier(), {"alpha": PENALTIES}, cv=LeaveOneGroupOut())
            search.fit(scaled[train], self.classes[train], groups=self.folds[train])
            trials.append((search, choice, scaled[~train]))
        search, choice, test = max(trials, key=lambda trial: trial[0].best_score_)
        note(f"Chose {choice}, {search.best_params_}: {search.best_score_:.3f} in validation")
        return Outcome(choice, search.predict(test) == self.classes[~train])


def _vectors(stream: StreamConfig, frames: Sequence[Tensor], train: np.ndarray) -> Tensor:
    """Every clip's i-vector and occupancy, after EM on the training clips."""
    extractor = Extractor(ModelConfig(streams=[stream], window=None).for_frames(frames[0].shape[1]))
    values = [x.flatten() for x in frames]
    fit_extractor(extractor, list(compress(values, train)))
    return embed_clips(extractor, values).clips


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--esc50", type=Path, help="a local copy; by default it is downloaded")
    parser.add_argument("--encoder", default="openai/whisper-tiny")
    parser.add_argument("--work", type=Path, help="keeps the encoder's frames between runs")
    options = parser.parse_args()
    benchmark = Benchmark(options.esc50, options.encoder, options.work)
    folds, right = sorted(set(benchmark.folds.tolist())), defaultdict(list)
    for fold in folds:
        for system, outcome in benchmark.fold(fold).items():
            right[system].append(outcome.right)
            note(f"Fold {fold}, {system}: {outcome.right.mean():.4f}")
    rows: list[list[Cell]] = [
        [system, *(float(x.mean()) for x in [*each, np.concatenate(each)])]
        for system, each in right.items()
    ]
    print_table("Accuracy", ["system", *(f"fold {fold}" for fold in folds), "mean"], rows)
    gains = np.concatenate(right[JOINED]).astype(int) - np.concatenate(right[DEFAULT])
    print(f"Joining puts {(gains > 0).sum()} clips right and {(gains < 0).sum()} wrong")


if __name__ == "__main__":
    with clean_exit():
        main()
