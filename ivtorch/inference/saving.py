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
from ivtorch.config import FRAME_GMM, ModelConfig, StreamConfig, TrackerConfig
from ivtorch.detector import Detector
from ivtorch.models.aligners import FrameGMM
from ivtorch.models.extractor import Extractor
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.plugins import class_path
from ivtorch.workspace import write_whole

FORMAT_VERSION = 2
CONFIG, WEIGHTS = "config.json", "model.safetensors"
# The filters are built from the config, so the weights vouch for its rate.
_RATE = "sample_rate"
_EXTRACTOR = "extractor."

_DAMAGE = (
    AttributeError,
    KeyError,
    TypeError,
    ValueError,
    RuntimeError,
    safetensors.SafetensorError,
)
_BUILT_IN = {FRAME_GMM, class_path(FrameGMM)} | {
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
        place != Path.cwd() and not os.path.ismount(place),
        f"{folder} cannot be replaced in one step: name a new folder inside it",
    )
    parent = next(parent for parent in place.parents if parent.exists())
    require(parent.is_dir() and os.access(parent, os.W_OK), f"{folder}: cannot write in {parent}")


def save(model: Detector | Extractor, folder: str | Path) -> None:
    """Write a new model folder. It appears whole or not at all, and replaces nothing."""
    require_free(Path(folder))
    folder = Path(folder).resolve()
    require(
        isinstance(model, Detector | Extractor),
        f"only a Detector or an Extractor can be saved, not a {type(model).__name__}",
    )
    tensors = model.state_dict(prefix="" if isinstance(model, Detector) else _EXTRACTOR)
    state = {name: x.cpu().contiguous().clone() for name, x in tensors.items()}
    description: dict[str, Any] = {"format_version": FORMAT_VERSION}
    if isinstance(model, Detector):
        thresholds = {key: state.pop(name).tolist() for key, name in _editable(model).items()}
        description |= {"labels": model.labels, **thresholds, "validation": model.validation}
    weights = safetensors.torch.save(state | {_RATE: torch.tensor(model.config.sample_rate)})
    description["weights_sha256"] = hashlib.sha256(weights).hexdigest()
    description["model"] = asdict(model.config)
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
    folder: str | Path,
    backend: str | type | None = None,
    features: Iterable[str | type] = (),
    frame_head: str | type | None = None,
) -> Detector:
    """A saved detector, on the CPU and in evaluation mode.

    Args:
        folder: A model folder, as `save` wrote it.
        backend: The class, or its path, if the model has a back-end of your own.
        features: Your own feature modules and aligners, as classes or paths. They are matched by
            class name.
        frame_head: The class, or its path, if the model has a frame head of your own.
    """
    features = list(features)
    with _opened(Path(folder), features) as (saved, config, state):
        require(
            "labels" in saved or any(not name.startswith(_EXTRACTOR) for name in state),
            "holds an extractor, which knows no labels. It serves `embed`, `search --model` and "
            "`train --extractor`, and `ivtorch.load_extractor` opens it",
        )
        config = replace(config, backend=_trusted(config.backend, backend, "backend"))
        # Format 1 has no tracker.
        if tracker := saved["model"].get("tracker"):
            head = _trusted(tracker["head"], frame_head, "frame_head")
            streams = _streams(tracker["streams"], features)
            config.tracker = TrackerConfig(**tracker | {"streams": streams, "head": head})
        require(config.tracker or not frame_head, "has no tracker, and so no frame head")
        require(all(isinstance(x, str) for x in saved["labels"]), "its labels must be text")
        detector = Detector(config, saved["labels"])
        for key, name in _editable(detector).items():
            state[name] = torch.tensor(saved[key], dtype=torch.float32)
            require(state[name].isfinite().all(), f"its {key} must be numbers")
        detector.load_state_dict(state)
        detector.validation = saved["validation"]
    return detector.eval()


def load_extractor(folder: str | Path, features: Iterable[str | type] = ()) -> Extractor:
    """A saved extractor, or that of a saved detector, which then needs no back-end class."""
    with _opened(Path(folder), features) as (_, config, state):
        extractor = Extractor(config)
        own = {name: x for name, x in state.items() if name.startswith(_EXTRACTOR)}
        extractor.load_state_dict({name.removeprefix(_EXTRACTOR): x for name, x in own.items()})
    return extractor.eval()


@contextmanager
def _opened(
    folder: Path, features: Iterable[str | type]
) -> Iterator[tuple[dict[str, Any], ModelConfig, dict[str, Tensor]]]:
    """The folder's contents. Whatever goes wrong in building a model from them is reported."""
    for name in CONFIG, WEIGHTS:
        require((folder / name).is_file(), f"{folder}: is not a model folder; it has no {name}")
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
        streams = _streams(saved["model"]["streams"], features)
        # A model of format 1 learnt from clips with their padding.
        model = {"trim_padding": False} | saved["model"] | {"streams": streams, "tracker": None}
        config, state = ModelConfig(**model), safetensors.torch.load(weights)
        trained_at = int(state.pop(_RATE, config.sample_rate))
        require(
            config.sample_rate == trained_at,
            f"was trained at {trained_at} Hz, so its sample_rate cannot be {config.sample_rate}",
        )
        with torch.random.fork_rng([]):
            yield saved, config, state
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    except _DAMAGE as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
        raise InputError(
            f"{folder}: {CONFIG} is damaged, or does not fit the weights or classes ({cause})"
        ) from None


def _editable(detector: Detector) -> dict[str, str]:
    """The buffers that stand in `config.json`, where a user may change them, by their keys."""
    of_events = {"event_thresholds": "tracker.thresholds", "event_pauses": "tracker.pauses"}
    return {"thresholds": "thresholds"} | (of_events if detector.tracker else {})


def _streams(saved: list[dict[str, Any]], features: Iterable[str | type]) -> list[StreamConfig]:
    offered = {_name(path): path for path in map(class_path, features)}

    def trusted(path: str) -> str:
        return _trusted(path, offered.get(_name(path)), "features")

    streams = [StreamConfig(**stream) for stream in saved]
    for stream in streams:
        stream.features = trusted(stream.features)
        stream.aligner = None if stream.aligner is None else trusted(stream.aligner)
    return streams


def _trusted(path: str, named: str | type | None, option: str) -> str:
    """The class to build for a saved path: a built-in one, or the caller's."""
    supplied = class_path(named) if named else None
    require(
        path in _BUILT_IN or supplied,
        f"needs the class {path!r}. If you trust it, name it: "
        f"--{option.replace('_', '-')} MODULE.CLASS, or load(..., {option}=...)",
    )
    require(
        not supplied or _name(supplied) == _name(path),
        f"was trained with {path!r}, not {supplied!r}",
    )
    return supplied or path


def _name(path: str) -> str:
    return path.rpartition(".")[2]
