"""The LightningModule: one `fit` runs EM, fits the heads, tunes end to end and sets thresholds."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ivtorch.config import TrainingConfig
from ivtorch.detector import Detector
from ivtorch.functional.batches import batch_indices
from ivtorch.functional.randomness import seeded
from ivtorch.metrics import Ranking
from ivtorch.models.fitting import fit_extractor
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import note
from ivtorch.runtime.waveforms import Waveform
from ivtorch.training.data import Batch, ClipDataModule, Step
from ivtorch.training.finishing import LEAST_VALIDATION, State, finish, fuse_tracker
from ivtorch.training.heads import Objective
from ivtorch.training.schedule import Schedule, scheduled_optimiser
from ivtorch.training.tracking import TrackerTraining
from ivtorch.workspace import Workspace

# Seconds up to which a recording that is as long as the training clips is scored whole.
_LONGEST_WHOLE_CLIP, _LONGEST_SPAN = 600, 60


class DetectorModule(LightningModule):
    """Trains a detector from a `ClipDataModule`. If `tuning.epochs` is 0, no stream is tuned.

    The tracker learns from scenes in every epoch. The heads for clips are first finished on the
    frozen extractor and kept; the tuned ones replace them only if they rank the validation clips
    better. The figures of the finished model end up in `detector.validation`.

    Args:
        detector: Trained in place.
        config: The same that the DataModule has.
        seed: Of EM's start and of the back-ends.
        workspace: Where EM keeps its progress, and what does not fit in memory.
        skip_em: Whether the detector's extractor is fitted already. The tracker's still gets EM.
    """

    def __init__(
        self,
        detector: Detector,
        config: TrainingConfig | None = None,
        seed: int = 0,
        workspace: Workspace | None = None,
        skip_em: bool = False,
    ) -> None:
        super().__init__()
        self.detector, self.config, self.seed = detector, config or TrainingConfig(), seed
        self.workspace, self.skip_em = workspace, skip_em
        self.objective = Objective(self.config)
        self.ranking = Ranking(len(detector.labels))
        # What a checkpoint needs beside the weights: L2 by head, the frozen model, the best epoch.
        self.progress: dict[str, Any] = {}
        self.tracking: TrackerTraining | None = None
        self._epochs = self.config.tuning.epochs
        self._idle: list[nn.Parameter] = []

    @property
    def data(self) -> ClipDataModule:
        data = getattr(self.trainer, "datamodule", None)
        if not isinstance(data, ClipDataModule):
            raise TypeError("DetectorModule is fitted with datamodule=ClipDataModule(...)")
        return data

    def on_fit_start(self) -> None:
        data, detector = self.data, self.detector
        require(
            (data.training.sample_rate, list(data.training.labels))
            == (detector.config.sample_rate, detector.labels),
            "the clips must have the detector's sample rate and labels",
        )
        if detector.tracker:
            sides = data.training, data.validation
            self.tracking = TrackerTraining(detector.tracker, *sides, self.config, self.seed)
        if not self.trainer.ckpt_path:
            self._start()
        elif self.tracking:
            self.tracking.use(self.progress["located"])
        if self.tracking:
            data.step_scenes = self.tracking.step_scenes
        data.wants_clips = not self.progress["stopped"]
        if self.progress["epochs_left"]:
            detector.train()
        else:
            self.trainer.limit_train_batches = 0
            self.on_train_end()

    def setup(self, stage: str) -> None:
        if stage != "fit":
            return
        most, wanted = self.trainer.max_epochs, self.config.tuning.epochs
        self._epochs = wanted if most is None or most < 0 else min(wanted, most)
        if tracker := self.detector.tracker:
            scene_steps = math.ceil(self.config.scenes.steps / max(1, self._epochs))
            self.data.schedule = Schedule(self.data.clip_steps, scene_steps)
            tracker.extractor.requires_grad_(self._epochs > 0)
            # The frame head needs its epoch even where no stream is tuned.
            if most == 0:
                self.trainer.fit_loop.max_epochs = 1

    def _start(self) -> None:
        """EM, and finished heads. Tuning starts from heads that never saw the validation clips."""
        data, detector = self.data, self.detector.eval()
        detector.span.fill_(data.span)
        most = _LONGEST_WHOLE_CLIP if detector.tracker else _LONGEST_SPAN
        detector.longest.fill_(min(np.quantile(data.seconds, 0.98), most))
        if not self.skip_em:
            waveforms = [*data.training.waveforms, *data.validation.waveforms, *data.unlabelled]
            em = self.config.em
            fit_extractor(detector.extractor, waveforms, em, self.seed, None, self.workspace)
        self.progress = {"l2": {}, "best_score": -1.0, "best_epoch": -1}
        unaware_heads, scores = finish(detector, data, self.progress["l2"])
        self.progress["frozen"] = self._snapshot(), detector.validation, scores
        room_to_gain = detector.validation.get("average_precision", 1) < 1
        tuned = bool(self._epochs and room_to_gain and len(data.validation) >= LEAST_VALIDATION)
        self.progress |= {"tuned": tuned, "stopped": not tuned}
        self.progress["epochs_left"] = tuned or bool(self.tracking)
        if tuned:
            detector.heads.load_state_dict(unaware_heads)
        if self.tracking:
            self.tracking.start(data.unlabelled, self.workspace)
            self.progress["located"] = self.tracking.located

    def _snapshot(self) -> State:
        """Of all but the tracker, whose training is never undone."""
        state = self.detector.state_dict()
        return {name: x.clone() for name, x in state.items() if not name.startswith("tracker.")}

    def configure_optimizers(self) -> Any:
        rates = scheduled_optimiser(
            self.detector, self.objective, self.config, self.data.schedule, max(1, self._epochs)
        )
        return {
            "optimizer": rates.optimizer,
            "lr_scheduler": {"scheduler": rates, "interval": "step"},
        }

    def training_step(self, step: Step, batch_idx: int) -> Tensor:
        """Soft F1 does not add up over clips, so every rank takes the loss of the whole batch."""
        losses = {}
        with seeded(self.seed + self.global_step, self.device):
            if step.clips:
                losses["loss"] = self._clip_loss(*step.clips)
            if self.tracking and step.scenes is not None:
                done = self.data.schedule.done(self.global_step)[1]
                losses["scene_loss"] = self.tracking.loss(step.scenes, done, self.objective.loss)
        self.log_dict(losses, prog_bar=True, batch_size=1)
        detector = self.detector
        resting = [] if step.clips else [detector.extractor, detector.heads]
        resting += [detector.tracker] if detector.tracker and step.scenes is None else []
        self._idle = [p for part in resting for p in part.parameters() if p.requires_grad]
        # DDP waits for a gradient of every parameter, and Lightning for a loss in every step.
        idle = self._idle if ranks.together() or not losses else []
        return torch.stack([*losses.values(), *(0 * p.flatten()[0] for p in idle)]).sum()

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        # Without a gradient, Adam leaves a parameter alone; with a zero one, it would drift on.
        for parameter in self._idle:
            parameter.grad = None
        if self.detector.tracker:
            nn.utils.clip_grad_norm_(self.detector.tracker.parameters(), 1.0)

    def _clip_loss(self, waveforms: Sequence[Waveform], targets: Tensor) -> Tensor:
        # A rank without clips scores a stand-in, so that it too has gradients to average.
        mine = self._scores(waveforms or [torch.zeros(self.detector.config.sample_rate)])
        scores = ranks.gather_with_gradient(mine[: len(waveforms)], len(targets))
        # Each head answers for the labels alone, or the windows would not learn where events are.
        with ranks.alone():
            losses = [
                self.objective(self.detector.margins(own), targets.to(own))
                + self.progress["l2"][head.view] * head.penalty()
                for head, own in zip(self.detector.each_head(), scores.unbind(1), strict=True)
            ]
        weights = self.detector.fusion[: len(losses)]
        return (torch.stack(losses) * weights).sum() / weights.sum()

    def _scores(self, waveforms: Sequence[Waveform]) -> Tensor:
        """`(B, heads, K)`. Past `pass_seconds`, each part is computed again for its gradient."""

        def score(clips: Sequence[Waveform], _: Tensor) -> Tensor:
            embeddings = self.detector.extractor.embed_each(clips)
            return torch.stack(self.detector.head_scores(embeddings), 1)

        # The tensor tells `checkpoint` which device's random state to restore.
        here = self.detector.fusion
        if self.data.fits_in_one_pass(waveforms):
            return score(waveforms, here)
        parts = batch_indices(waveforms)
        scores = [
            checkpoint(score, [waveforms[index] for index in part], here, use_reentrant=False)
            for part in parts
        ]
        return torch.cat(scores)[torch.tensor([i for part in parts for i in part]).argsort()]

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        """Ranks the clips by the heads alone, which is what their tuning can improve."""
        detector = self.detector
        if batch.waveforms and not self._resting:
            with detector.extractor.unchanged():
                embeddings = detector.extractor.embed_each(batch.waveforms)
            scores = detector.fuse(detector.head_scores(embeddings)) - detector.thresholds
            self.ranking.update(scores, batch.targets[ranks.rank() :: ranks.count()].to(scores))

    @property
    def _resting(self) -> bool:
        """Whether only the tracker is still learning."""
        return self.trainer.state.fn == "fit" and self.progress["stopped"]

    def on_validation_epoch_end(self) -> None:
        if self._resting:
            score = self.progress["frozen"][1].get("average_precision", 0.0)
            score = self.progress["best_score"] if self.progress["tuned"] else score
        else:
            score = float(self.ranking.compute()["mean_average_precision"])
            self.ranking.reset()
        self.log("average_precision", score, prog_bar=True, sync_dist=True)
        fitting = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        if fitting and not self._resting and score > self.progress["best_score"]:
            best = {"best_score": score, "best_epoch": self.current_epoch, "best": self._snapshot()}
            self.progress |= best

    def on_train_epoch_end(self) -> None:
        progress, last = self.progress, self.current_epoch + 1 >= self._epochs
        if last or self.current_epoch - progress["best_epoch"] >= self.config.tuning.patience:
            progress["stopped"], self.data.wants_clips = True, False
        if last or (progress["stopped"] and not self.tracking):
            self.trainer.should_stop, progress["epochs_left"] = True, False

    def on_train_end(self) -> None:
        detector, progress = self.detector.eval(), self.progress
        frozen, figures, scores = progress["frozen"]
        if progress["tuned"]:
            detector.load_state_dict(progress.get("best", {}), strict=False)
            tuned_scores = finish(detector, self.data, progress["l2"])[1]
            before, after = (x["average_precision"] for x in (figures, detector.validation))
            kept = "tuned" if after > before else "frozen"
            note(
                f"Validation average precision: {before:.3f} frozen, {after:.3f} tuned; "
                f"keeping {kept}"
            )
            if after > before:
                frozen, figures, scores = {}, detector.validation, tuned_scores
        detector.load_state_dict(frozen, strict=False)
        detector.validation = figures
        if self.tracking:
            self.tracking.tracker.requires_grad_(True)
            event_figures = self.tracking.finish()
            fuse_tracker(detector, self.data, scores)
            detector.validation = detector.validation | event_figures

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["progress"] = self.progress

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.progress = checkpoint["progress"]
