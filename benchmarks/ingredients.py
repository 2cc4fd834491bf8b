"""What each ingredient of `multistream`'s heads adds, measured without touching any test clip.

Mixed: the training side at 0 dB, each of two of its source-disjoint folds held out in turn.
ESC-50: trained on folds 2 to 4, scored on fold 1.
"""

import argparse
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from ivtorch.config import AugmentationConfig, ModelConfig, TrainingConfig, TuningConfig
from ivtorch.data.clips import Clips
from ivtorch.data.folders import class_files
from ivtorch.experiments.bank import read_bank
from ivtorch.experiments.esc50 import list_esc50
from ivtorch.experiments.mixing import plan_mixtures
from ivtorch.metrics import Ranking
from ivtorch.models import Extractor
from ivtorch.report.text import Cell, print_table
from ivtorch.runtime.errors import clean_exit
from ivtorch.runtime.progress import note
from ivtorch.training import fit_detector

MODEL, FROZEN = ModelConfig(tracker=None), TrainingConfig(tuning=TuningConfig(epochs=0))
UNVARIED = TrainingConfig(tuning=TuningConfig(augmentation=AugmentationConfig(False, 0, 0, 0)))


def with_streams(**changes: Any) -> ModelConfig:
    return replace(MODEL, streams=[replace(stream, **changes) for stream in MODEL.streams])


VARIANTS = {
    "frozen": (MODEL, FROZEN),
    "one MFCC stream": (replace(MODEL, streams=MODEL.streams[:1]), FROZEN),
    "no mean-subtracted streams": (replace(MODEL, streams=MODEL.streams[:5]), FROZEN),
    "no second order": (with_streams(order=1), FROZEN),
    "no damping": (with_streams(damping=0.0), FROZEN),
    "no occupancy": (replace(MODEL, occupancy=False), FROZEN),
    "no windows": (replace(MODEL, window=None), FROZEN),
    "no contrast": (replace(MODEL, contrast=0.0), FROZEN),
    "mean pooling": (replace(MODEL, pooling="mean"), FROZEN),
    "attention pooling": (replace(MODEL, pooling="attention"), FROZEN),
    "no background clips": (MODEL, replace(FROZEN, background=False)),
    "tuned, no augmentation": (MODEL, UNVARIED),
    "tuned, no damping": (with_streams(damping=0.0), TrainingConfig()),
    "tuned: the default": (MODEL, TrainingConfig()),
}


def scorer(
    train: Clips, held: Clips
) -> Callable[[ModelConfig, TrainingConfig], tuple[float, float]]:
    """Gives a variant's average precision and top-1 accuracy. Equal streams share one EM run."""
    fitted: list[Extractor] = []

    def score(model: ModelConfig, training: TrainingConfig) -> tuple[float, float]:
        same = next((x for x in fitted if x.config.streams == model.streams and model.window), None)
        detector = fit_detector(train, model, training, extractor=same)
        fitted.append(detector.extractor)
        scores = detector.score_each(held.waveforms)
        precision = Ranking(len(held.labels))(scores, held.targets)["mean_average_precision"]
        return float(precision), float(held.targets.gather(1, scores.argmax(1)[:, None]).mean())

    return score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "--events", "--noise", "--esc50":
        parser.add_argument(name, type=Path, required=True)
    options = parser.parse_args()
    bank = read_bank(class_files(options.events), class_files(options.noise, loose=True))
    mixed = plan_mixtures(bank, 1374, seed=0)[0].clips(0)
    folds = mixed.folds(5, seed=0)
    on_mixed = [
        scorer(mixed.subset((folds != k).nonzero()[0]), mixed.subset((folds == k).nonzero()[0]))
        for k in range(2)
    ]
    listing = list_esc50(options.esc50)
    clips = listing.read(16000)
    on_esc50 = scorer(
        *(
            clips.subset(i for i, k in enumerate(listing.folds) if k in ks)
            for ks in ([2, 3, 4], [1])
        )
    )
    rows: list[list[Cell]] = []
    for name, variant in VARIANTS.items():
        rows.append([name, fmean(score(*variant)[0] for score in on_mixed), on_esc50(*variant)[1]])
        note(str(rows[-1]))
    print_table("Held-out figures", ["variant", "mixed 0 dB, AP", "ESC-50, accuracy"], rows)


if __name__ == "__main__":
    with clean_exit():
        main()
