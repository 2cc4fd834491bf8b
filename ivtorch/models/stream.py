"""One stream: features, their UBM and their total-variability matrix."""

import torch
from torch import Tensor, nn

from ivtorch.config import StreamConfig
from ivtorch.functional.blocks import Runs, cut_blocks
from ivtorch.functional.product import product
from ivtorch.functional.projection import projected_moments
from ivtorch.models.aligners import frame_posteriors
from ivtorch.models.gmm import GMM, AlignedGMM, Statistics
from ivtorch.models.vad import active_frames
from ivtorch.models.variability import TotalVariability
from ivtorch.runtime.errors import require
from ivtorch.runtime.modes import evaluating
from ivtorch.runtime.plugins import construct

# A component's share of the frames is not told apart from zero below this.
_LEAST_SHARE = 1e-3


class Stream(nn.Module):
    """Turns waveforms into one stream's i-vectors, which are not yet scaled to length one."""

    def __init__(self, config: StreamConfig, sample_rate: int) -> None:
        super().__init__()
        self.config, self.sample_rate = config, sample_rate
        self.features = construct(config.features, sample_rate=sample_rate, **config.feature_args)
        self.dim = dim = _feature_dim(self.features, sample_rate)
        self.aligner = _aligner(config, sample_rate)
        kind = GMM if self.aligner is None else AlignedGMM
        self.ubm = kind(config.components, dim, config.covariance)
        self.variability = TotalVariability(
            config.components, config.order * dim, config.rank, config.update_variances
        )

    @property
    def device(self) -> torch.device:
        return self.variability.matrix.device

    def frames(self, waveforms: Tensor, lengths: Tensor) -> list[Tensor]:
        """Each clip's features `(T, D)`, without padding or quiet frames, unless all are quiet."""
        features, counts = self.features(waveforms, lengths)
        clips = [clip[:count] for clip, count in zip(features, counts.tolist(), strict=True)]
        if (mask := self.mask(waveforms, lengths, features, counts)) is None:
            return clips
        pairs = zip(clips, mask, strict=True)
        return [clip[kept[: len(clip)]] if kept.any() else clip for clip, kept in pairs]

    def mask(
        self, waveforms: Tensor, lengths: Tensor, features: Tensor, counts: Tensor
    ) -> Tensor | None:
        """`(B, T)`: the frames that count, among the waveforms' features. None without `vad`."""
        if not self.config.vad:
            return None
        audio, range_db = (waveforms, lengths), self.config.vad_db
        return active_frames(self.features, audio, (features, counts), self.sample_rate, range_db)

    def posteriors(
        self, waveforms: Tensor, lengths: Tensor, features: Tensor, counts: Tensor
    ) -> Tensor | None:
        """`(B, T, C)`: the aligner's, for the waveforms' features. None if the UBM aligns."""
        if self.aligner is None:
            return None
        features = features.to(self.ubm.mixture.centre)
        scores, own_counts = self.aligner(waveforms, lengths)
        return frame_posteriors(scores, own_counts, features, counts)

    def forward(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        """Maps waveforms `(B, S)` to i-vectors `(B, R)`."""
        return self.variability(self.observe(self.statistics(waveforms, lengths)))

    def statistics(
        self,
        waveforms: Tensor,
        lengths: Tensor,
        runs: Runs | None = None,
        features: tuple[Tensor, Tensor] | None = None,
    ) -> Statistics:
        """The statistics of each clip in `(B, S)`, or of each run, from `features` if given."""
        frames, counts = features or self.features(waveforms, lengths)
        heard = waveforms, lengths, frames, counts
        return self.align(frames, counts, runs, self.mask(*heard), self.posteriors(*heard))

    def align(
        self,
        features: Tensor,
        lengths: Tensor,
        runs: Runs | None = None,
        mask: Tensor | None = None,
        posteriors: Tensor | None = None,
    ) -> Statistics:
        """The UBM's statistics, of the order that this stream needs."""
        order = 2 if self.config.update_variances else self.config.order
        features = features.to(self.ubm.mixture.centre)
        return self.ubm.statistics(features, lengths, runs, order, mask, posteriors)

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

    def block_vectors(self, features: Tensor, lengths: Tensor, blocks: Tensor, lost: int) -> Tensor:
        """Each block's i-vector at length one, then its occupancy: `(all blocks, R + C)`.

        `w = Tᵀ F / (1 + Σ_c N_c diag(T_cᵀ T_c))` keeps only the diagonal of the precision, so a
        block needs no factorisation.
        """
        mixture = self.ubm.mixture
        standardised = mixture.standardise(features.to(mixture.centre))
        frames, real = cut_blocks(standardised, lengths, blocks, lost)
        parts = mixture.coefficients(), self._folded(), self.config.damping
        sums, counts = projected_moments(frames, real, *parts)
        damped = counts * (counts + 1) ** -self.config.damping
        ivectors = sums / (1 + product(damped, self.variability.matrix.square().sum(0)))
        return torch.cat([nn.functional.normalize(ivectors, eps=1e-6), occupancy(counts)], 1)

    def _folded(self) -> Tensor:
        """T with centring, whitening and `observe` folded in, to be applied to `Σ γ [1, x, x²]`.

        `(1 + order·D, C, R)`.
        """
        means = self.ubm.mixture.locations.T[..., None]
        precision = torch.exp(-self.ubm.mixture.log_variances.T[..., None] / 2)
        first, second = self.variability.matrix.tensor_split([self.dim])
        first = first * precision
        if self.config.order == 1:
            return torch.cat([-(means * first).sum(0, keepdim=True), first])
        squares = second * precision.square() / 2
        constant = (means * (means * squares - first) - second / 2).sum(0, keepdim=True)
        return torch.cat([constant, first - 2 * means * squares, squares])


def occupancy(counts: Tensor) -> Tensor:
    """`ln(N_c / Σ N)`, scaled to vary a little less than a unit i-vector does: `(N, C)`."""
    shares = counts / counts.sum(1, keepdim=True).clamp(min=1)
    return torch.log1p(shares / _LEAST_SHARE) * (0.5 / counts.shape[1] ** 0.5)


def _aligner(config: StreamConfig, sample_rate: int) -> nn.Module | None:
    if config.aligner is None:
        return None
    sizes = {"sample_rate": sample_rate, "components": config.components}
    aligner = construct(config.aligner, **sizes, **config.aligner_args)
    require(isinstance(aligner, nn.Module), f"{config.aligner} is not an nn.Module")
    scored = _feature_dim(aligner, sample_rate)
    require(
        scored == config.components,
        f"{config.aligner} gives {scored} scores a frame, but components is {config.components}",
    )
    return aligner


def _feature_dim(features: nn.Module, sample_rate: int) -> int:
    with torch.no_grad(), evaluating(features):
        result = features(torch.zeros(1, sample_rate), torch.tensor([sample_rate]))
    require(
        isinstance(result, tuple) and len(result) == 2 and result[0].ndim == 3,
        f"{type(features).__name__} must return (features (B, T, D), lengths (B,))",
    )
    return result[0].shape[-1]
