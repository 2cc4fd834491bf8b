"""Training under Lightning. Nothing else imports Lightning, so inference starts quickly."""

from ivtorch.training.data import ClipDataModule
from ivtorch.training.fit import fit_detector
from ivtorch.training.module import DetectorModule

__all__ = ["ClipDataModule", "DetectorModule", "fit_detector"]
