"""The optimiser, with a learning rate for each kind of part, and its schedule."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ivtorch.config import TrainingConfig
from ivtorch.detector import Detector
from ivtorch.models.extractor import Extractor
from ivtorch.runtime.plugins import construct

_LOCATOR_DECAY = 0.1
# Steps in which the rates rise: of clips, and at most of scenes.
_CLIP_RISE, _SCENE_RISE = 5, 20

Progress = Callable[[], tuple[tuple[int, int], tuple[int, int]]]
"""Gives how many steps have had clips and how many scenes, and how many will have in the end."""


def new_optimiser(
    detector: Detector, objective: nn.Module, config: TrainingConfig, locator: nn.Module | None
) -> Optimizer:
    """Each group has a `name`, which for the tracker's parts begins with `tracker`."""
    tuning, scenes = config.tuning, config.scenes

    def group(name: str, parts: list[Any], rate: float, **more: Any) -> dict[str, Any]:
        own = {"lr": rate, "weight_decay": 0.0} | more
        own = {key: x for key, x in own.items() if key not in config.optimizer_args}
        return own | {"name": name, "params": list(nn.ModuleList(parts).parameters())}

    def streams(prefix: str, extractor: Extractor, **more: Any) -> list[dict[str, Any]]:
        networks = [x for s in extractor for x in (s.features, s.aligner) if x is not None]
        return [
            group(f"{prefix}features", networks, tuning.feature_rate, **more),
            group(f"{prefix}ubms", [s.ubm for s in extractor], tuning.ubm_rate, **more),
            group(
                f"{prefix}matrices", [s.variability for s in extractor], tuning.matrix_rate, **more
            ),
        ]

    groups = streams("", detector.extractor)
    groups.append(group("heads", [detector.heads, objective], tuning.backend_rate))
    if tracker := detector.tracker:
        betas = {"betas": (0.9, 0.98)} if config.optimizer == TrainingConfig.optimizer else {}
        groups += streams("tracker_", tracker.extractor, **betas)
        decay = {"weight_decay": scenes.weight_decay}
        groups.append(group("tracker_head", [tracker.head], scenes.head_rate, **decay, **betas))
    if locator:
        groups.append(group("locator", [locator], 0.0, weight_decay=_LOCATOR_DECAY))
    groups = [group for group in groups if group["params"]]
    return construct(config.optimizer, params=groups, **config.optimizer_args)


def new_scheduler(
    optimiser: Optimizer, config: TrainingConfig, progress: Progress
) -> dict[str, Any]:
    """As `configure_optimizers` returns it. Clips and scenes each follow their own count."""
    if config.scheduler:
        scheduler = construct(config.scheduler, optimizer=optimiser, **config.scheduler_args)
        return {
            "scheduler": scheduler,
            "interval": config.scheduler_interval,
            "monitor": "val_loss",
        }

    def ramps(scenes: bool) -> Callable[[int], float]:
        """A short ramp up, a plateau, and a ramp down over the second half."""
        rise = min(_SCENE_RISE, config.scenes.steps // 4 + 1) if scenes else _CLIP_RISE

        def factor(_: int) -> float:
            done, total = (counts[scenes] for counts in progress())
            return max(0, min(1, (done + 1) / rise, 2 * (1 - done / max(1, total))))

        return factor

    factors = [ramps(group["name"].startswith("tracker")) for group in optimiser.param_groups]
    return {"scheduler": LambdaLR(optimiser, factors), "interval": "step"}
