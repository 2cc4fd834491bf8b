"""Training on cached vectors, as phases of a `Trainer`'s loop."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from pytorch_lightning import LightningModule
from torch import Tensor, nn

from ivtorch.config import TrainingConfig
from ivtorch.detector import Detector
from ivtorch.functional.randomness import seeded
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.training.objective import Objective


class Phase(NamedTuple):
    """Steps that train one part while all else stays as it is. Every rank takes the same ones."""

    name: str
    steps: int
    part: nn.Module
    loss: Callable[[int], Tensor]
    """Of the step with this number."""
    rate: Callable[[float], float]
    """The learning rate once this share of the steps is done."""


Phases = Iterator[Phase]
"""A generator, which goes on with its work whenever the phase that it gave is over."""


class PhasedModule(LightningModule):
    """Runs phases in `training_step`, each with its own learning rate and fresh optimiser state."""

    def __init__(
        self, detector: Detector, objective: Objective, config: TrainingConfig, seed: int
    ) -> None:
        super().__init__()
        self.detector, self.objective, self.config, self.seed = detector, objective, config, seed
        self.steps_done = 0
        """Calls of `training_step`, of every kind."""
        self.phase: Phase | None = None
        self._phases: Phases = iter(())
        self._phase_start = 0
        self._trained: set[nn.Parameter] = set()

    def run_phases(self, phases: Phases) -> None:
        """Have the next training steps work through these."""
        self._phases, self._phase_start = phases, self.steps_done
        self.phase = next(phases, None)

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        with seeded(self.seed + self.steps_done, self.device):
            losses = self._phase_loss(self.phase) if self.phase else self.losses(batch)
        self.steps_done += 1
        self._trained.update(p for part in losses for p in part.parameters())
        total = sum(losses.values(), self.detector.thresholds.new_zeros(()))
        # DDP waits for a gradient of every parameter, and Lightning for some gradient.
        if ranks.together() or not total.requires_grad:
            total = total + sum(0 * p.flatten()[0] for p in self.parameters() if p.requires_grad)
        return total

    def losses(self, batch: Any) -> Mapping[nn.Module, Tensor]:
        """Of a step outside any phase, by the part that each one trains."""
        return {}

    def _phase_loss(self, phase: Phase) -> Mapping[nn.Module, Tensor]:
        step = self.steps_done - self._phase_start
        with torch.autocast(self.device.type, enabled=False):
            phase.part.train()
            loss = phase.loss(step)
        self.record_loss(phase.name, loss, step)
        return {phase.part: loss}

    def record_loss(self, name: str, loss: Tensor, step: int) -> None:
        """Log `name_loss` at the first step of its kind, and then as often as the Trainer logs."""
        interval = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        if self.trainer.loggers and step % max(1, interval) == 0:
            self.record({f"{name}_loss": loss.item()}, self.steps_done)

    def record(self, values: Mapping[str, float], step: int) -> None:
        """`log` works inside steps only, and would repeat a phase's last value for an epoch."""
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(values), step)

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Any = None
    ) -> None:
        groups = optimizer.param_groups if self.phase else []
        scheduled = [group["lr"] for group in groups]
        if phase := self.phase:
            for group in groups:
                group["lr"] = phase.rate((self.steps_done - self._phase_start) / phase.steps)
        optimizer.step(closure=optimizer_closure)
        for group, rate in zip(groups, scheduled, strict=True):
            group["lr"] = rate

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        # Without a gradient, Adam leaves a parameter alone; with a zero one, it would drift on.
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter not in self._trained:
                    parameter.grad = None
        self._trained.clear()

    def lr_scheduler_step(self, scheduler: Any, metric: Any) -> None:
        if not self.phase:
            super().lr_scheduler_step(scheduler, metric)

    def on_train_batch_end(self, *_: Any) -> None:
        if self.phase and self.steps_done - self._phase_start >= self.phase.steps:
            require(
                all(p.isfinite().all() for p in self.phase.part.parameters()),
                f"the {self.phase.name} phase diverged: lower backend_rate",
            )
            for optimizer in self.trainer.optimizers:
                optimizer.state.clear()
                optimizer.zero_grad()
            self.run_phases(self._phases)

    def on_fit_end(self) -> None:
        self.run_phases(iter(()))
        self.detector.eval().zero_grad()
