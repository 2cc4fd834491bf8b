"""The LightningModule: one `fit` runs EM, fits the heads, tunes end to end and sets thresholds."""

import copy
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor

from ivtorch.config import TrainingConfig
from ivtorch.data.clips import Clips
from ivtorch.detector import Detector
from ivtorch.errors import require
from ivtorch.metrics import F1, Ranking
from ivtorch.models.fitting import fit_extractor
from ivtorch.progress import note
from ivtorch.training.data import Batch, ClipDataModule
from ivtorch.training.heads import Examples, Objective, calibrate, fit_head

# Fewer validation clips can neither show that tuning helps nor place a threshold.
_LEAST_VALIDATION = 20


class DetectorModule(LightningModule):
    """Trains a detector from a `ClipDataModule`: back-ends alone if `tuning.epochs` is 0.

    The frozen model is finished first and kept. The tuned one replaces it only if it ranks the
    validation clips better. The figures of the one kept end up in `detector.validation`.
    """

    def __init__(
        self, detector: Detector, config: TrainingConfig | None = None, seed: int = 0
    ) -> None:
        super().__init__()
        self.detector, self.config, self.seed = detector, config or TrainingConfig(), seed
        self.objective = Objective(self.config)
        self.ranking = Ranking(len(detector.labels))
        # What a checkpoint needs beside the weights: L2 by head, the frozen model, the best epoch.
        self.progress: dict[str, Any] = {}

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
        if self.trainer.ckpt_path:
            return
        detector.eval()
        detector.span.fill_(data.span)
        detector.longest.fill_(data.longest)
        waveforms = [*data.training.waveforms, *data.validation.waveforms, *data.unlabelled]
        fit_extractor(detector.extractor, waveforms, self.config.em, self.seed)
        self.progress = {"l2": {}, "best_score": -1.0, "best_epoch": -1}
        unaware_heads = self._fit_heads()
        self.progress |= {"frozen": self._snapshot(), "frozen_figures": self.detector.validation}
        room_to_gain = self.detector.validation.get("average_precision", 1) < 1
        if self.config.tuning.epochs and room_to_gain and len(data.validation) >= _LEAST_VALIDATION:
            detector.heads.load_state_dict(unaware_heads)
            detector.train()
        else:
            self.trainer.limit_train_batches = 0

    def _fit_heads(self) -> dict[str, Tensor]:
        """Finish the model on the extractor as it stands.

        Heads are fitted without the validation clips, calibrated and judged on them, and then
        fitted again on all clips. Returns the state of the first ones.
        """
        data, detector = self.data, self.detector
        training = Examples.join(*map(self._examples, data.for_backends()))
        validation = self._examples(data.validation) if len(data.validation) else None
        if validation:
            self._fit_and_choose_l2(training, validation)
            if len(data.validation) >= _LEAST_VALIDATION:
                calibrate(detector, validation)
            with torch.no_grad():
                self.detector.validation = self._measure(
                    detector.score(validation.embeddings), validation.targets
                )
        unaware_heads = copy.deepcopy(detector.heads.state_dict())
        everything = Examples.join(training, validation) if validation else training
        for head in detector.each_head():
            l2 = self.progress["l2"].get(head.view, self.config.l2[0])
            fitted = fit_head(detector, head.view, everything, self.config, l2, self.seed)
            head.load_state_dict(fitted.state_dict())
        return unaware_heads

    def _fit_and_choose_l2(self, training: Examples, validation: Examples) -> None:
        chosen = self.progress["l2"]
        for head in self.detector.each_head():
            trials = []
            for l2 in [chosen[head.view]] if head.view in chosen else self.config.l2:
                trial = fit_head(self.detector, head.view, training, self.config, l2, self.seed)
                with torch.no_grad():
                    margins = self.detector.margins(trial(validation.embeddings))
                trials.append(
                    (self._measure(margins, validation.targets)["average_precision"], l2, trial)
                )
            _, chosen[head.view], best = max(trials, key=lambda trial: trial[:2])
            head.load_state_dict(best.state_dict())

    @torch.no_grad()
    def _examples(self, clips: Clips) -> Examples:
        embeddings = self.detector.extractor.embed_each(clips.waveforms)
        return Examples(embeddings, clips.targets.to(embeddings.clips))

    def _measure(self, scores: Tensor, targets: Tensor) -> dict[str, float]:
        f1, ranking = F1(scores.shape[1]), Ranking(scores.shape[1])
        decisions, targets = self.detector.decide(scores).cpu(), targets.cpu()
        counted = f1(decisions, targets)
        return {
            "clips": len(targets),
            "average_precision": float(ranking(scores.cpu(), targets)["mean_average_precision"]),
            "macro_f1": float(counted["macro_f1"]),
            "micro_f1": float(counted["micro_f1"]),
            "accuracy": float((decisions == targets).all(1).float().mean()),
        }

    def _snapshot(self) -> dict[str, Tensor]:
        return copy.deepcopy(self.detector.state_dict())

    def configure_optimizers(self) -> Any:
        tuning, streams = self.config.tuning, list(self.detector.extractor)
        groups = [
            (tuning.feature_rate, [stream.features for stream in streams]),
            (tuning.ubm_rate, [stream.ubm for stream in streams]),
            (tuning.matrix_rate, [stream.variability for stream in streams]),
            (tuning.backend_rate, [self.detector.heads, self.objective]),
        ]
        optimiser = torch.optim.Adam(
            [
                {"params": [p for module in modules for p in module.parameters()], "lr": rate}
                for rate, modules in groups
            ]
        )
        steps = max(1, tuning.epochs * self.data.steps_per_epoch)
        # A short ramp up, a plateau, and a ramp down over the second half.
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimiser, lambda step: max(0, min(1, (step + 1) / 5, 2 * (1 - step / steps)))
        )
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        waveforms, targets = batch
        embeddings = self.detector.extractor.embed_each(waveforms)
        # Each head answers for the labels alone, or the windows would not learn where events are.
        losses = [
            self.objective(self.detector.margins(head(embeddings)), targets)
            + self.progress["l2"][head.view] * head.penalty()
            for head in self.detector.each_head()
        ]
        loss = torch.stack(losses) @ (self.detector.fusion / self.detector.fusion.sum())
        self.log("loss", loss, prog_bar=True, batch_size=len(targets))
        return loss

    def validation_step(self, batch: Batch, batch_idx: int) -> None:
        waveforms, targets = batch
        self.ranking.update(
            self.detector.score(self.detector.extractor.embed_each(waveforms)), targets
        )

    def on_validation_epoch_end(self) -> None:
        score = float(self.ranking.compute()["mean_average_precision"])
        self.ranking.reset()
        self.log("average_precision", score, prog_bar=True)
        fitting = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        if fitting and score > self.progress["best_score"]:
            best = {"best_score": score, "best_epoch": self.current_epoch, "best": self._snapshot()}
            self.progress |= best

    def on_train_epoch_end(self) -> None:
        stalled = self.current_epoch - self.progress["best_epoch"] >= self.config.tuning.patience
        if stalled or self.current_epoch + 1 >= self.config.tuning.epochs:
            self.trainer.should_stop = True

    def on_train_end(self) -> None:
        self.detector.eval().load_state_dict(self.progress.get("best") or self._snapshot())
        self._fit_heads()
        frozen = self.progress["frozen_figures"]
        before, after = frozen["average_precision"], self.detector.validation["average_precision"]
        if not after > before:
            self.detector.load_state_dict(self.progress["frozen"])
            self.detector.validation = frozen
        kept = "tuned" if after > before else "frozen"
        note(
            f"Validation average precision: {before:.3f} frozen, {after:.3f} tuned; keeping {kept}"
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["progress"] = self.progress

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.progress = checkpoint["progress"]
