"""The parameters of diagonal Gaussian mixtures and their M-step, shared by the GMM and the HMM."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ivtorch.em import Sums, accumulate
from ivtorch.functional.gaussians import coefficients
from ivtorch.functional.product import as_float64
from ivtorch.runtime.errors import require


class Mixture(nn.Module):
    """One mixture (shape `(C,)`) or several (`(..., C)`) over standardised frames.

    Frames are centred and scaled by the training data's moments before anything else. That keeps
    the expanded densities accurate in float32, and one learning rate suits every dimension.

    Args:
        shape: Of the weights.
        dim: D.
        variance_floor: Least variance, as a share of the data's.
        min_count: A component with fewer frames is re-seeded, or held if none can be split.
    """

    centre: Tensor
    scale: Tensor

    def __init__(
        self, shape: tuple[int, ...], dim: int, variance_floor: float = 0.01, min_count: float = 3.0
    ) -> None:
        super().__init__()
        require(min(*shape, dim) > 0, f"a mixture needs positive sizes, not {(*shape, dim)}")
        self.variance_floor, self.min_count = variance_floor, min_count
        self.logits = nn.Parameter(torch.zeros(shape))
        self.locations = nn.Parameter(torch.zeros(*shape, dim))
        self.log_variances = nn.Parameter(torch.zeros(*shape, dim))
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("scale", torch.ones(dim))

    @property
    def weights(self) -> Tensor:
        return self.logits.softmax(-1)

    @property
    def means(self) -> Tensor:
        """In the frames' own units."""
        return self.locations * self.scale + self.centre

    @property
    def variances(self) -> Tensor:
        """In the frames' own units."""
        return self.log_variances.exp() * self.scale.square()

    def standardise(self, frames: Tensor) -> Tensor:
        return (frames - self.centre).div_(self.scale)

    def coefficients(self) -> Tensor:
        """`(..., C, 1+2D)`: applied to standardised frames, they give the raw frames' density."""
        log_weights = self.logits.log_softmax(-1) - self.scale.log().sum()
        return coefficients(log_weights, self.locations, self.log_variances)

    def initialise(self, batches: Iterable[Tensor], generator: torch.Generator) -> None:
        """Scatter the components around the mean of the frames `(T, D)`.

        Only sums of the data enter, so the start is the same for any batches and ranks.
        """

        def moments(frames: Tensor) -> Sums:
            frames = as_float64(frames)
            count = frames.new_tensor(len(frames))
            return {"count": count, "first": frames.sum(0), "second": frames.square().sum(0)}

        sums = accumulate(moments, batches, self.centre.new_zeros(0, len(self.centre)))
        require(sums["count"] > 0, "there are no frames to train on")
        require(sums["second"].isfinite().all(), "the features hold NaN or infinite values")
        mean, power = sums["first"] / sums["count"], sums["second"] / sums["count"]
        variance = power - mean.square()
        constant = variance <= 1e-12 * (power + 1)
        self.centre.copy_(mean)
        self.scale.copy_(variance.masked_fill(constant, 1).sqrt())
        self.locations.copy_(0.5 * torch.randn(self.locations.shape, generator=generator))
        self.logits.zero_()
        self.log_variances.zero_()

    def update(self, moments: Tensor) -> None:
        """`π ∝ N`, `μ = Σγx / N`, `σ² = Σγx² / N − μ²` from the moments `(..., C, 1+2D)`."""
        counts = moments[..., :1].clamp(min=1e-10)
        means, squares = (moments[..., 1:] / counts).chunk(2, -1)
        log_variances = (squares - means.square()).clamp(min=self.variance_floor).log()
        starved = counts < self.min_count
        means = torch.where(starved, as_float64(self.locations), means)
        log_variances = torch.where(starved, as_float64(self.log_variances), log_variances)

        # The k-th lightest component, if starved, takes half of the k-th heaviest.
        order = counts.argsort(dim=-2, stable=True)
        partner = torch.empty_like(order).scatter_(-2, order, order.flip(-2))
        partner_counts = counts.gather(-2, partner)
        takes = starved & (partner_counts >= 4 * self.min_count)
        gives = takes.gather(-2, partner)
        source = torch.where(takes, partner, partner.gather(-2, partner))
        log_variances = log_variances.take_along_dim(source, -2)
        apart = 0.2 * (log_variances / 2).exp() * (takes.to(means) - gives.to(means))
        counts = torch.where(takes | gives, (counts + partner_counts) / 2, counts)

        self.logits.copy_(counts[..., 0].log().log_softmax(-1))
        self.locations.copy_(means.take_along_dim(source, -2) + apart)
        self.log_variances.copy_(log_variances)
