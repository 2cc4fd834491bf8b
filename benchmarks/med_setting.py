"""How strong the MED simulation's settings are, measured without making any test video's audio.

Each source-disjoint fold of the training side is held out in turn. The options are those of
`recipes/med_videos.py`, as in `--simulation.setting_db 5 --systems '[ivector-plda]'`.
"""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from ivtorch.experiments.baselines.calibration import Calibration
from ivtorch.experiments.run import recipe_config
from ivtorch.experiments.standin import VideoDesign, load_bank, plan_videos
from ivtorch.experiments.systems import Systems, SystemsConfig
from ivtorch.metrics import Curve
from ivtorch.report.results import Results
from ivtorch.runtime.errors import clean_exit, require
from ivtorch.runtime.progress import note
from ivtorch.workspace import Workspace

DEFAULTS = Path(__file__).parents[1] / "configs" / "med_videos.yaml"
METRIC = "miss_at_4fa"


@dataclass
class Config(SystemsConfig):
    """The measurement.

    Args:
        bank: ESC-50 or class folders. By default, synthetic sounds.
        noise: Noises. By default, synthetic ones.
        simulation: As in the recipe.
        folds: Those to hold out, numbered from 0; by default all.
    """

    bank: Path | None = None
    noise: Path | None = None
    simulation: VideoDesign = field(default_factory=VideoDesign)
    folds: list[int] = field(default_factory=list)


def main() -> None:
    config, _ = recipe_config(Config, DEFAULTS, __doc__)
    # Fusion is calibrated on held-out videos, and these are the only ones.
    config.systems = [name for name in config.systems if name != "fusion"]
    config.check()
    bank, caption = load_bank(config.bank, config.noise, 16000)
    plan = plan_videos(bank, config.simulation, config.seed)
    clips = plan.clips(plan.training)
    folds, results = clips.folds(5, config.seed), Results()
    require(set(config.folds) <= set(folds), f"the folds are {np.unique(folds).tolist()}")
    for fold in config.folds or np.unique(folds):
        held, rest = (clips.subset(np.flatnonzero(x)) for x in (folds == fold, folds != fold))
        systems = Systems(config, rest, None, torch.device("cpu"), Workspace())
        for name in config.systems:
            scores = systems.fit(name).score_each(held.waveforms)[..., None]
            scores = Calibration().fit(scores, held.targets)(scores)
            missed = Curve.of(scores.flatten(), held.targets.flatten()).miss_rate_at(0.04)
            results.add(name, f"fold {fold}", [], {METRIC: missed})
            note(f"fold {fold} {name}: {missed:.3f}")
    results.print(METRIC, f"{caption}, training side, setting_db {config.simulation.setting_db}")


if __name__ == "__main__":
    with clean_exit():
        main()
