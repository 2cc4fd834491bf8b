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

from ivtorch.config import DetectorConfig, ModelConfig, TrainingConfig
from ivtorch.data.clips import Clips
from ivtorch.detector import Detector
from ivtorch.errors import require
from ivtorch.models.extractor import Embeddings, Extractor
from ivtorch.progress import bar
from ivtorch.training.data import ClipDataModule
from ivtorch.training.heads import Objective
from ivtorch.training.module import DetectorModule


def fit_detector(
    clips: Clips,
    model: ModelConfig | None = None,
    training: TrainingConfig | None = None,
    seed: int = 0,
    extractor: Extractor | None = None,
    unlabelled: Sequence[Tensor] = (),
) -> Detector:
    """A trained detector on the CPU.

    Args:
        clips: The model takes their sample rate.
        model: By default `multistream`.
        training: By default, that model's.
        seed: Of everything random.
        extractor: A fitted one with the model's streams. It is copied, and EM is not repeated.
        unlabelled: More waveforms for the UBMs and the matrices.
    """
    model, training = with_task(model or ModelConfig(), clips), training or TrainingConfig()
    if extractor is not None:
        training = replace(training, em=replace(training.em, ubm_iterations=1, matrix_iterations=1))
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
    return detector.eval()


def with_task(model: ModelConfig, clips: Clips) -> ModelConfig:
    """With `auto` settled: single-label if every clip has exactly one label."""
    if model.task == "auto":
        return replace(model, task="single-label" if clips.one_label_each else "multi-label")
    require(
        model.task == "multi-label" or clips.targets.sum(1).max() <= 1,
        "the task cannot be single-label: some clips have several labels",
    )
    return model


def check_config(config: DetectorConfig) -> None:
    """Run a blank model once, so that a wrong class, argument or shape shows before any work."""
    with torch.random.fork_rng([]), torch.no_grad():
        detector = Detector(config.model, ["one", "another"]).eval()
        for head in detector.each_head():
            vectors = torch.randn(8, detector.extractor.embedding_size)
            embeddings = Embeddings(vectors, vectors, torch.ones(8, dtype=torch.long))
            head.initialise(embeddings, targets := torch.eye(2).repeat(4, 1))
            loss = Objective(config.training)(head(embeddings), targets)
            require(loss.ndim == 0, f"{config.training.loss} must return one number")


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
