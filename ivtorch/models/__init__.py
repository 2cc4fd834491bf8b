"""The generative models, and the extractor that chains them."""

from ivtorch.models.aligners import FrameGMM
from ivtorch.models.extractor import Embeddings, Extractor
from ivtorch.models.gmm import GMM, Statistics
from ivtorch.models.hmm import HMM
from ivtorch.models.plda import TwoCovariance
from ivtorch.models.projections import LDA, WCCN
from ivtorch.models.stream import Stream
from ivtorch.models.variability import TotalVariability

__all__ = [
    "GMM",
    "HMM",
    "LDA",
    "WCCN",
    "Embeddings",
    "Extractor",
    "FrameGMM",
    "Statistics",
    "Stream",
    "TotalVariability",
    "TwoCovariance",
]
