"""What `train` adds to the `Trainer`'s loop: keeping the best heads, and refitting them."""

from typing import Any, cast

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor

from ivtorch.detector import Detector
from ivtorch.runtime import ranks
from ivtorch.runtime.progress import note
from ivtorch.training.heads import Cached
from ivtorch.training.module import DetectorModule
from ivtorch.training.optimiser import new_optimiser
from ivtorch.training.phases import PhasedModule, Phases
from ivtorch.training.validation import LEAST_VALIDATION, has_both_kinds, heads_precision

State = dict[str, Tensor]


class KeepBest(Callback):
    """Keeps the extractor and heads from before any tuning, and those of the best epoch.

    Args:
        patience: Epochs without a gain that end the tuning on clips. With None, only the
            `Trainer` ends it.
    """

    def __init__(self, patience: int | None) -> None:
        self.patience, self.best_score, self.best_epoch = patience, -1.0, -1
        self.frozen: State = {}
        self.best: State = {}

    def state_dict(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("best_score", "best_epoch", "frozen", "best")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        module = cast(DetectorModule, pl_module)
        if module.phase or self.frozen or not module.schedule.clips:
            return
        self.frozen, clips = _snapshot(module.detector), len(module.split.validation)
        if self.patience and clips < LEAST_VALIDATION:
            _stop(module, f"Not tuning on clips: {clips} validation clips cannot show a gain")
        elif self.patience and not has_both_kinds(module.split.validation.targets):
            _stop(module, "Not tuning on clips: the validation clips all have the same labels")
        elif self.patience and module.frozen_precision >= 1:
            _stop(module, "Not tuning on clips: the validation clips are all ranked rightly")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(DetectorModule, pl_module)
        if trainer.sanity_checking or not (self.frozen and module.tunes_clips):
            return
        score = float(trainer.callback_metrics["val_heads_average_precision"])
        if score > self.best_score:
            self.best_score, self.best_epoch = score, trainer.current_epoch
            self.best = _snapshot(module.detector)
        elif self.patience and trainer.current_epoch - self.best_epoch >= self.patience:
            _stop(module, f"Tuning on clips ends: no gain in {self.patience} epochs")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(DetectorModule, pl_module)
        if not (module.tunes_clips or module.calibrates):
            trainer.limit_val_batches = 0


def _stop(module: DetectorModule, reason: str) -> None:
    note(reason)
    module.tunes_clips = False
    module.trainer.should_stop |= not module.tracking


def _snapshot(detector: Detector) -> State:
    """Of all but the tracker, whose training is never undone."""
    state = detector.state_dict().items()
    return {k: x.to("cpu", copy=True) for k, x in state if k.startswith(("extractor.", "heads."))}


class Refit(PhasedModule):
    """The last step of `train`, after a `DetectorModule` has been fitted.

    The best epoch's extractor gets fresh heads, and is kept if they beat the frozen ones. The
    winner is calibrated and measured. Only then do its heads learn the validation clips too.
    """

    def __init__(self, fitted: DetectorModule, kept: KeepBest) -> None:
        super().__init__(fitted.detector, fitted.objective, fitted.config, fitted.seed)
        self.steps_done, self.kept = fitted.steps_done, kept
        # A tuple keeps it from becoming a submodule.
        self._fitted = (fitted,)
        held_out = bool(len(fitted.split.validation))
        phases = held_out * (bool(kept.best) + self.config.refit)
        self.planned_steps = self.steps_done + phases * fitted.heads.steps

    def configure_optimizers(self) -> Any:
        return new_optimiser(self.detector, self.objective, self.config, None)

    def train_dataloader(self) -> range:
        return range(max(1, self.planned_steps - self.steps_done))

    def on_fit_start(self) -> None:
        self.run_phases(self._refit())

    def _refit(self) -> Phases:
        (fitted,), detector = self._fitted, self.detector
        heads, cached = fitted.heads, None
        if not len(fitted.split.validation):
            return
        if self.kept.best:
            detector.load_state_dict(self.kept.best, strict=False)
            cached = heads.cache(fitted.split)
            yield heads.fit("refit", cached.training)
            before = fitted.frozen_precision
            after = heads_precision(
                detector, self._opinions(cached), cached.validation_clips.targets
            )
            note(
                f"Validation average precision: {before:.3f} frozen, {after:.3f} tuned; "
                f"keeping {'tuned' if after > before else 'frozen'}"
            )
            cached = cached if after > before else None
        if cached is None:
            detector.load_state_dict(self.kept.frozen, strict=False)
            cached = fitted.cached or heads.cache(fitted.split)
        fitted.cached, clips, opinions = None, cached.validation_clips, self._opinions(cached)
        if tracker := detector.eval().tracker:
            peaks = ranks.shared_rows(
                lambda x: tracker.peaks(tracker.track_each(x)), clips.waveforms
            )
            opinions = torch.cat([opinions, peaks[:, None]], 1)
        fitted.calibrate(opinions, clips.targets)
        if self.config.refit:
            yield heads.fit("refit_with_validation", cached.training.plus(cached.validation))

    def _opinions(self, cached: Cached) -> Tensor:
        return self._fitted[0].heads.opinions(cached.validation or cached.training)
