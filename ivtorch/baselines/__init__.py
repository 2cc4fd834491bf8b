"""The papers' other systems. Each has `fit(clips)` and, like a `Detector`, `score_each`."""

from ivtorch.baselines.hmm import HMMConfig, HMMSystem
from ivtorch.baselines.svm import SVMConfig, SVMSystem

__all__ = ["HMMConfig", "HMMSystem", "SVMConfig", "SVMSystem"]
