"""The back-ends that come with the package."""

import math

import torch
from torch import Tensor, nn

from ivtorch.functional.product import as_float64, product
from ivtorch.models.projections import cosine_scores, length_normalise
from ivtorch.runtime.errors import require


class Linear(nn.Linear):
    """`g = W x + b`, starting from zero: the paper's linear MFoM."""

    def __init__(self, in_features: int, num_classes: int) -> None:
        super().__init__(in_features, num_classes)

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)


class Cosine(nn.Module):
    """`g_k = s cos(x, p_k) + b_k`, each prototype p starting as its class's mean."""

    def __init__(self, in_features: int, num_classes: int, scale: float = 10.0) -> None:
        super().__init__()
        self.prototypes = nn.Parameter(torch.randn(num_classes, in_features) / in_features**0.5)
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def initialise(self, vectors: Tensor, targets: Tensor) -> None:
        means = length_normalise(targets.T @ vectors)
        self.prototypes.copy_(means.where(means.any(1, keepdim=True), self.prototypes))

    def forward(self, vectors: Tensor) -> Tensor:
        return self.log_scale.exp() * cosine_scores(vectors, self.prototypes) + self.bias


class MLP(nn.Sequential):
    """A network with one hidden layer of GELUs."""

    def __init__(
        self, in_features: int, num_classes: int, hidden: int = 128, dropout: float = 0.2
    ) -> None:
        super().__init__(
            nn.Dropout(dropout),
            nn.Linear(in_features, hidden),
            nn.GELU(),
            nn.Linear(hidden, num_classes),
        )


class GaussianKernel(nn.Module):
    """`g = W K^(−1/2) k(x) + b` with `k_j(x) = exp(−γ |x − z_j|²)`: Gaussian MFoM.

    The centres z are training vectors and K is their kernel matrix, so L2 on W is the norm that a
    Gaussian SVM penalises.

    Args:
        centres: The most training vectors to keep.
        sharpness: γ times the mean squared distance between centres.
    """

    centres: Tensor
    whitening: Tensor
    gamma: Tensor

    def __init__(
        self, in_features: int, num_classes: int, centres: int = 768, sharpness: float = 1.0
    ) -> None:
        super().__init__()
        require(centres > 0 and sharpness > 0, "centres and sharpness must be positive")
        self.sharpness = sharpness
        self.register_buffer("centres", torch.randn(centres, in_features))
        self.register_buffer("whitening", torch.eye(centres))
        self.register_buffer("gamma", torch.tensor(sharpness / (2 * in_features)))
        self.linear = Linear(centres, num_classes)

    def initialise(self, vectors: Tensor, targets: Tensor) -> None:
        count = min(len(vectors), len(self.centres))
        chosen = vectors[torch.arange(count) * len(vectors) // count]
        self.centres.zero_()[:count] = chosen
        self.gamma.copy_(self.sharpness / (2 * chosen.var(0, correction=0).sum() + 1e-6))
        values, directions = torch.linalg.eigh(as_float64(self._kernel(chosen)[:, :count]))
        # The whitened features have length one; this gives them that of the back-end's inputs.
        length = chosen.norm(dim=1).mean().item()
        self.whitening.zero_()[:count, :count] = length * directions * (values + 1e-3).rsqrt()

    def _kernel(self, vectors: Tensor) -> Tensor:
        squares = vectors.square().sum(-1, keepdim=True) + self.centres.square().sum(-1)
        return torch.exp(self.gamma * (2 * product(vectors, self.centres.T) - squares))

    def forward(self, vectors: Tensor) -> Tensor:
        weights = product(self.whitening, self.linear.weight.T)
        return product(self._kernel(vectors), weights) + self.linear.bias
