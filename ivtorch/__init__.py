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
    from ivtorch.errors import InputError as InputError
    from ivtorch.evaluation import evaluate as evaluate
    from ivtorch.inference import detect as detect
    from ivtorch.inference import embed as embed
    from ivtorch.inference import tag as tag
    from ivtorch.saving import load as load
    from ivtorch.saving import load_extractor as load_extractor
    from ivtorch.saving import save as save
    from ivtorch.training.files import train as train

_HOMES = {
    "Detector": "detector",
    "DetectorConfig": "config",
    "InputError": "errors",
    "Resources": "config",
    "check_backend": "backends.check",
    "detect": "inference",
    "embed": "inference",
    "evaluate": "evaluation",
    "load": "saving",
    "load_extractor": "saving",
    "save": "saving",
    "tag": "inference",
    "train": "training.files",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ivtorch' has no attribute {name!r}")
    return getattr(import_module(f"ivtorch.{_HOMES[name]}"), name)
