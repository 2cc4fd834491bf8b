"""Back-ends: any `nn.Module` from `(..., in_features)` to `(..., num_classes)` scores."""

from ivtorch.backends.scorers import MLP, Cosine, GaussianKernel, Linear

__all__ = ["MLP", "Cosine", "GaussianKernel", "Linear"]
