"""The papers' other systems. Each has `fit(clips)` and, like a `Detector`, `score_each`."""

from ivtorch.experiments.baselines.forest import ForestConfig, ForestSystem
from ivtorch.experiments.baselines.gmm_ubm import GMMUBMSystem
from ivtorch.experiments.baselines.hmm import HMMConfig, HMMSystem
from ivtorch.experiments.baselines.plda import PLDAConfig, PLDASystem
from ivtorch.experiments.baselines.svm import SVMConfig, SVMSystem

__all__ = [
    "ForestConfig",
    "ForestSystem",
    "GMMUBMSystem",
    "HMMConfig",
    "HMMSystem",
    "PLDAConfig",
    "PLDASystem",
    "SVMConfig",
    "SVMSystem",
]
