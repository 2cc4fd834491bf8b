"""The systems that recipes compare, by name."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Protocol

import torch
from torch import Tensor

from ivtorch.baselines import HMMConfig, HMMSystem, SVMConfig, SVMSystem
from ivtorch.config import DetectorConfig
from ivtorch.data.clips import Clips
from ivtorch.errors import require
from ivtorch.models import Extractor, Stream
from ivtorch.models.fitting import fit_extractor
from ivtorch.training.fit import check_config, fit_detector

SystemName = Literal[
    "hmm", "svm-linear", "svm-gaussian", "mfom", "mfom-gaussian", "mfom-end-to-end", "multistream"
]


class System(Protocol):
    def score_each(self, waveforms: Sequence[Tensor]) -> Tensor:
        """`(N, K)`, positive meaning present."""


@dataclass
class SystemsConfig:
    """What every recipe's config holds.

    Args:
        systems: Those to compare.
        seed: Of everything random.
        backend: A back-end's class path, for `mfom`, `mfom-end-to-end` and `multistream`.
        paper: The extractor of all but `multistream`, and the training of the `mfom` systems.
        multistream: The default model.
        hmm: The HMM baseline.
        svm: The SVMs.
    """

    systems: list[SystemName] = field(default_factory=list)
    seed: int = 0
    backend: str | None = None
    paper: DetectorConfig = field(default_factory=DetectorConfig)
    multistream: DetectorConfig = field(default_factory=DetectorConfig)
    hmm: HMMConfig = field(default_factory=HMMConfig)
    svm: SVMConfig = field(default_factory=SVMConfig)

    def check(self) -> None:
        """Refuse a wrong setting before any work."""
        require(self.systems, "name at least one system")
        require(len(set(self.systems)) == len(self.systems), "a system is named twice")
        require(self.seed >= 0, "the seed must not be negative")
        for config in (self.paper, self.multistream):
            check_config(config.with_backend(self.backend))


class Systems:
    """Fits systems to one training set. Those from the paper share one extractor."""

    def __init__(
        self, config: SystemsConfig, clips: Clips, ubm_waveforms: Sequence[Tensor] | None = None
    ) -> None:
        self.config, self.clips, self.ubm_waveforms = config, clips, ubm_waveforms

    @cached_property
    def _paper_extractor(self) -> Extractor:
        return self._fit_extractor(self.config.paper)

    def _fit_extractor(self, config: DetectorConfig) -> Extractor:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(self.config.seed)
            extractor = Extractor(replace(config.model, sample_rate=self.clips.sample_rate)).eval()
        waveforms, seed = self.clips.waveforms, self.config.seed
        fit_extractor(extractor, waveforms, config.training.em, seed, self.ubm_waveforms)
        return extractor

    def fit(self, name: SystemName) -> System:
        config, clips = self.config, self.clips
        if name == "hmm":
            features = Stream(config.paper.model.streams[0], clips.sample_rate).features
            return HMMSystem(features, config.hmm, config.seed).fit(clips)
        if name in ("svm-linear", "svm-gaussian"):
            kernel: Literal["linear", "gaussian"] = "linear" if name == "svm-linear" else "gaussian"
            return SVMSystem(self._paper_extractor, kernel, config.svm, config.seed).fit(clips)

        if name == "multistream":
            chosen = config.multistream.with_backend(config.backend)
            extractor = self._fit_extractor(chosen) if self.ubm_waveforms else None
        else:
            chosen, extractor = config.paper.with_backend(config.backend), self._paper_extractor
        model, training = chosen.model, chosen.training
        if name == "mfom-gaussian":
            model = replace(model, backend="ivtorch.backends.GaussianKernel", backend_args={})
        if name in ("mfom", "mfom-gaussian"):
            training = replace(training, tuning=replace(training.tuning, epochs=0))
        return fit_detector(clips, model, training, config.seed, extractor)
