"""The two workloads, and ivtorch's side of each stage."""

import math
import wave
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import ivtorch
from ivtorch.config import ModelConfig, StreamConfig
from ivtorch.data.audio import read_audio
from ivtorch.em import em_step, fit_em
from ivtorch.experiments.bank import Bank
from ivtorch.experiments.mixing import plan_mixtures
from ivtorch.functional.batches import batch_indices, pad
from ivtorch.models import GMM, HMM, Extractor, Statistics

RATE = 16000
# A full-covariance iteration costs over ten times as much, so it is timed on a part of the frames.
FULL_FRAMES = 100_000
Stages = dict[str, Callable[[], object]]


class Workload(NamedTuple):
    cepstra: int
    bands: int
    components: int
    rank: int
    clips: int
    seconds: int

    def audio(self, bank: Bank) -> list[Tensor]:
        """Events in noise at 5 dB, as in the mixed-SNR experiment, laid end to end."""
        sides = plan_mixtures(bank, max(60, self.clips * self.seconds // 5), seed=0)
        line = torch.cat([segment.render(5) for side in sides for segment in side.segments])
        return list(line.split(self.seconds * RATE))[: self.clips]

    def operations(self) -> dict[str, float]:
        """The floating-point operations that each stage needs in its textbook form."""
        n, d, c, r = self.clips, 3 * self.cepstra, self.components, self.rank
        t = n * self.seconds * 100
        features = t * (2.5 * 512 * math.log2(512) + 2 * self.bands * (257 + self.cepstra))
        statistics = 2 * t * c * (2 + 3 * d)
        by_clip = n * c * r * (r + 2 * d)
        extract = c * d * r * r + by_clip + n * r**3 / 3
        return {
            "features": features,
            "ubm": 4 * t * c * (1 + 2 * d),
            "full-ubm": 2 * min(t, FULL_FRAMES) * c * (d + 1) * (d + 2),
            "statistics": statistics,
            "matrix": extract + by_clip + n * 2 * r**3 / 3 + c * r * r * (r / 3 + 4 * d),
            "extract": extract,
            "audio-to-ivector": features + statistics + extract,
            "hmm": 4 * t * 75 * (1 + 2 * d),
        }


WORKLOADS = {
    "small": Workload(13, 23, 128, 64, clips=1374, seconds=5),
    "large": Workload(20, 30, 256, 400, clips=100, seconds=180),
}


def write_wavs(waveforms: Sequence[Tensor], folder: Path) -> list[Path]:
    paths = [folder / f"{number:05}.wav" for number in range(len(waveforms))]
    for path, samples in zip(paths, waveforms, strict=True):
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes((samples * 30000 / samples.abs().max()).short().numpy().tobytes())
    return paths


class Ours:
    """Fitted models, and every stage's input. Without files, audio starts on the device."""

    def __init__(
        self, load: Workload, waveforms: list[Tensor], files: list[Path], device: torch.device
    ) -> None:
        mfcc = {"cepstra": load.cepstra, "bands": load.bands}
        stream = StreamConfig(feature_args=mfcc, components=load.components, rank=load.rank)
        self.extractor = Extractor(ModelConfig(streams=[stream], window=None)).to(device)
        (self.stream,) = self.extractor
        self.files, self.batches = files, batch_indices(waveforms, device)
        self.audio = [] if files else [pad([waveforms[i] for i in b], device) for b in self.batches]
        self.features = self.compute_features()
        self.frames = [values.flatten(0, 1) for values, _ in self.features]
        fit_em(self.stream.ubm, [frames[::8] for frames in self.frames], 10)
        fields = list(zip(*self.compute_statistics(), strict=True))[:2]
        self.statistics = Statistics(*map(torch.cat, fields))
        fit_em(self.stream.variability, [self.statistics], 3)
        self.hmm: HMM | None = None
        if load.seconds == 5:
            self.hmm = HMM(5, 15, self.stream.dim, "ergodic").to(device)
            values, lengths = map(torch.cat, zip(*self.features, strict=True))
            size = 256 if device.type == "cpu" else len(values)
            self.sequences = list(zip(values.split(size), lengths.split(size), strict=True))
            fit_em(self.hmm, self.sequences, 3)

    @cached_property
    def some_frames(self) -> Tensor:
        step = max(1, sum(map(len, self.frames)) // FULL_FRAMES)
        return torch.cat([frames[::step] for frames in self.frames])[:FULL_FRAMES]

    @cached_property
    def full_ubm(self) -> GMM:
        """One iteration on from the diagonal UBM."""
        start = self.stream.ubm.mixture
        ubm = GMM(len(start.weights), self.stream.dim, "full").to(self.stream.device)
        ubm.mixture.assign(start.weights, start.means, start.variances.diag_embed())
        em_step(ubm, [self.some_frames])
        return ubm

    def compute_features(self) -> list[tuple[Tensor, Tensor]]:
        read = (pad([read_audio(self.files[i], RATE) for i in batch]) for batch in self.batches)
        return [self.stream.features(*batch) for batch in self.audio or read]

    def compute_statistics(self) -> list[Statistics]:
        return [self.stream.ubm.statistics(*batch) for batch in self.features]

    def embed(self) -> object:
        if self.files:
            return ivtorch.embed(self.extractor, self.files)
        with self.extractor.unchanged():
            return [self.extractor(*batch) for batch in self.audio]

    def stages(self) -> Stages:
        """EM runs on copies, so that the peers and the check see the models as they are."""
        ubm, matrix, hmm = deepcopy((self.stream.ubm, self.stream.variability, self.hmm))
        full_ubm = deepcopy(self.full_ubm)
        stages: Stages = {
            "features": self.compute_features,
            "ubm": lambda: em_step(ubm, self.frames),
            "full-ubm": lambda: em_step(full_ubm, [self.some_frames]),
            "statistics": self.compute_statistics,
            "matrix": lambda: em_step(matrix, [self.statistics]),
            "extract": lambda: self.stream.variability(self.statistics),
            "audio-to-ivector": self.embed,
        }
        return stages | ({"hmm": lambda: em_step(hmm, self.sequences)} if hmm else {})
