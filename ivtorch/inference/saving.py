"""The model folder: `config.json` and `model.safetensors`. Loading runs nothing that they name."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ivtorch import backends, features
from ivtorch.config import ModelConfig, StreamConfig
from ivtorch.detector import Detector
from ivtorch.models.extractor import Extractor
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.plugins import class_path
from ivtorch.workspace import write_whole

FORMAT_VERSION = 1
CONFIG, WEIGHTS = "config.json", "model.safetensors"

_DAMAGE = (
    AttributeError,
    KeyError,
    TypeError,
    ValueError,
    RuntimeError,
    safetensors.SafetensorError,
)
_BUILT_IN = {
    f"{module}.{name}"
    for package in (backends, features)
    for name in package.__all__
    for module in (package.__name__, getattr(package, name).__module__)
}


def require_free(folder: Path) -> None:
    """Check, before any long work, that `save` will be able to put a model here."""
    place = folder.resolve()
    require(
        not place.exists() or (place.is_dir() and not any(place.iterdir())),
        f"{folder} already exists and is not an empty folder: name a new one",
    )
    require(
        place != Path.cwd() and not place.is_mount(),
        f"{folder} cannot be replaced in one step: name a new folder inside it",
    )
    parent = next(parent for parent in place.parents if parent.exists())
    require(parent.is_dir() and os.access(parent, os.W_OK), f"{folder}: cannot write in {parent}")


def save(detector: Detector, folder: str | Path) -> None:
    """Write a new model folder. It appears whole or not at all, and replaces nothing."""
    require_free(Path(folder))
    folder = Path(folder).resolve()
    state = {name: x.cpu().contiguous().clone() for name, x in detector.state_dict().items()}
    thresholds = state.pop("thresholds").tolist()
    weights = safetensors.torch.save(state)
    description = {
        "format_version": FORMAT_VERSION,
        "labels": detector.labels,
        "thresholds": thresholds,
        "validation": detector.validation,
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
        "model": asdict(detector.config),
    }
    text = json.dumps(description, indent=2, ensure_ascii=False) + "\n"
    staged = folder.with_name(f".{folder.name}.{uuid.uuid4().hex[:8]}.partial")
    staged.mkdir(parents=True)
    try:
        write_whole(staged / WEIGHTS, weights)
        write_whole(staged / CONFIG, text.encode(errors="backslashreplace"))
        if folder.exists():
            folder.rmdir()
        staged.rename(folder)
    finally:
        shutil.rmtree(staged, ignore_errors=True)


def load(
    folder: str | Path, backend: str | type | None = None, features: Iterable[str | type] = ()
) -> Detector:
    """A saved detector, on the CPU and in evaluation mode.

    Args:
        folder: As `save` wrote it.
        backend: The class, or its path, if the model has a back-end of your own.
        features: Likewise for feature modules, which are matched by class name.
    """
    with _opened(Path(folder), features) as (saved, config, state):
        path = _trusted(config.backend, class_path(backend) if backend else None, "backend")
        require(all(isinstance(x, str) for x in saved["labels"]), "its labels must be text")
        detector = Detector(replace(config, backend=path), saved["labels"])
        thresholds = torch.tensor(saved["thresholds"], dtype=torch.float32)
        require(thresholds.isfinite().all(), "its thresholds must be numbers")
        detector.load_state_dict(state | {"thresholds": thresholds})
        detector.validation = saved["validation"]
    return detector.eval()


def load_extractor(folder: str | Path, features: Iterable[str | type] = ()) -> Extractor:
    """A saved detector's extractor alone, which needs no back-end class."""
    with _opened(Path(folder), features) as (_, config, state):
        extractor = Extractor(config)
        extractor.load_state_dict({k: state[f"extractor.{k}"] for k in extractor.state_dict()})
    return extractor.eval()


@contextmanager
def _opened(
    folder: Path, features: Iterable[str | type]
) -> Iterator[tuple[dict[str, Any], ModelConfig, dict[str, Tensor]]]:
    """The folder's contents. Whatever goes wrong in building a model from them is reported."""
    for name in CONFIG, WEIGHTS:
        require((folder / name).is_file(), f"{folder}: is not a model folder; it has no {name}")
    offered = {_name(path): path for path in map(class_path, features)}
    try:
        saved = json.loads((folder / CONFIG).read_bytes())
        require(
            saved["format_version"] <= FORMAT_VERSION,
            f"has format version {saved['format_version']}, and this ivtorch reads up to "
            f"{FORMAT_VERSION}: it is from a newer release, so upgrade ivtorch",
        )
        weights = (folder / WEIGHTS).read_bytes()
        require(
            hashlib.sha256(weights).hexdigest() == saved["weights_sha256"],
            f"{WEIGHTS} is damaged, or belongs to another model: its checksum differs",
        )
        streams = [StreamConfig(**stream) for stream in saved["model"]["streams"]]
        for s in streams:
            s.features = _trusted(s.features, offered.get(_name(s.features)), "features")
        config = ModelConfig(**saved["model"] | {"streams": streams})
        with torch.random.fork_rng([]):
            yield saved, config, safetensors.torch.load(weights)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    except _DAMAGE as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise InputError(
            f"{folder}: {CONFIG} is damaged, or does not fit the weights or classes ({cause})"
        ) from None


def _trusted(path: str, supplied: str | None, option: str) -> str:
    """The class to build for a saved path: a built-in one, or the caller's."""
    require(
        path in _BUILT_IN or supplied,
        f"needs the class {path!r}. If you trust it, name it: --{option} MODULE.CLASS, "
        f"or load(..., {option}=...)",
    )
    require(
        not supplied or _name(supplied) == _name(path),
        f"was trained with {path!r}, not {supplied!r}",
    )
    return supplied or path


def _name(path: str) -> str:
    return path.rpartition(".")[2]
