"""One stream: features, their UBM and their total-variability matrix."""

import torch
from torch import Tensor, nn

from ivtorch.config import StreamConfig
from ivtorch.functional.blocks import Runs
from ivtorch.models.gmm import GMM, Statistics
from ivtorch.models.variability import TotalVariability
from ivtorch.runtime.errors import require
from ivtorch.runtime.plugins import construct

# A component's share of the frames is not told apart from zero below this.
_LEAST_SHARE = 1e-3


class Stream(nn.Module):
    """Waveforms to i-vectors, as the model defines them: not yet length-normalised."""

    def __init__(self, config: StreamConfig, sample_rate: int) -> None:
        super().__init__()
        self.config = config
        self.features = construct(config.features, sample_rate=sample_rate, **config.feature_args)
        self.dim = dim = _feature_dim(self.features, sample_rate)
        self.ubm = GMM(config.components, dim)
        self.variability = TotalVariability(
            config.components, config.order * dim, config.rank, config.update_variances
        )

    @property
    def device(self) -> torch.device:
        return self.variability.matrix.device

    def frames(self, waveforms: Tensor, lengths: Tensor) -> list[Tensor]:
        """Each clip's features `(T, D)`, without padding."""
        features, counts = self.features(waveforms, lengths)
        return [clip[:count] for clip, count in zip(features, counts.tolist(), strict=True)]

    def forward(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        """`(B, S)` → `(B, R)`."""
        return self.variability(self.observe(self.align(*self.features(waveforms, lengths))))

    def align(self, features: Tensor, lengths: Tensor, runs: Runs | None = None) -> Statistics:
        """The UBM's statistics, of the order that this stream needs."""
        order = 2 if self.config.update_variances else self.config.order
        return self.ubm.statistics(features.to(self.ubm.mixture.centre), lengths, runs, order)

    def observe(self, statistics: Statistics) -> Statistics:
        """What the matrix explains.

        At order 2, `(z² − 1) / 2` is observed beside z: the UBM's score for a change in log
        variance, as z is for a change in mean. Damping keeps one long steady sound from drowning
        the brief ones, since successive frames are far from independent.
        """
        counts, sums, squares = statistics
        if self.config.order == 2 and squares is not None:
            sums, squares = torch.cat([sums, (squares - counts[:, None]).mul_(0.5)], 1), None
        if not self.config.damping:
            return Statistics(counts, sums, squares)
        weights = (counts + 1) ** -self.config.damping
        squares = None if squares is None else squares * weights[:, None]
        return Statistics(counts * weights, sums * weights[:, None], squares)


def occupancy(counts: Tensor) -> Tensor:
    """`ln(N_c / Σ N)`, scaled to vary a little less than a unit i-vector does: `(N, C)`."""
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    return torch.log1p(shares / _LEAST_SHARE) * (0.5 / counts.shape[1] ** 0.5)


def _feature_dim(features: nn.Module, sample_rate: int) -> int:
    training = features.training
    with torch.no_grad():
        result = features.eval()(torch.zeros(1, sample_rate), torch.tensor([sample_rate]))
    features.train(training)
    require(
        isinstance(result, tuple) and len(result) == 2 and result[0].ndim == 3,
        f"{type(features).__name__} must return (features (B, T, D), lengths (B,))",
    )
    return result[0].shape[-1]
