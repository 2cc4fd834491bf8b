"""Training in one call, under a quiet default `Trainer`."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from torch import Tensor

from ivtorch.config import ModelConfig, TrainingConfig
from ivtorch.data.clips import Clips
from ivtorch.detector import Detector
from ivtorch.errors import require
from ivtorch.models.extractor import Extractor
from ivtorch.progress import bar
from ivtorch.training.data import ClipDataModule
from ivtorch.training.module import DetectorModule


def fit_detector(
    clips: Clips,
    model: ModelConfig | None = None,
    training: TrainingConfig | None = None,
    seed: int = 0,
    extractor: Extractor | None = None,
    unlabelled: Sequence[Tensor] = (),
) -> tuple[Detector, dict[str, float]]:
    """A trained detector on the CPU, and its validation figures.

    Args:
        clips: The model takes their sample rate.
        model: By default `multistream`.
        training: By default, that model's.
        seed: Of everything random.
        extractor: A fitted one with the model's streams. It is copied, and EM is not repeated.
        unlabelled: More waveforms for the UBMs and the matrices.
    """
    model, training = model or ModelConfig(), training or TrainingConfig()
    if model.task == "auto":
        model = replace(model, task="single-label" if clips.one_label_each else "multi-label")
    require(
        model.task == "multi-label" or clips.targets.sum(1).max() <= 1,
        "the task cannot be single-label: some clips have several labels",
    )
    with torch.random.fork_rng([]), _quiet():
        torch.default_generator.manual_seed(seed)
        detector = Detector(replace(model, sample_rate=clips.sample_rate), clips.labels)
        if extractor is not None:
            detector.extractor.load_state_dict(extractor.state_dict())
        module = DetectorModule(detector, training, seed)
        trainer = Trainer(
            devices=1,
            max_epochs=training.tuning.epochs,
            num_sanity_val_steps=0,
            logger=False,
            callbacks=[_TuningBar()],
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        trainer.fit(module, datamodule=ClipDataModule(clips, training, seed, unlabelled))
    detector.zero_grad()
    return detector.eval(), module.figures


class _TuningBar(Callback):
    """Lightning's own bars write to stdout, which is for results."""

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self.bar = bar("Tuning", int(trainer.estimated_stepping_batches))

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.bar.set_postfix(
            {k: f"{v:.3f}" for k, v in trainer.progress_bar_metrics.items()}, False
        )
        self.bar.update()

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()


@contextmanager
def _quiet() -> Iterator[None]:
    """Hold back Lightning's tips, which concern a `Trainer` that the caller never sees."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
