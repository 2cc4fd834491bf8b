"""The papers' other systems. Each has `fit(clips)` and, like a `Detector`, `score_each`."""

from ivtorch.baselines.forest import ForestConfig, ForestSystem
from ivtorch.baselines.gmm_ubm import GMMUBMSystem
from ivtorch.baselines.hmm import HMMConfig, HMMSystem
from ivtorch.baselines.plda import PLDAConfig, PLDASystem
from ivtorch.baselines.svm import SVMConfig, SVMSystem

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
