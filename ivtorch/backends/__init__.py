"""Back-ends: any `nn.Module` from `(..., in_features)` to `(..., num_classes)` scores.

`TemporalConvolutions` is a frame head instead, which is given whole sequences.
"""

from ivtorch.backends.frames import TemporalConvolutions
from ivtorch.backends.plda import PLDA
from ivtorch.backends.scorers import MLP, Cosine, GaussianKernel, Linear

__all__ = ["MLP", "PLDA", "Cosine", "GaussianKernel", "Linear", "TemporalConvolutions"]
