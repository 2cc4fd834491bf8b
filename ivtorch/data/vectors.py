"""Named vectors, as `ivtorch embed` and Kaldi write them, or in memory."""

import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import torch
from torch import Tensor

from ivtorch.data.frames import Frames
from ivtorch.data.kaldi import list_utterances
from ivtorch.data.memory import names_files
from ivtorch.data.tables import tidy
from ivtorch.runtime.errors import InputError, require

Vectors = Mapping[str, Any] | str | Path | Sequence[str | Path]
"""Vectors by name, or one or more `.npz`, `.ark` or `.scp` files."""

_KINDS = "vectors by name, or a .npz, .ark or .scp file of them; audio needs a model"


def read_vectors(given: Vectors, role: str, root: Path | None = None) -> dict[str, Tensor]:
    """Finite float32 vectors of one length. `role` names the argument in messages."""
    if isinstance(given, Mapping):
        named = list(given.items())
    else:
        require(given is not None and names_files(given), f"{role} must be {_KINDS}")
        files = [given] if isinstance(given, str | Path) else given
        named = [pair for file in files for pair in _in_file(Path(file), root)]
    require(named, f"{role} holds no vectors")
    vectors: dict[str, Tensor] = {}
    for name, values in named:
        try:
            vector = torch.as_tensor(np.array(values) if isinstance(values, np.ndarray) else values)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"{role}: {name!r} is not a vector of numbers") from None
        vector = vector.detach().float().cpu().squeeze()
        first = next(iter(vectors.values()), vector)
        require(
            vector.ndim == 1 and vector.shape == first.shape,
            f"{role}: {name!r} has the shape {tuple(vector.shape)}, and all must be vectors of one "
            "length; audio and frames need a model",
        )
        require(vector.isfinite().all(), f"{role}: {name!r} has NaN or infinite values")
        known = vectors.setdefault(tidy(str(name)), vector)
        require(known is vector or known.equal(vector), f"{role}: two vectors are named {name!r}")
    return vectors


def _in_file(path: Path, root: Path | None) -> Iterator[tuple[str, np.ndarray]]:
    require(path.suffix.lower() in (".npz", ".ark", ".scp"), f"{path}: must be {_KINDS}")
    require(path.is_file(), f"{path}: no such file")
    if path.suffix.lower() == ".npz":
        try:
            with np.load(path) as arrays:
                joined = {"paths", "ivectors"} <= set(arrays)
                pairs = zip(arrays["paths"], arrays["ivectors"], strict=True) if joined else None
                yield from pairs or arrays.items()
        except (ValueError, TypeError, EOFError, zipfile.BadZipFile):
            raise InputError(f"{path}: is damaged, or is not NumPy's file of arrays") from None
        return
    for entry in list_utterances(path, root):
        if not isinstance(stored := entry.audio, Frames):
            raise InputError(f"{path}: must be {_KINDS}")
        try:
            yield unquote(entry.key), np.asarray(stored.fetch())
        except (InputError, OSError) as error:
            raise InputError(f"{stored}: {error}") from None
