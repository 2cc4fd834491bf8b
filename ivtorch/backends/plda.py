"""Elizalde's scoring chain as a back-end."""

import torch
from torch import Tensor, nn

from ivtorch.em import fit_em
from ivtorch.models.plda import TwoCovariance
from ivtorch.models.projections import WCCN, Classes, length_normalise
from ivtorch.runtime import ranks


class PLDA(nn.Module):
    """WCCN, length normalisation, and the two-covariance ratio against each class's mean.

    After `initialise` the scores are the closed form's. Descent can tune every part.

    Args:
        shrinkage: The share of both within-class covariances that is replaced by a sphere.
        iterations: The number of EM iterations that follow the closed form.
    """

    models: Tensor

    def __init__(
        self, in_features: int, num_classes: int, shrinkage: float = 0.3, iterations: int = 0
    ) -> None:
        super().__init__()
        self.iterations = iterations
        self.wccn = WCCN(in_features, shrinkage)
        self.plda = TwoCovariance(in_features, num_classes, shrinkage)
        self.register_buffer("models", torch.zeros(num_classes, in_features))
        self.log_scale = nn.Parameter(torch.zeros(()))
        self.bias = nn.Parameter(torch.zeros(num_classes))

    @torch.no_grad()
    def initialise(self, vectors: Tensor, targets: Tensor) -> None:
        self.wccn.initialise(vectors, targets)
        vectors = length_normalise(self.wccn(vectors))
        self.models.copy_(targets.T @ vectors / targets.sum(0).clamp(min=1)[:, None])
        batches = [Classes.of(vectors, targets)]
        with ranks.alone():
            if self.iterations:
                fit_em(self.plda, batches, self.iterations)
            else:
                self.plda.initialise(batches)

    def forward(self, vectors: Tensor) -> Tensor:
        ratios = self.plda(length_normalise(self.wccn(vectors)), self.models)
        return self.log_scale.exp() * ratios + self.bias
