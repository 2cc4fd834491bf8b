"""Which steps train which part of a detector, and at what rate."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from ivtorch.config import TrainingConfig
from ivtorch.detector import Detector
from ivtorch.models.extractor import Extractor


class Schedule(NamedTuple):
    """How many steps of an epoch have clips, and how many have scenes. Both are spread evenly."""

    clips: int
    scenes: int = 0

    @property
    def length(self) -> int:
        return max(self.clips, self.scenes)

    def done(self, step: int) -> tuple[int, int]:
        """How many steps before this one had clips, and how many had scenes."""
        return step * self.clips // self.length, step * self.scenes // self.length

    def epoch(self, number: int) -> list[list[int | None]]:
        """For each step, the number of its batch of clips and of scenes; None where it has none."""
        counts = map(self.done, range(number * self.length, (number + 1) * self.length + 1))
        return [
            [before if after > before else None for before, after in zip(*pair, strict=True)]
            for pair in pairwise(counts)
        ]


def scheduled_optimiser(
    detector: Detector,
    objective: nn.Module,
    config: TrainingConfig,
    schedule: Schedule,
    epochs: int,
) -> LambdaLR:
    """AdamW. The rates for clips and for scenes each follow the count of their own steps."""
    tuning, scenes = config.tuning, config.scenes

    def groups(extractor: Extractor, heads: list[nn.Module], **head: float) -> list[Any]:
        parts = [
            ([stream.features for stream in extractor], {"lr": tuning.feature_rate}),
            ([stream.ubm for stream in extractor], {"lr": tuning.ubm_rate}),
            ([stream.variability for stream in extractor], {"lr": tuning.matrix_rate}),
            (heads, head),
        ]
        return [{"params": list(nn.ModuleList(x).parameters())} | rest for x, rest in parts]

    def ramps(kind: int, rise: int, steps: int) -> Callable[[int], float]:
        """A short ramp up, a plateau, and a ramp down over the second half."""

        def factor(step: int) -> float:
            done = schedule.done(step)[kind]
            return max(0, min(1, (done + 1) / rise, 2 * (1 - done / max(1, steps))))

        return factor

    parameters = groups(detector.extractor, [detector.heads, objective], lr=tuning.backend_rate)
    factors = [ramps(0, 5, tuning.epochs * schedule.clips)] * len(parameters)
    if tracker := detector.tracker:
        rates = {"lr": scenes.head_rate, "weight_decay": scenes.weight_decay}
        own = groups(tracker.extractor, [tracker.head], **rates)
        parameters += [group | {"betas": (0.9, 0.98)} for group in own]
        factors += [ramps(1, min(20, scenes.steps // 4 + 1), epochs * schedule.scenes)] * len(own)
    return LambdaLR(torch.optim.AdamW(parameters, weight_decay=0), factors)
