"""The LightningModule: one `fit` runs EM, fits the heads, tunes end to end and sets thresholds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from pytorch_lightning.trainer.states import RunningStage
from torch import Tensor, nn

from ivtorch.config import ModelConfig, TrainingConfig, from_plain, plain
from ivtorch.data.scenes import Scene
from ivtorch.detector import Detector
from ivtorch.features.pretrained import KeptFrames, keep_frames
from ivtorch.functional.randomness import seeded
from ivtorch.models.extractor import Extractor
from ivtorch.models.fitting import fit_extractor
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.fingerprints import fingerprint
from ivtorch.runtime.progress import note
from ivtorch.training.batches import Batch, read_loader
from ivtorch.training.data import ClipDataModule, Split, loader
from ivtorch.training.evaluating import EvaluatingModule
from ivtorch.training.heads import Cached, HeadTraining
from ivtorch.training.locating import new_locating_head
from ivtorch.training.objective import Objective
from ivtorch.training.optimiser import new_optimiser, new_scheduler
from ivtorch.training.phases import Phases
from ivtorch.training.steps import Epochs, Schedule, Step, endless, given_loaders, interleaved
from ivtorch.training.tracking import TrackerTraining
from ivtorch.training.trainers import require_full_weights
from ivtorch.training.tuning import clip_loss
from ivtorch.training.validation import heads_precision
from ivtorch.workspace import Workspace

# Seconds up to which a recording that is as long as the training clips is scored whole.
_LONGEST_WHOLE_CLIP, _LONGEST_SPAN = 600, 60


class DetectorModule(EvaluatingModule):
    """Trains a detector under any `Trainer`, which decides on epochs, stopping and checkpoints.

    `fit` takes a `ClipDataModule`, or loaders of `(waveforms, targets)` at the model's sample
    rate. It runs EM, and begins the first epoch by fitting the heads on cached vectors. All
    further steps tune the whole chain, on clips and on scenes. Every checkpoint holds a finished
    `detector`, whose thresholds belong to its weights.

    Args:
        detector: The detector, which is trained in place. It may also be the `ModelConfig` of a new
            one, together with `labels`. A tracker without a parameter that requires a gradient is
            left as it is.
        config: The settings of the training.
        seed: The seed of every random choice.
        workspace: Where EM keeps its progress, and what does not fit in memory.
        skip_em: Whether the detector's extractor is fitted already. The tracker's still gets EM.
        labels: The K class names of a new detector.
    """

    def __init__(
        self,
        detector: Detector | ModelConfig | dict[str, Any],
        config: TrainingConfig | dict[str, Any] | None = None,
        seed: int = 0,
        workspace: Workspace | None = None,
        skip_em: bool = False,
        labels: Sequence[str] = (),
    ) -> None:
        settings: TrainingConfig = from_plain(TrainingConfig, config or {})
        with seeded(seed):
            if not isinstance(detector, Detector):
                detector = Detector(from_plain(ModelConfig, detector), labels)
            super().__init__(detector, Objective(settings), settings, seed)
            self.locator = new_locating_head(detector.tracker) if detector.tracker else None
        configs = {"detector": plain(detector.config), "config": plain(settings)}
        self.save_hyperparameters(configs | {"labels": detector.labels, "seed": seed})
        self.workspace, self.skip_em = workspace or Workspace(), skip_em
        self.heads = HeadTraining(detector, self.objective, seed)
        self.schedule = Schedule()
        self.tunes_clips = True
        """A callback may clear this, so that only the tracker goes on learning."""
        self.cached: Cached | None = None
        self.frozen_precision = 0.0
        """The average precision on the validation clips of the heads, before any tuning."""
        self._progress: dict[str, Any] = {}
        self._epochs: Epochs | None = None
        self._held_still: list[Tensor] = []
        self._kept_frames = KeptFrames(self.workspace)

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        require_full_weights(trainer)
        if self._data:
            self._data.serve(self.detector.extractor)
        if stage != "fit":
            return
        require(
            trainer.world_size == ranks.count(),
            f"the job has {ranks.count()} processes, but the Trainer uses {trainer.world_size}",
        )
        keep_frames(self.detector.extractor, self._kept_frames)
        self._tuning_epochs = self.config.tuning.epochs if trainer.max_epochs else 0
        # The heads need their epoch even where no stream is tuned.
        trainer.fit_loop.max_epochs = trainer.max_epochs or 1
        if not self._tuning_epochs:
            streams = (x.parameters() for x in self.modules() if isinstance(x, Extractor))
            self._held_still += [
                p.requires_grad_(False) for p in chain(*streams) if p.requires_grad
            ]

    def teardown(self, stage: str) -> None:
        keep_frames(self.detector.extractor, None)
        while self._held_still:
            self._held_still.pop().requires_grad_(True)

    def configure_optimizers(self) -> Any:
        def progress() -> tuple[tuple[int, int], tuple[int, int]]:
            if self._epochs is None:
                return (0, 0), (1, 1)
            return self.schedule.done(self.steps_done), self.schedule.done(self.planned_steps)

        optimiser = new_optimiser(self.detector, self.objective, self.config, self.locator)
        return {
            "optimizer": optimiser,
            "lr_scheduler": new_scheduler(optimiser, self.config, progress),
        }

    @property
    def planned_steps(self) -> int:
        """The training steps of the whole `fit`, unless it stops early."""
        trainer, schedule = self.trainer, self.schedule
        epochs = trainer.max_epochs if (trainer.max_epochs or 0) > 0 else 10**6
        limit = trainer.limit_train_batches
        length = min(limit, schedule.length) if isinstance(limit, int) else limit * schedule.length
        steps = schedule.warm_up + round(length) * (epochs or 1)
        most = trainer.max_steps * trainer.accumulate_grad_batches
        return min(steps, most) if most >= 0 else steps

    @property
    def _resuming(self) -> bool:
        return bool(self.trainer.ckpt_path)

    def on_fit_start(self) -> None:
        trainer, detector, located = self.trainer, self.detector, self._progress.get("located")
        length = self._read_data()
        require(
            not self._resuming or self._progress.get("data") == self._data_key(),
            f"{trainer.ckpt_path} is a checkpoint of other clips. To learn from these with its "
            "weights, load it with load_from_checkpoint, and fit without it",
        )
        trained = self._progress.get("warm", False)
        if trained and (self._resuming or trainer.current_epoch):
            if self._data:
                self._data.use_groups(self._progress["groups"])
            self._settle_split()
            if self.tracking and located:
                self.tracking.use(located)
        else:
            self.steps_done, self.tunes_clips = 0, True
            self._fit_extractor(trained)
            self._settle_split()
            self.schedule = Schedule(self._queue_warm_up(trained))

        (batches,) = given_loaders(trainer, RunningStage.TRAINING)
        length = len(batches) if self._data else length
        clip_steps = length if self._tuning_epochs or trainer.max_epochs != 1 else 0
        scene_steps = math.ceil(self.config.scenes.steps / max(1, self._tuning_epochs))
        warm_up = self.schedule.warm_up
        self.schedule = Schedule(warm_up, clip_steps, scene_steps * bool(self.tracking))
        if self.planned_steps <= warm_up and self.schedule.length:
            note(f"Not tuning: the Trainer stops within the {warm_up} steps of the warm-up")
        clips = partial(self._clips_from, batches, length)
        steps = interleaved(self.schedule, lambda: self.steps_done, clips, self._scenes_from)
        self._epochs = Epochs(trainer, self.schedule, steps)
        self._epochs.replace_loader()
        detector.train()

    @property
    def _data(self) -> ClipDataModule | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, ClipDataModule) else None

    def _read_data(self) -> int:
        """Set the split. Returns how many batches a plain loader has."""
        model, labels = self.detector.config, self.detector.labels
        if data := self._data:
            require(
                (data.clips.sample_rate, list(data.clips.labels)) == (model.sample_rate, labels),
                "the clips must have the detector's sample rate and labels",
            )
            self.split = data.split
            return 0
        loaders = given_loaders(self.trainer, RunningStage.TRAINING)
        require(len(loaders) == 1, "fit needs one loader of training clips, or a ClipDataModule")
        held_out = chain(*given_loaders(self.trainer, RunningStage.VALIDATING))
        with seeded(self.seed):
            training, length = read_loader(loaders[0], labels, model, self.workspace.memory)
            validation, _ = read_loader(held_out, labels, model, self.workspace.memory / 4)
        require(len(training) > 1, "training needs at least two clips")
        self.split = Split(training, validation)
        return length

    def _data_key(self) -> str:
        return fingerprint(
            self.split.training.targets.sum(0) + self.split.validation.targets.sum(0)
        )

    def _fit_extractor(self, trained: bool) -> None:
        """EM uses no labels, so it hears the validation clips too."""
        split, detector = self.split, self.detector.eval()
        detector.span.fill_(split.span)
        most = _LONGEST_WHOLE_CLIP if detector.tracker else _LONGEST_SPAN
        detector.longest.fill_(min(np.quantile(split.seconds, 0.98), most))
        if not (self.skip_em or trained):
            waveforms = [*split.training.waveforms, *split.validation.waveforms, *split.unlabelled]
            report = partial(self._record_em, "em_")
            em, extractor = self.config.em, detector.extractor
            fit_extractor(extractor, waveforms, em, self.seed, None, self.workspace, report)
        if self._data:
            self._data.merge_sources(detector.extractor)

    def _settle_split(self) -> None:
        self.split, tracker = (self._data or self).split, self.detector.tracker
        if not len(self.split.validation):
            note("No validation set: the thresholds keep their defaults")
        if self.detector.config.frame_dim and self.split.training.targets.all(0).any():
            note("A label is on every clip, and will be found in any frames: add clips without it")
        self.tracking = None
        if tracker and any(parameter.requires_grad for parameter in tracker.parameters()):
            self.tracking = TrackerTraining(tracker, self.split, self.objective, self.seed)

    def _queue_warm_up(self, trained: bool) -> int:
        """Returns how many steps it takes. A detector that was trained keeps its heads."""
        penalties = [] if trained else self.heads.penalties(self.split)
        phases, steps = [self._fit_heads(penalties)], len(penalties) * self.heads.steps
        if self.tracking and self.locator:
            self.tracking.start(self.workspace, partial(self._record_em, "em_tracker_"), trained)
            phases.append(self.tracking.locate(self.locator))
            steps += self.tracking.locating_steps
        self.run_phases(chain(*phases))
        return steps

    def _record_em(self, prefix: str, name: str, objectives: list[float]) -> None:
        for iteration, objective in enumerate(objectives):
            self.record({prefix + name: objective}, iteration)

    def _fit_heads(self, penalties: Sequence[float]) -> Phases:
        if penalties:
            self.cached = self.heads.cache(self.split)
            yield from self.heads.search(self.cached, penalties)
            if held_out := self.cached.validation:
                opinions = self.heads.opinions(held_out)
                self.frozen_precision = heads_precision(self.detector, opinions, held_out.targets)
                self.record({"frozen_average_precision": self.frozen_precision}, self.steps_done)

    def _clips_from(self, batches: Any, length: int, first: int) -> Iterator[Batch | None]:
        source = endless(batches, length, first, self.seed)
        while True:
            yield self.as_batch(next(source)) if self.tunes_clips else None

    def _scenes_from(self, first: int) -> Iterator[Sequence[Scene]]:
        if self.tracking:
            gpu = self.device.type == "cuda"
            yield from loader(
                self.tracking.batches(), range(first, 2**62), self.config.workers, gpu
            )

    def losses(self, batch: Step) -> Mapping[nn.Module, Tensor]:
        detector, losses = self.detector, dict[nn.Module, Tensor]()
        clip_step, scene_step = self.schedule.done(self.steps_done)
        if batch.clips and self.tunes_clips:
            part = nn.ModuleList([detector.extractor, detector.heads, self.objective]).train()
            # Variations never come again, and any plain loader may make them.
            self._kept_frames.grows = bool(self._data and not self._data.varies_clips)
            losses[part] = clip_loss(self.heads, batch.clips)
            self.record_loss("clip", losses[part], clip_step)
        if self.tracking and batch.scenes is not None:
            part = nn.ModuleList([self.tracking.tracker, self.objective]).train()
            losses[part] = self.tracking.loss(batch.scenes, scene_step)
            self.record_loss("scene", losses[part], scene_step)
        if losses:
            total = torch.stack(list(losses.values())).sum().detach()
            self.log("train_loss", total, prog_bar=True, batch_size=1)
        return losses

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        super().on_before_optimizer_step(optimizer)
        if self.tracking and not self.phase:
            nn.utils.clip_grad_norm_(self.tracking.tracker.parameters(), 1.0)

    def on_train_batch_end(self, *arguments: Any) -> None:
        self._kept_frames.grows = True
        super().on_train_batch_end(*arguments)

    def on_fit_end(self) -> None:
        super().on_fit_end()
        # That ends the loaders' workers.
        if self._epochs is not None:
            self._note_progress()
            self._epochs.steps, self._epochs = iter(()), None

    def _note_progress(self) -> None:
        """What going on needs beside the weights, in plain values."""
        groups = self._data and self._data.clips.groups
        self._progress = {
            "steps_done": self.steps_done,
            "schedule": list(self.schedule),
            "warm": self.steps_done >= self.schedule.warm_up,
            "data": self._data_key(),
            "groups": groups and list(map(str, groups)),
            "located": self.tracking and self.tracking.located,
            "l2": dict(self.heads.l2),
            "tunes_clips": self.tunes_clips,
            "frozen_precision": self.frozen_precision,
        }

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        if self._epochs is not None:
            self._note_progress()
        checkpoint["ivtorch"] = self._progress | {"validation": self.detector.validation}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        saved = checkpoint.get("hyper_parameters", {}).get("labels")
        require(saved == self.detector.labels, f"the checkpoint is of other labels: {saved}")
        self._progress = state = checkpoint["ivtorch"]
        self.detector.eval().validation = state["validation"]
        if "steps_done" in state:
            self.steps_done, self.schedule = state["steps_done"], Schedule(*state["schedule"])
            self.heads.l2, self.tunes_clips = state["l2"], state["tunes_clips"]
            self.frozen_precision = state["frozen_precision"]
