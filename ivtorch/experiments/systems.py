"""The systems that recipes compare, by name."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Literal, Protocol

from torch import Tensor

from ivtorch.config import DetectorConfig, Resources
from ivtorch.data.clips import Clips
from ivtorch.detector import Detector
from ivtorch.experiments.baselines import (
    ForestConfig,
    ForestSystem,
    GMMUBMSystem,
    HMMConfig,
    HMMSystem,
    PLDAConfig,
    PLDASystem,
    SVMConfig,
    SVMSystem,
)
from ivtorch.functional.randomness import seeded
from ivtorch.models import Extractor
from ivtorch.models.fitting import fit_extractor
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import Waveform
from ivtorch.training.fit import check_config, fit_detector
from ivtorch.training.launch import Machine
from ivtorch.workspace import Workspace

SystemName = Literal[
    "hmm",
    "svm-linear",
    "svm-gaussian",
    "mfom",
    "mfom-gaussian",
    "mfom-end-to-end",
    "multistream",
    "gmm-ubm",
    "forest",
    "ivector-plda",
    "fusion",
]


class System(Protocol):
    def score_each(self, waveforms: Sequence[Waveform]) -> Tensor:
        """`(N, K)`, positive meaning present."""


@dataclass
class SystemsConfig(Resources):
    """What every recipe's config holds.

    Args:
        systems: Those to compare.
        seed: Of everything random.
        backend: A back-end's class path, for `mfom`, `mfom-end-to-end` and `multistream`.
        frame_head: A frame head's class path, for `multistream`.
        out: The results folder; by default a new one under `results/`.
        paper: The extractor of all but `multistream`, and the training of the `mfom` systems.
        multistream: The default model.
        hmm: The HMM baseline.
        svm: The SVMs, the forest's too.
        forest: The forest baseline.
        plda: The `ivector-plda` system.
        relevance: Of `gmm-ubm`'s MAP adaptation.
    """

    systems: list[SystemName] = field(default_factory=list)
    seed: int = 0
    backend: str | None = None
    frame_head: str | None = None
    out: Path | None = None
    paper: DetectorConfig = field(default_factory=DetectorConfig)
    multistream: DetectorConfig = field(default_factory=DetectorConfig)
    hmm: HMMConfig = field(default_factory=HMMConfig)
    svm: SVMConfig = field(default_factory=SVMConfig)
    forest: ForestConfig = field(default_factory=ForestConfig)
    plda: PLDAConfig = field(default_factory=PLDAConfig)
    relevance: float = 16.0

    def check(self) -> None:
        """Refuse a wrong setting before any work."""
        require(self.systems, "name at least one system")
        require(len(set(self.systems)) == len(self.systems), "a system is named twice")
        require("fusion" not in self.systems, "fusion is a system of recipes/med_videos.py only")
        require(0 <= self.seed < 2**32 and self.relevance > 0, "need seed ≥ 0 and relevance > 0")
        for config in (self.paper, self.multistream.with_frame_head(self.frame_head)):
            check_config(config.with_backend(self.backend))


@dataclass
class Systems:
    """Fits systems to one training set, on all ranks. Those from a paper share one extractor."""

    config: SystemsConfig
    clips: Clips
    ubm_waveforms: Sequence[Waveform] | None
    machine: Machine
    workspace: Workspace

    @cached_property
    def _paper_extractor(self) -> Extractor:
        return self._fit_extractor(self.config.paper)

    def _new_extractor(self, config: DetectorConfig) -> Extractor:
        with seeded(self.config.seed):
            extractor = Extractor(replace(config.model, sample_rate=self.clips.sample_rate))
        return extractor.eval().to(self.machine.device)

    def _fit_extractor(self, config: DetectorConfig) -> Extractor:
        extractor, em, seed = self._new_extractor(config), config.training.em, self.config.seed
        fit_extractor(extractor, self.clips.waveforms, em, seed, self.ubm_waveforms, self.workspace)
        return extractor

    def fit(self, name: SystemName) -> System:
        config, clips = self.config, self.clips
        if name in ("hmm", "forest"):
            stream = next(iter(self._new_extractor(config.paper)))
            if name == "hmm":
                return HMMSystem(stream, config.hmm, config.seed).fit(clips)
            return ForestSystem(stream, config.forest, config.svm, config.seed).fit(clips)
        if name == "gmm-ubm":
            return GMMUBMSystem(next(iter(self._paper_extractor)), config.relevance).fit(clips)
        if name == "ivector-plda":
            return PLDASystem(self._paper_extractor, config.plda, config.seed).fit(clips)
        if name in ("svm-linear", "svm-gaussian"):
            kernel: Literal["linear", "gaussian"] = "linear" if name == "svm-linear" else "gaussian"
            embed = self._paper_extractor.extract_each
            return SVMSystem(embed, kernel, config.svm, config.seed).fit(clips)
        return self._fit_detector(name).to(self.machine.device)

    def _fit_detector(self, name: SystemName) -> Detector:
        config = self.config
        if name == "multistream":
            chosen = config.multistream.with_backend(config.backend).with_frame_head(
                config.frame_head
            )
            extractor = self._fit_extractor(chosen) if self.ubm_waveforms else None
        else:
            chosen, extractor = config.paper.with_backend(config.backend), self._paper_extractor
        model, training = chosen.model, chosen.training
        if name == "mfom-gaussian":
            model = replace(model, backend="ivtorch.backends.GaussianKernel", backend_args={})
        if name in ("mfom", "mfom-gaussian"):
            training = replace(training, tuning=replace(training.tuning, epochs=0))
        return fit_detector(
            self.clips,
            model,
            training,
            config.seed,
            extractor,
            (),
            self.machine.trainer,
            self.workspace,
        )
