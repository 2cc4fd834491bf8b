"""The parameters of Gaussian mixtures and their M-step, shared by the GMM and the HMM."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from ivtorch.em import Sums, accumulate
from ivtorch.functional.gaussians import coefficients, full_coefficients
from ivtorch.functional.product import as_float64, full_precision
from ivtorch.functional.quadratic import multiplicities, pair_count, pair_products, unpacked
from ivtorch.runtime.errors import require


class Mixture(nn.Module):
    """One diagonal mixture (shape `(C,)`) or several (`(..., C)`) over standardised frames.

    Frames are centred and scaled by the training data's moments before anything else. That keeps
    the expanded densities accurate in float32, and one learning rate suits every dimension.

    Args:
        shape: The shape of the weights.
        dim: D, the number of values in a frame.
        variance_floor: The least variance, as a share of the data's.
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
        self.terms = 1 + 2 * dim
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
        """`(..., C, terms)`: applied to standardised frames, they give the raw frames' density."""
        return coefficients(self._log_weights(), self.locations, self.log_variances)

    def _log_weights(self) -> Tensor:
        return self.logits.log_softmax(-1) - self.scale.log().sum()

    def whitened(self, counts: Tensor, first: Tensor, second: Tensor) -> list[Tensor]:
        """`Σ γ z` and, unless `second` is empty, `Σ γ z²`, each `(N, D, C)`.

        They come from the three parts of the moments: `(N, 1, C)`, `(N, D, C)` and the rest.
        """
        means = self.locations.T.contiguous()
        precision = torch.exp(-self.log_variances.T.contiguous() / 2)
        centred = torch.addcmul(first, counts, means, value=-1)
        if not second.shape[1]:
            return [centred * precision]
        squares = torch.addcmul(second, first + centred, means, value=-1) * precision.square()
        return [centred * precision, squares]

    @torch.no_grad()
    def shift(self, offsets: Tensor) -> None:
        """Move the means by `(D, C)`, in each component's own units."""
        self.locations.add_((self.log_variances / 2).exp() * offsets.T)

    @torch.no_grad()
    def assign(self, weights: Tensor, means: Tensor, covariances: Tensor) -> None:
        """Become the mixture `(C,)`, `(C, D)`, `(C, D, D)`, given in the frames' own units."""
        self.centre.copy_(centre := weights @ means)
        self.scale.copy_(weights @ (covariances.diagonal(0, 1, 2) + (means - centre).square()))
        scale = self.scale.sqrt_().to(means)
        self.logits.copy_(weights.log())
        self.locations.copy_((means - self.centre.to(means)) / scale)
        self._assign_covariances(covariances / scale / scale[:, None])

    def _assign_covariances(self, covariances: Tensor) -> None:
        self.log_variances.copy_(covariances.diagonal(0, 1, 2).log())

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

    def update(self, moments: Tensor, reseed: bool = True) -> None:
        """`π ∝ N`, `μ = Σγx / N`, `σ² = Σγx² / N − μ²` from the moments `(..., C, 1+2D)`."""
        counts = moments[..., :1].clamp(min=1e-10)
        means, squares = (moments[..., 1:] / counts).chunk(2, -1)
        log_variances = (squares - means.square()).clamp(min=self.variance_floor).log()
        self._adopt(counts, means, log_variances, reseed)

    def _adopt(self, counts: Tensor, means: Tensor, log_variances: Tensor, reseed: bool) -> Tensor:
        """Take these estimates, but for starved components. Returns whose each one has taken."""
        starved = counts < self.min_count
        means = torch.where(starved, as_float64(self.locations), means)
        log_variances = torch.where(starved, as_float64(self.log_variances), log_variances)

        # The k-th lightest component, if starved, takes half of the k-th heaviest.
        order = counts.argsort(dim=-2, stable=True)
        partner = torch.empty_like(order).scatter_(-2, order, order.flip(-2))
        partner_counts = counts.gather(-2, partner)
        takes = starved & (partner_counts >= 4 * self.min_count) & reseed
        gives = takes.gather(-2, partner)
        source = torch.where(takes, partner, partner.gather(-2, partner))
        log_variances = log_variances.take_along_dim(source, -2)
        apart = 0.2 * (log_variances / 2).exp() * (takes.to(means) - gives.to(means))
        counts = torch.where(takes | gives, (counts + partner_counts) / 2, counts)

        self.logits.copy_(counts[..., 0].log().log_softmax(-1))
        self.locations.copy_(means.take_along_dim(source, -2) + apart)
        self.log_variances.copy_(log_variances)
        return source


class FullMixture(Mixture):
    """One mixture with full covariances, each kept as the triangle A of `z = A (x − μ)`.

    `A = diag(1/σ) (I + L)`: a value is predicted from those before it by L, and σ is the spread
    that remains. Any L and ln σ give a valid covariance, so gradients need no constraint.

    Args:
        shape: `(C,)`.
        dim: D, the number of values in a frame.
        variance_floor: The least variance, as a share of the data's.
        min_count: As in `Mixture`. By default, just enough frames for a covariance.
    """

    def __init__(
        self, shape: tuple[int], dim: int, variance_floor: float = 0.01, min_count: float = 0.0
    ) -> None:
        super().__init__(shape, dim, variance_floor, min_count or dim + 2)
        self.terms = 1 + dim + pair_count(dim)
        self.couplings = nn.Parameter(torch.zeros(*shape, dim, dim))
        """D times L, so that a step of Adam on a whole row does about what one on σ does."""

    def whitening(self) -> Tensor:
        """A, for standardised frames: `(C, D, D)`."""
        lower = self.couplings.tril(-1) / len(self.scale) + torch.ones_like(self.scale).diag()
        return lower * torch.exp(-self.log_variances / 2)[..., None]

    @property
    def covariances(self) -> Tensor:
        """In the frames' own units: `(C, D, D)`."""
        factors = _inverse_triangle(self.whitening()) * self.scale[:, None]
        return factors @ factors.mT

    @property
    def variances(self) -> Tensor:
        return self.covariances.diagonal(0, 1, 2)

    def coefficients(self) -> Tensor:
        return full_coefficients(self._log_weights(), self.locations, self.whitening())

    def whitened(self, counts: Tensor, first: Tensor, second: Tensor) -> list[Tensor]:
        """For a row a of A, `z² = (a·x)² − (a·μ)(2z + a·μ)`, and `(a·x)²` is linear in pairs."""
        rows, means = self.whitening(), self.locations.T[None]
        sums = _by_component(rows, torch.addcmul(first, counts, means, value=-1))
        if not second.shape[1]:
            return [sums]
        squares = _by_component(pair_products(rows) * multiplicities(rows), second)
        means = _by_component(rows, means)
        return [sums, squares - means * (2 * sums + counts * means)]

    @torch.no_grad()
    def shift(self, offsets: Tensor) -> None:
        self.locations.add_(_by_component(_inverse_triangle(self.whitening()), offsets[None])[0].T)

    def _assign_covariances(self, covariances: Tensor) -> None:
        log_variances, couplings = _factored(covariances)
        self.log_variances.copy_(log_variances)
        self.couplings.copy_(couplings)

    def initialise(self, batches: Iterable[Tensor], generator: torch.Generator) -> None:
        super().initialise(batches, generator)
        self.couplings.zero_()

    def update(self, moments: Tensor, reseed: bool = True) -> None:
        """`Σ = Σγ x xᵀ / N − μ μᵀ` with its eigenvalues floored, from the moments `(C, terms)`."""
        dim, counts = len(self.scale), moments[:, :1].clamp(min=1e-10)
        means, products = (moments[:, 1:] / counts).tensor_split([dim], 1)
        covariances = unpacked(products, dim) - means[:, :, None] * means[:, None]
        # The driver reports sums that are not finite, once this step is over.
        spreads, axes = torch.linalg.eigh(covariances.nan_to_num(0, 0, 0))
        floored = axes * spreads.clamp(min=self.variance_floor)[:, None] @ axes.mT
        log_variances, couplings = _factored(floored)
        couplings = couplings.where(counts[:, None] >= self.min_count, as_float64(self.couplings))
        self.couplings.copy_(couplings[self._adopt(counts, means, log_variances, reseed)[:, 0]])


def _by_component(matrices: Tensor, values: Tensor) -> Tensor:
    """`(C, D, M)`, `(N, M, C)` → `(N, D, C)`."""
    with full_precision(values.device):
        return (matrices @ values.permute(2, 1, 0).contiguous()).permute(2, 1, 0).contiguous()


def _inverse_triangle(lower: Tensor) -> Tensor:
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return torch.linalg.solve_triangular(lower, identity, upper=False)


def _factored(covariances: Tensor) -> tuple[Tensor, Tensor]:
    """The log variances and the couplings of a `FullMixture`."""
    factors = torch.linalg.cholesky_ex(covariances)[0]
    spreads = factors.diagonal(0, 1, 2)
    lower = (_inverse_triangle(factors) * spreads[..., None]).tril(-1)
    return 2 * spreads.log(), lower * lower.shape[-1]
