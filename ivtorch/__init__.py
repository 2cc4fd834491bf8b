"""Differentiable i-vectors: find sound events in audio and video from clip-level labels.

Names are imported on first use, so that `--help` needs no torch and inference no Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ivtorch.backends.check import check_backend as check_backend
    from ivtorch.config import DetectorConfig as DetectorConfig
    from ivtorch.config import Resources as Resources
    from ivtorch.detector import Detector as Detector
    from ivtorch.estimators import IVectorClassifier as IVectorClassifier
    from ivtorch.estimators import IVectorTransformer as IVectorTransformer
    from ivtorch.inference.evaluation import evaluate as evaluate
    from ivtorch.inference.export import export as export
    from ivtorch.inference.files import detect as detect
    from ivtorch.inference.files import embed as embed
    from ivtorch.inference.files import tag as tag
    from ivtorch.inference.kaldi import import_kaldi as import_kaldi
    from ivtorch.inference.live import Listener as Listener
    from ivtorch.inference.live import listen as listen
    from ivtorch.inference.saving import load as load
    from ivtorch.inference.saving import load_extractor as load_extractor
    from ivtorch.inference.saving import save as save
    from ivtorch.inference.search import search as search
    from ivtorch.inference.season import detect_into as detect_into
    from ivtorch.inference.verification import verify as verify
    from ivtorch.report.review import review as review
    from ivtorch.runtime.errors import InputError as InputError
    from ivtorch.training.extractors import fit_extractor as fit_extractor
    from ivtorch.training.files import train as train

_HOMES = {
    "Detector": "detector",
    "DetectorConfig": "config",
    "IVectorClassifier": "estimators",
    "IVectorTransformer": "estimators",
    "InputError": "runtime.errors",
    "Listener": "inference.live",
    "Resources": "config",
    "check_backend": "backends.check",
    "detect": "inference.files",
    "detect_into": "inference.season",
    "embed": "inference.files",
    "evaluate": "inference.evaluation",
    "export": "inference.export",
    "fit_extractor": "training.extractors",
    "import_kaldi": "inference.kaldi",
    "listen": "inference.live",
    "load": "inference.saving",
    "load_extractor": "inference.saving",
    "review": "report.review",
    "save": "inference.saving",
    "search": "inference.search",
    "tag": "inference.files",
    "train": "training.files",
    "verify": "inference.verification",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ivtorch' has no attribute {name!r}")
    return getattr(import_module(f"ivtorch.{_HOMES[name]}"), name)
