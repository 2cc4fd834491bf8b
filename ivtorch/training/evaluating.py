"""Validation, testing and prediction under a `Trainer`, and the calibration that goes with them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ivtorch.detector import EVENT_PREFIX
from ivtorch.runtime import ranks
from ivtorch.runtime.modes import evaluating
from ivtorch.runtime.waveforms import Waveform
from ivtorch.training.batches import Batch
from ivtorch.training.data import Split
from ivtorch.training.phases import PhasedModule
from ivtorch.training.steps import Step
from ivtorch.training.tracking import TrackerTraining
from ivtorch.training.validation import calibrate_clips, clip_metrics, heads_precision


class EvaluatingModule(PhasedModule):
    """Within `fit`, validation also sets the thresholds. Outside it, nothing is changed."""

    split: Split

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.tracking: TrackerTraining | None = None
        self.calibrates = True
        """Whether every validation and checkpoint does. If not, the caller must, after `fit`."""
        self._calibrated_at = -1
        self._track_loss = 0.0
        self._scored: list[tuple[Tensor, Tensor]] = []

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The detector's scores: `(B, S)` → `(B, K)`, positive meaning present."""
        return self.detector(waveforms, lengths)

    def on_before_batch_transfer(self, batch: Any, dataloader_idx: int) -> Any:
        return batch if isinstance(batch, Step) else self.as_batch(batch)

    def as_batch(self, batch: Any) -> Batch:
        return Batch.of(batch, len(self.detector.labels), self.detector.config.frame_dim)

    def transfer_batch_to_device(self, batch: Any, *_: Any, **__: Any) -> Any:
        """Audio is moved once it is padded, and targets with the scores."""
        return batch

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        tracked = self.calibrates or self.trainer.state.fn != "fit"
        if batch.waveforms:
            self._scored.append((self._opinions(batch.waveforms, tracked), batch.labelled()))

    def test_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.validation_step(batch, batch_idx)

    def predict_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """The scores `(B, K)`, which `detector.decide` turns into labels."""
        return self.detector.score_each(batch.waveforms)

    def on_validation_epoch_end(self) -> None:
        opinions, targets = self._all_scored()
        if self.trainer.sanity_checking:
            return
        metrics = {"heads_average_precision": heads_precision(self.detector, opinions, targets)}
        if self.trainer.state.fn != "fit":
            metrics |= self._metrics(opinions, targets)
        elif self.calibrates:
            self.calibrate(opinions, targets)
            metrics |= self.detector.validation | self._metrics(opinions, targets)
            # The best checkpoint should be good at both jobs.
            metrics["loss"] += self._track_loss
        self._log("val", metrics)

    def on_test_epoch_end(self) -> None:
        self._log("test", self._metrics(*self._all_scored()))

    def on_train_end(self) -> None:
        self._catch_up()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        if self.trainer.state.fn == "fit" and not self.trainer.state.stopped and self._catch_up():
            checkpoint["state_dict"] = self.state_dict()

    def calibrate(self, opinions: Tensor | None, targets: Tensor) -> None:
        """Set the fusion weights and all thresholds, and the detector's validation metrics."""
        detector = self.detector
        events = {k: x for k, x in detector.validation.items() if k.startswith(EVENT_PREFIX)}
        if self.tracking:
            with evaluating(detector):
                events, self._track_loss = self.tracking.calibrate()
        detector.validation = events
        if opinions is not None:
            calibrate_clips(detector, opinions, targets)
            detector.validation = clip_metrics(detector, opinions, targets) | events
        self._calibrated_at = self.steps_done

    def _catch_up(self) -> bool:
        """Calibrate, if a step was taken since the last validation."""
        if not self.calibrates or self._calibrated_at == self.steps_done:
            return False
        clips = self.split.validation
        opinions = ranks.shared_rows(self._opinions, clips.waveforms) if len(clips) else None
        self.calibrate(opinions, clips.targets)
        return True

    def _opinions(self, waveforms: Sequence[Waveform], tracked: bool = True) -> Tensor:
        with evaluating(self.detector):
            return torch.stack([x.opinions for x in self.detector.judge_each(waveforms, tracked)])

    def _all_scored(self) -> tuple[Tensor, Tensor]:
        batches = [batch for some in ranks.gather(self._scored) for batch in some]
        self._scored = []
        opinions, targets = map(torch.cat, zip(*batches, strict=True))
        return opinions, targets

    def _metrics(self, opinions: Tensor, targets: Tensor) -> dict[str, float]:
        scores = self.detector.score(opinions).to(self.device)
        loss = float(self.objective(scores, targets.to(scores)))
        return clip_metrics(self.detector, opinions, targets) | {"loss": loss}

    def _log(self, stage: str, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            shown = name in ("loss", "average_precision")
            self.log(f"{stage}_{name}", float(value), prog_bar=shown, sync_dist=True)
