"""The LightningModule: one `fit` runs EM, fits the heads, tunes end to end and sets thresholds."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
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
from ivtorch.training.data import Batch, ClipDataModule
from ivtorch.training.finishing import LEAST_VALIDATION, State, finish
from ivtorch.training.heads import Objective
from ivtorch.workspace import Workspace


class DetectorModule(LightningModule):
    """Trains a detector from a `ClipDataModule`: back-ends alone if `tuning.epochs` is 0.

    The frozen model is finished first and kept. The tuned one replaces it only if it ranks the
    validation clips better. The figures of the one kept end up in `detector.validation`.

    Args:
        detector: Trained in place.
        config: The same that the DataModule has.
        seed: Of EM's start and of the back-ends.
        workspace: Where EM keeps its progress, and what does not fit in memory.
    """

    def __init__(
        self,
        detector: Detector,
        config: TrainingConfig | None = None,
        seed: int = 0,
        workspace: Workspace | None = None,
    ) -> None:
        super().__init__()
        self.detector, self.config, self.seed = detector, config or TrainingConfig(), seed
        self.workspace = workspace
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
        if not self.trainer.ckpt_path:
            tuning = self._fit_frozen()
        elif not (tuning := not self.progress["stopped"]):
            self.on_train_end()
        if tuning:
            detector.train()
        else:
            self.trainer.limit_train_batches = 0

    def _fit_frozen(self) -> bool:
        """Returns whether tuning follows, from heads that have not seen the validation clips."""
        data, detector = self.data, self.detector.eval()
        detector.span.fill_(data.span)
        detector.longest.fill_(data.longest)
        waveforms = [*data.training.waveforms, *data.validation.waveforms, *data.unlabelled]
        fit_extractor(
            detector.extractor, waveforms, self.config.em, self.seed, None, self.workspace
        )
        self.progress = {"l2": {}, "best_score": -1.0, "best_epoch": -1, "stopped": False}
        unaware_heads = finish(detector, data, self.progress["l2"])
        self.progress |= {"frozen": self._snapshot(), "frozen_figures": detector.validation}
        room_to_gain = detector.validation.get("average_precision", 1) < 1
        wanted = self.config.tuning.epochs and self.trainer.max_epochs != 0
        if not (wanted and room_to_gain and len(data.validation) >= LEAST_VALIDATION):
            return False
        detector.heads.load_state_dict(unaware_heads)
        return True

    def _snapshot(self) -> State:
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
        """Soft F1 does not add up over clips, so every rank takes the loss of the whole batch."""
        waveforms, targets = batch
        with seeded(self.seed + self.global_step, self.device):
            # A rank without clips scores a stand-in, so that it too has gradients to average.
            mine = self._scores(waveforms or [torch.zeros(self.detector.config.sample_rate)])
        scores = ranks.gather_with_gradient(mine[: len(waveforms)], len(targets))
        # Each head answers for the labels alone, or the windows would not learn where events are.
        with ranks.alone():
            losses = [
                self.objective(self.detector.margins(own), targets)
                + self.progress["l2"][head.view] * head.penalty()
                for head, own in zip(self.detector.each_head(), scores.unbind(1), strict=True)
            ]
        loss = (torch.stack(losses) * self.detector.fusion).sum() / self.detector.fusion.sum()
        self.log("loss", loss, prog_bar=True, batch_size=len(targets))
        return loss

    def _scores(self, waveforms: Sequence[Waveform]) -> Tensor:
        """`(B, heads, K)`. Past `pass_seconds`, each part is computed again for its gradient."""

        def score(clips: Sequence[Waveform], _: Tensor) -> Tensor:
            embeddings = self.detector.extractor.embed_each(clips)
            return torch.stack([head(embeddings) for head in self.detector.each_head()], 1)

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
        scores, targets = self.detector.score_each(batch.waveforms), batch.targets
        self.ranking.update(scores.to(targets.device), targets[ranks.rank() :: ranks.count()])

    def on_validation_epoch_end(self) -> None:
        score = float(self.ranking.compute()["mean_average_precision"])
        self.ranking.reset()
        self.log("average_precision", score, prog_bar=True, sync_dist=True)
        fitting = self.trainer.state.fn == "fit" and not self.trainer.sanity_checking
        if fitting and score > self.progress["best_score"]:
            best = {"best_score": score, "best_epoch": self.current_epoch, "best": self._snapshot()}
            self.progress |= best

    def on_train_epoch_end(self) -> None:
        stalled = self.current_epoch - self.progress["best_epoch"] >= self.config.tuning.patience
        if stalled or self.current_epoch + 1 >= self.config.tuning.epochs:
            self.trainer.should_stop = self.progress["stopped"] = True

    def on_train_end(self) -> None:
        detector, frozen = self.detector.eval(), self.progress["frozen_figures"]
        detector.load_state_dict(self.progress.get("best") or self._snapshot())
        finish(detector, self.data, self.progress["l2"])
        before, after = frozen["average_precision"], detector.validation["average_precision"]
        if not after > before:
            detector.load_state_dict(self.progress["frozen"])
            detector.validation = frozen
        kept = "tuned" if after > before else "frozen"
        note(
            f"Validation average precision: {before:.3f} frozen, {after:.3f} tuned; keeping {kept}"
        )

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["progress"] = self.progress

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.progress = checkpoint["progress"]
