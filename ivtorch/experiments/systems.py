"""The systems that recipes compare, by name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, Protocol

import torch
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
from ivtorch.models.extraction import clip_ivectors
from ivtorch.models.fitting import fit_extractor
from ivtorch.models.tracker import Tracker
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import Waveform
from ivtorch.training.fit import check_config, fit_detector
from ivtorch.workspace import Workspace

SystemName = str
_BASELINES = ("hmm", "svm-linear", "svm-gaussian", "gmm-ubm", "forest", "ivector-plda", "fusion")


class System(Protocol):
    def score_each(self, waveforms: Sequence[Waveform]) -> Tensor:
        """`(N, K)`, positive meaning present."""


@dataclass
class Variant:
    """A system of your own: a built-in one with other parts.

    Args:
        of: The system that it is a variant of.
        backend: A back-end's class path.
        backend_args: Further arguments for the back-end, beside `in_features` and `num_classes`.
        loss: The path of a loss.
        loss_args: Further arguments for that function, or for the constructor of that class.
        frame_head: A frame head's class path.
        head_args: Further arguments for the frame head, beside `in_features` and `num_classes`.
    """

    of: Literal["mfom", "mfom-end-to-end", "multistream"] = "multistream"
    backend: str | None = None
    backend_args: dict[str, Any] = field(default_factory=dict)
    loss: str | None = None
    loss_args: dict[str, Any] = field(default_factory=dict)
    frame_head: str | None = None
    head_args: dict[str, Any] = field(default_factory=dict)

    def applied_to(self, config: DetectorConfig) -> DetectorConfig:
        """A new part takes none of the old part's arguments."""
        model, training = config.with_frame_head(self.frame_head).model, config.training
        if self.backend or self.backend_args:
            backend = self.backend or model.backend
            model = replace(model, backend=backend, backend_args=self.backend_args)
        if model.tracker and (self.frame_head or self.head_args):
            model = replace(model, tracker=replace(model.tracker, head_args=self.head_args))
        if self.loss or self.loss_args:
            training = replace(training, loss=self.loss or training.loss, loss_args=self.loss_args)
        return DetectorConfig(model, training)


@dataclass
class SystemsConfig(Resources):
    """What every recipe's config holds.

    Args:
        systems: The systems to compare.
        seed: The seed of every random choice.
        backend: A back-end's class path, for `mfom`, `mfom-end-to-end` and `multistream`.
        frame_head: A frame head's class path, for `multistream`.
        backends: Back-ends to compare, each as a system with the name of its class.
        losses: Losses to compare, each as a system of its own.
        frame_heads: Frame heads to compare, each as a system of its own.
        variants_of: The system in which those are compared.
        variants: Further systems by name, each with any parts and their arguments.
        out: The results folder; by default a new one under `results/`.
        paper: The extractor of all but `multistream`, and the training of the `mfom` systems.
        multistream: The default model.
        hmm: The HMM baseline.
        svm: The SVMs, the forest's too.
        forest: The forest baseline.
        plda: The `ivector-plda` system.
        relevance: The relevance factor of `gmm-ubm`'s MAP adaptation.
    """

    systems: list[SystemName] = field(default_factory=list)
    seed: int = 0
    backend: str | None = None
    frame_head: str | None = None
    backends: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)
    frame_heads: list[str] = field(default_factory=list)
    variants_of: Literal["mfom", "mfom-end-to-end", "multistream"] = "multistream"
    variants: dict[str, Variant] = field(default_factory=dict)
    out: Path | None = None
    paper: DetectorConfig = field(default_factory=DetectorConfig)
    multistream: DetectorConfig = field(default_factory=DetectorConfig)
    hmm: HMMConfig = field(default_factory=HMMConfig)
    svm: SVMConfig = field(default_factory=SVMConfig)
    forest: ForestConfig = field(default_factory=ForestConfig)
    plda: PLDAConfig = field(default_factory=PLDAConfig)
    relevance: float = 16.0

    def __post_init__(self) -> None:
        parts = {"backend": self.backends, "loss": self.losses, "frame_head": self.frame_heads}
        paths = [(kind, path) for kind, some in parts.items() for path in some]
        names = [path.rpartition(".")[2] for _, path in paths]
        self._own = self.variants | {
            name if names.count(name) == 1 else path: Variant(self.variants_of, **{kind: path})  # type: ignore[arg-type]
            for name, (kind, path) in zip(names, paths, strict=True)
        }
        for name in self._own:
            require(re.fullmatch(r"\w[\w.+-]*", name), f"a system cannot be named {name!r}")
            built_in = name in _BASELINES or name.startswith("mfom") or name == "multistream"
            require(not built_in, f"{name} is a built-in system: give yours another name")
        self.systems = [*self.systems, *(name for name in self._own if name not in self.systems)]

    def detectors(self) -> dict[SystemName, DetectorConfig]:
        """The config of every system that is a `Detector`."""
        tuned = self.paper.with_backend(self.backend)
        tuning = replace(tuned.training.tuning, epochs=0)
        frozen = replace(tuned, training=replace(tuned.training, tuning=tuning))
        multistream = self.multistream.with_backend(self.backend).with_frame_head(self.frame_head)
        configs = {"mfom": frozen, "mfom-end-to-end": tuned, "multistream": multistream}
        kernel = {"mfom-gaussian": Variant("mfom", "ivtorch.backends.GaussianKernel")}
        return configs | {k: x.applied_to(configs[x.of]) for k, x in (kernel | self._own).items()}

    def is_from_a_paper(self, name: SystemName) -> bool:
        return (self._own[name].of if name in self._own else name) != "multistream"

    def check(self) -> None:
        """Refuse a wrong setting before any work."""
        require(self.systems, "name at least one system")
        require(len(set(self.systems)) == len(self.systems), "a system is named twice")
        require("fusion" not in self.systems, "fusion is a system of recipes/med_videos.py only")
        require(0 <= self.seed < 2**32 and self.relevance > 0, "need seed ≥ 0 and relevance > 0")
        detectors = self.detectors()
        for name in self.systems:
            known = [*_BASELINES, *detectors]
            require(name in known, f"there is no system {name!r}, only {', '.join(known)}")
            if name in detectors:
                check_config(detectors[name])


@dataclass
class Systems:
    """Fits systems to one training set, on all ranks.

    Those from a paper share one extractor, and so do `multistream` and its variants. Each tunes
    a copy. Variants that differ only in their back-end share a tracker too.
    """

    config: SystemsConfig
    clips: Clips
    ubm_waveforms: Sequence[Waveform] | None
    device: torch.device
    workspace: Workspace
    _trackers: dict[str, Tracker | None] = field(default_factory=dict)

    @cached_property
    def _multistream_extractor(self) -> Extractor:
        return self._fit_extractor(self.config.multistream)

    @cached_property
    def _paper_extractor(self) -> Extractor:
        return self._fit_extractor(self.config.paper)

    def _new_extractor(self, config: DetectorConfig) -> Extractor:
        with seeded(self.config.seed):
            extractor = Extractor(replace(config.model, sample_rate=self.clips.sample_rate))
        return extractor.eval().to(self.device)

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
            embed = partial(clip_ivectors, self._paper_extractor)
            return SVMSystem(embed, kernel, config.svm, config.seed).fit(clips)
        return self._fit_detector(name).to(self.device)

    def _fit_detector(self, name: SystemName) -> Detector:
        config, chosen = self.config, self.config.detectors()[name]
        from_a_paper = config.is_from_a_paper(name)
        extractor = self._paper_extractor if from_a_paper else self._multistream_extractor
        key = repr([chosen.model.settled_tracker(), chosen.training])
        detector = fit_detector(
            self.clips,
            chosen.model,
            chosen.training,
            config.seed,
            extractor,
            (),
            config.trainer_arguments(),
            self.workspace,
            self._trackers.get(key),
        )
        self._trackers[key] = detector.tracker
        return detector
