"""Training in one call, under a quiet default `Trainer`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, EarlyStopping
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor

from ivtorch.config import DetectorConfig, ModelConfig, TrainingConfig
from ivtorch.data.clips import Clips
from ivtorch.detector import Detector
from ivtorch.features.pretrained import keeping_frames
from ivtorch.functional.randomness import seeded
from ivtorch.models.extractor import Embeddings, Extractor
from ivtorch.models.tracker import Tracker
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.plugins import source_of
from ivtorch.runtime.progress import bar, note
from ivtorch.runtime.waveforms import Waveform
from ivtorch.training.data import ClipDataModule
from ivtorch.training.launch import KeepSigterm, quiet
from ivtorch.training.module import DetectorModule
from ivtorch.training.objective import Objective
from ivtorch.training.optimiser import new_optimiser, new_scheduler
from ivtorch.training.selection import KeepBest, Refit
from ivtorch.training.trainers import LAYOUT, built, new_trainer
from ivtorch.workspace import Workspace, write_tensors


def fit_detector(
    clips: Clips,
    model: ModelConfig | None = None,
    training: TrainingConfig | None = None,
    seed: int = 0,
    extractor: Extractor | None = None,
    unlabelled: Sequence[Waveform] = (),
    trainer: Mapping[str, Any] | None = None,
    workspace: Workspace | None = None,
    tracker: Tracker | None = None,
    merge_alike: bool = False,
) -> Detector:
    """Trains a detector as `train` does, on clips that are at hand, and returns it on the CPU.

    Args:
        clips: The labelled audio, whose sample rate the model takes.
        model: The model's config. The default is `multistream`.
        training: The settings of the training. The defaults suit `multistream`.
        seed: The seed of every random choice.
        extractor: A fitted extractor with the model's streams. It is copied, and EM is not
            repeated.
        unlabelled: More waveforms for the UBMs and the matrices.
        trainer: Arguments for the `Trainer`.
        workspace: The memory limit and the work folder. With a folder, the same call takes up a job
            that was killed.
        tracker: A trained tracker with the model's config. It is copied, and not trained again.
        merge_alike: Whether to look for clips of one recording, if the groups may miss some.
    """
    model = replace(with_task(model or ModelConfig(), clips), sample_rate=clips.sample_rate)
    training, workspace = training or TrainingConfig(), workspace or Workspace()
    module = DetectorModule(model, training, seed, workspace, extractor is not None, clips.labels)
    detector = module.detector
    if extractor is not None:
        detector.extractor.load_state_dict(extractor.state_dict())
    if tracker is not None and detector.tracker:
        detector.tracker.requires_grad_(False).load_state_dict(tracker.state_dict())

    options: dict[str, Any] = {"max_epochs": training.tuning.epochs} | built(trainer)
    own_stopping = any(isinstance(x, EarlyStopping) for x in options["callbacks"])
    own_stopping |= bool({"max_epochs", "max_steps"} & set(trainer or {}))
    kept = KeepBest(None if own_stopping else training.tuning.patience)
    # Nobody sees the epochs of a job without callbacks or a logger, so one calibration will do.
    watching = options["callbacks"] or options.get("logger") or options.get("enable_checkpointing")
    module.calibrates = bool(watching or training.scheduler)
    with workspace.job(), quiet():
        last = workspace.checkpoint(_job_key(module, clips, unlabelled, options))
        resumable = ([_LastEpoch(last)], [_WholeFiles()]) if last else ([], [])
        main = new_trainer(options, [kept, _Bar(), KeepSigterm(), *resumable[0]], resumable[1])
        if last and ranks.from_first(last.exists):
            note("Resuming from the last finished epoch")
            main.ckpt_path = last
        cleaning = {"merge_alike": merge_alike, "trim": model.trim_padding}
        main.fit(module, ClipDataModule(clips, training, seed, unlabelled, None, None, **cleaning))
        layout = {k: x for k, x in built(trainer).items() if k in LAYOUT}
        layout |= {"max_epochs": 1, "logger": main.loggers or False}
        with keeping_frames(detector.extractor, workspace):
            new_trainer(layout, [_Bar(), KeepSigterm()]).fit(Refit(module, kept))
    if tracker is not None and detector.tracker:
        detector.tracker.requires_grad_(True)
    return detector.cpu()


def with_task(model: ModelConfig, clips: Clips) -> ModelConfig:
    """With `auto` settled: single-label if every clip has exactly one label."""
    if model.task == "auto":
        return replace(model, task="single-label" if clips.one_label_each else "multi-label")
    require(
        model.task == "multi-label" or clips.targets.sum(1).max() <= 1,
        "the task cannot be single-label: some clips have several labels",
    )
    return model


def check_config(config: DetectorConfig) -> list[Tensor]:
    """Run a blank model once, so that a wrong class, argument or shape shows before any work.

    Returns what it computed, which changes with a user's own code.
    """
    with seeded(0), torch.no_grad():
        detector = Detector(config.model, ["one", "another"]).eval()
        objective, results = Objective(config.training), []
        vectors = torch.randn(8, detector.extractor.embedding_size)
        embeddings = Embeddings(vectors, vectors, torch.ones(8, dtype=torch.long))
        targets = torch.eye(2).repeat(4, 1)
        for head in detector.each_head():
            head.initialise(embeddings, targets)
            loss = objective(head(embeddings) + torch.randn(8, 2), targets)
            require(loss.ndim == 0, f"{config.training.loss} must return one number")
            results.append(loss[None])
        if tracker := detector.tracker:
            results += tracker(torch.randn(2, tracker.sample_rate))
        optimiser = new_optimiser(detector, objective, config.training, None)
        new_scheduler(optimiser, config.training, lambda: ((0, 0), (1, 1)))
    return results


def _job_key(
    module: DetectorModule, clips: Clips, unlabelled: Sequence[Waveform], options: dict[str, Any]
) -> str:
    """Of all that the result depends on, so that only the same job takes up a checkpoint."""
    if module.workspace.folder is None:
        return ""
    config = DetectorConfig(module.detector.config, replace(module.config, workers=None))
    parts = [*module.modules(), module.objective.loss, *options["callbacks"]]
    code = sorted({source_of(getattr(part, "func", part)) for part in parts})
    chosen = {k: _described(x) for k, x in sorted(options.items()) if k not in (*LAYOUT, "logger")}
    labels = [clips.targets, clips.labels, clips.groups, clips.events]
    state = [x.flatten().float() for x in module.state_dict().values()]
    computed = [*check_config(config), *state, *clips.waveforms, *unlabelled]
    return module.workspace.key([config, module.seed, code, chosen, labels], computed)


def _described(option: Any) -> Any:
    """Without the addresses of objects, which differ from run to run."""
    if isinstance(option, list):
        return list(map(_described, option))
    if not hasattr(option, "__dict__"):
        return option
    settings = {k: x for k, x in vars(option).items() if isinstance(x, int | float | str)}
    return [type(option).__name__, settings]


class _Bar(Callback):
    """Lightning's own bars write to stdout, which is for results."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.bar = bar("Training", module.planned_steps - module.steps_done)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self.bar.set_description_str(module.phase.name if module.phase else "tuning", False)
        self.bar.update()

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()


class _LastEpoch(Checkpoint):
    """Saves after every epoch, once all other callbacks have had their say."""

    def __init__(self, path: Path) -> None:
        self.path, self.stopped = path, False

    def on_train_epoch_end(self, trainer: Trainer, *_: Any) -> None:
        self.stopped = trainer.should_stop
        trainer.save_checkpoint(self.path, weights_only=False)

    def on_fit_start(self, trainer: Trainer, *_: Any) -> None:
        trainer.should_stop = self.stopped

    def state_dict(self) -> dict[str, Any]:
        return {"stopped": self.stopped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.stopped = state_dict["stopped"]


class _WholeFiles(TorchCheckpointIO):
    """Lightning stages a checkpoint elsewhere, and a kill or a full disk can cut its copy short."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, *_: Any, **__: Any) -> None:
        write_tensors(Path(path), checkpoint)
