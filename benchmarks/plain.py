"""Each stage in plain batched PyTorch: the peer on a GPU and, in float64, the reference."""

import torch
from torch import Tensor
from torchaudio import transforms
from torchaudio.functional import compute_deltas
from workloads import RATE, Ours, Stages, Workload


class Plain:
    """With the parameters of ivtorch's fitted models."""

    def __init__(self, ours: Ours, dtype: torch.dtype = torch.float32) -> None:
        mixture, self.ours = ours.stream.ubm.mixture, ours
        self.weights, self.means, self.variances = (
            x.to(dtype) for x in (mixture.weights, mixture.means, mixture.variances)
        )
        self.matrix = ours.stream.variability.matrix.transpose(0, 1).to(dtype).contiguous()

    def posteriors(self, frames: Tensor) -> Tensor:
        constant = (self.means.square() / self.variances + self.variances.log()).sum(1) / 2
        linear = frames @ (self.means / self.variances).T
        square = frames.square() @ (0.5 / self.variances).T
        return (linear - square + (self.weights.log() - constant)).softmax(-1)

    def ubm_iteration(self) -> tuple[Tensor, Tensor, Tensor]:
        counts, first, second = (torch.zeros_like(self.means) for _ in range(3))
        for frames in self.ours.frames:
            posteriors = self.posteriors(frames)
            counts += posteriors.sum(0)[:, None]
            first += posteriors.T @ frames
            second += posteriors.T @ frames.square()
        means = first / counts
        return counts / counts.sum(0), means, second / counts - means.square()

    def statistics(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """`(B, T, D)` → N `(B, C)` and whitened F `(B, C, D)`."""
        posteriors = self.posteriors(features)
        counts = posteriors.sum(1)
        sums = posteriors.mT @ features - counts[..., None] * self.means
        return counts, sums / self.variances.sqrt()

    def extract(self, counts: Tensor, sums: Tensor) -> tuple[Tensor, Tensor]:
        """The i-vectors, and the Cholesky factors of their precisions."""
        precisions = torch.tensordot(counts, self.matrix.mT @ self.matrix, 1)
        precisions.diagonal(0, 1, 2).add_(1)
        factors = torch.linalg.cholesky_ex(precisions).L
        projected = sums.flatten(1) @ self.matrix.flatten(0, 1)
        return torch.cholesky_solve(projected[..., None], factors)[..., 0], factors

    def matrix_iteration(self, counts: Tensor, sums: Tensor) -> Tensor:
        means, factors = self.extract(counts, sums)
        second = torch.cholesky_inverse(factors) + means[:, :, None] * means[:, None]
        weighted = torch.linalg.cholesky_ex(torch.tensordot(counts.T, second, 1)).L
        cross = (means.T @ sums.flatten(1)).unflatten(1, sums.shape[1:]).transpose(0, 1)
        return torch.cholesky_solve(cross, weighted).mT @ torch.linalg.cholesky_ex(second.mean(0)).L

    def stages(self, load: Workload) -> Stages:
        mel = {"n_fft": 512, "win_length": 400, "hop_length": 160, "n_mels": load.bands}
        mfcc = transforms.MFCC(RATE, load.cepstra, log_mels=True, melkwargs=mel).to(self.means)
        ours = self.ours
        counts, sums = ours.statistics.counts, ours.statistics.sums.mT.contiguous()

        def features(waveforms: Tensor) -> Tensor:
            slopes = compute_deltas(cepstra := mfcc(waveforms))
            return torch.cat([cepstra, slopes, compute_deltas(slopes)], 1).mT

        def embed() -> object:
            parts = (self.statistics(features(waveforms)) for waveforms, _ in ours.audio)
            return self.extract(*map(torch.cat, zip(*parts, strict=True)))

        return {
            "features": lambda: [features(waveforms) for waveforms, _ in ours.audio],
            "ubm": self.ubm_iteration,
            "statistics": lambda: [self.statistics(values) for values, _ in ours.features],
            "matrix": lambda: self.matrix_iteration(counts, sums),
            "extract": lambda: self.extract(counts, sums),
            "audio-to-ivector": embed,
        }


def ivector_error(ours: Ours) -> float:
    """The largest `|w − w₆₄| / |w₆₄|` over the clips, from the same features."""
    exact, errors, done = Plain(ours, torch.float64), [], 0
    ivectors = ours.stream.variability(ours.statistics)
    for first in range(0, len(ours.features), 16):
        parts = (exact.statistics(x.double()) for x, _ in ours.features[first : first + 16])
        expected, _ = exact.extract(*map(torch.cat, zip(*parts, strict=True)))
        found = ivectors[done : (done := done + len(expected))]
        errors.append(((found - expected).norm(dim=1) / expected.norm(dim=1)).max())
    return float(torch.stack(errors).max())
