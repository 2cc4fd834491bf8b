"""Training in one call, under a quiet default `Trainer`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO

from ivtorch.config import DetectorConfig, ModelConfig, TrainingConfig
from ivtorch.data.clips import Clips
from ivtorch.detector import Detector
from ivtorch.functional.randomness import seeded
from ivtorch.models.extractor import Embeddings, Extractor
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import bar, note
from ivtorch.runtime.waveforms import Waveform
from ivtorch.training.data import ClipDataModule
from ivtorch.training.heads import Objective
from ivtorch.training.launch import quiet, trainer_options
from ivtorch.training.module import DetectorModule
from ivtorch.workspace import Workspace, write_tensors


def fit_detector(
    clips: Clips,
    model: ModelConfig | None = None,
    training: TrainingConfig | None = None,
    seed: int = 0,
    extractor: Extractor | None = None,
    unlabelled: Sequence[Waveform] = (),
    trainer: dict[str, Any] | None = None,
    workspace: Workspace | None = None,
) -> Detector:
    """A trained detector, on the CPU.

    Args:
        clips: The model takes their sample rate.
        model: By default `multistream`.
        training: By default, that model's.
        seed: Of everything random.
        extractor: A fitted one with the model's streams. It is copied, and EM is not repeated.
        unlabelled: More waveforms for the UBMs and the matrices.
        trainer: Arguments for the `Trainer`.
        workspace: With a folder, the same call takes up a job that was killed.
    """
    model, training = with_task(model or ModelConfig(), clips), training or TrainingConfig()
    with seeded(seed):
        detector = Detector(replace(model, sample_rate=clips.sample_rate), clips.labels)
        if extractor is not None:
            detector.extractor.load_state_dict(extractor.state_dict())
        module = DetectorModule(detector, training, seed, workspace, extractor is not None)
    data = (clips.waveforms, clips.targets, clips.labels, clips.groups, clips.events, unlabelled)
    job = (workspace or Workspace()).job(data, detector.config, training, seed, module.state_dict())
    if finished := job.load("finished"):
        detector.load_state_dict(finished["state"])
        detector.validation = finished["validation"]
        return detector.eval()

    last = job.path("epoch")
    resuming = last and ranks.from_first(last.exists)
    if resuming:
        note("Resuming from the last finished epoch")
    options: dict[str, Any] = {"max_epochs": training.tuning.epochs} | trainer_options(trainer)
    options["callbacks"] = [*options.get("callbacks", []), _TuningBar()]
    if last:
        options["callbacks"].append(_LastEpoch(last))
        options["plugins"] = [*options.get("plugins", []), _WholeFiles()]
    options["enable_checkpointing"] = any(
        isinstance(c, ModelCheckpoint) for c in options["callbacks"]
    )
    with quiet():
        Trainer(**options).fit(
            module,
            datamodule=ClipDataModule(clips, training, seed, unlabelled),
            ckpt_path=last if resuming else None,
        )
    detector.zero_grad()
    job.save("finished", {"state": detector.state_dict(), "validation": detector.validation})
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
    with seeded(0), torch.no_grad():
        detector = Detector(config.model, ["one", "another"]).eval()
        for head in detector.each_head():
            vectors = torch.randn(8, detector.extractor.embedding_size)
            embeddings = Embeddings(vectors, vectors, torch.ones(8, dtype=torch.long))
            head.initialise(embeddings, targets := torch.eye(2).repeat(4, 1))
            loss = Objective(config.training)(head(embeddings), targets)
            require(loss.ndim == 0, f"{config.training.loss} must return one number")
        if detector.tracker:
            detector.tracker(torch.randn(2, config.model.sample_rate))


class _TuningBar(Callback):
    """Lightning's own bars write to stdout, which is for results."""

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self.bar = bar("Training", int(trainer.estimated_stepping_batches) - trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.bar.set_postfix(
            {k: f"{v:.3f}" for k, v in trainer.progress_bar_metrics.items()}, False
        )
        self.bar.update()

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()


class _LastEpoch(ModelCheckpoint):
    def __init__(self, path: Path) -> None:
        super().__init__(
            path.parent, path.stem, save_on_train_epoch_end=True, enable_version_counter=False
        )
        self.FILE_EXTENSION = path.suffix


class _WholeFiles(TorchCheckpointIO):
    """Lightning stages a checkpoint elsewhere, and a kill or a full disk can cut its copy short."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        write_tensors(Path(path), checkpoint)
