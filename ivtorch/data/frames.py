"""Precomputed frames, from NumPy's files, Kaldi's archives or memory, read in place of audio."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ivtorch.data.archives import read_array
from ivtorch.runtime.errors import InputError, require

NUMPY_SUFFIX = ".npy"
# Squares of larger values overflow in single precision.
_LARGEST_VALUE = 1e15


@dataclass(frozen=True)
class Frames:
    """One recording's features.

    Args:
        name: For messages.
        fetch: Gives `(frames, values)`.
        dim: The values in a frame of the model that they are for; 0 if that takes audio.
    """

    name: str
    fetch: Callable[[], np.ndarray | Tensor]
    dim: int = 0

    def __str__(self) -> str:
        return self.name

    def matrix(self) -> np.ndarray:
        given = self.fetch()
        values = (
            given.double().numpy(force=True) if isinstance(given, Tensor) else np.asarray(given)
        )
        require(values.dtype.kind in "fiu", f"frames must be real numbers, not {values.dtype}")
        require(
            values.ndim == 2 and values.size,
            f"frames must be (frames, values) and not empty, not {values.shape}",
        )
        return values

    def read(self, sample_rate: int, start: float, end: float | None) -> Tensor:
        """The frames from `start` to `end` seconds, laid end to end as `Precomputed` takes them."""
        require(self.dim, "holds precomputed frames, but the model takes audio")
        values, rate = self.matrix(), sample_rate / self.dim
        turned = "; transpose it, so that frames come first" * (len(values) == self.dim)
        require(
            values.shape[1] == self.dim,
            f"has {values.shape[1]} values in a frame, but the model takes {self.dim}{turned}",
        )
        first = round(start * rate)
        wanted = values[first : None if end is None else max(first + 1, round(end * rate))]
        require(
            float(np.abs(wanted).max(initial=0)) <= _LARGEST_VALUE,
            "holds NaN, infinite or huge values",
        )
        return torch.from_numpy(np.array(wanted, np.float32, order="C").reshape(-1))


def frames_in(path: Path, offset: int = 0, name: str = "", part: tuple[slice, ...] = ()) -> Frames:
    """Those of a `.npy` file, or those at a byte of an archive; or a part of them."""
    return Frames(name or str(path), partial(_load, path.absolute(), offset, part))


def _load(path: Path, offset: int, part: tuple[slice, ...]) -> np.ndarray:
    require(path.is_file(), f"no such file: {path}")
    if path.suffix.lower() != NUMPY_SUFFIX:
        with path.open("rb") as file:
            file.seek(offset)
            values = read_array(file)
    else:
        try:
            values = np.lib.format.open_memmap(path, "r")
        except (ValueError, EOFError) as error:
            raise InputError(f"is not an array of numbers as NumPy saves it ({error})") from None
    return values[part[: values.ndim]]
