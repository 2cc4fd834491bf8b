"""The generative models, and the extractor that chains them."""

from ivtorch.models.extractor import Embeddings, Extractor
from ivtorch.models.gmm import GMM, Statistics
from ivtorch.models.hmm import HMM
from ivtorch.models.stream import Stream
from ivtorch.models.variability import TotalVariability

__all__ = ["GMM", "HMM", "Embeddings", "Extractor", "Statistics", "Stream", "TotalVariability"]
