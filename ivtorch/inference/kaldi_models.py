"""Reading Kaldi's UBMs and i-vector extractors, binary or as text."""

import codecs
import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ivtorch.config import Covariance
from ivtorch.data.archives import read_array, read_binary_array
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import track

_MOST_COMPONENTS, _MOST_DIM = 16384, 512
_BINARY, _LONGEST_WORD = b"\0B", 64
_TRIANGLES = {b"FP": "<f4", b"DP": "<f8"}
_DIAGONAL, _FULL, _EXTRACTOR = b"<DiagGMM>", b"<FullGMM>", b"<IvectorExtractor>"
_OTHER_FILES = {
    _DIAGONAL: "it holds a UBM",
    _FULL: "it holds a UBM",
    _EXTRACTOR: "it holds an extractor",
    b"<TransitionModel>": "it holds an acoustic model",
    b"<Plda>": "it holds a PLDA model",
    b"<Nnet3>": "it holds a network",
    b"\x1f\x8b": "it is compressed, so unpack it with gunzip",
}
_DAMAGED = "is cut off or damaged"


class KaldiUBM(NamedTuple):
    """In float64."""

    covariance: Covariance
    weights: Tensor
    """`(C,)`, adding up to one."""
    means: Tensor
    """`(C, D)`."""
    covariances: Tensor
    """`(C, D, D)`, or `(C, D)` if they are diagonal."""


class KaldiExtractor(NamedTuple):
    """Component c's frames are `N(M_c w, Σ_c)`, with `w ~ N([offset, 0, …], I)`. In float64."""

    loadings: Tensor
    """M: `(C, D, R)`."""
    covariances: Tensor
    """Σ: `(C, D, D)`."""
    offset: float


def read_ubm(path: Path) -> KaldiUBM:
    with _opened(path, "a Kaldi UBM", _DIAGONAL, _FULL) as (file, kind):
        # Kaldi too computes the constants anew.
        if file.finds(b"<GCONSTS>"):
            file.array()
        weights = file.field(b"<WEIGHTS>")
        scaled = file.field(b"<MEANS_INVCOVARS>" if kind == _FULL else b"<MEANS_INVVARS>")
        require(scaled.ndim == 2 and weights.shape == scaled.shape[:1], _DAMAGED)
        _require_sizes(*scaled.shape)
        require(weights.min() >= 0 < weights.sum(), "has weights that are not probabilities")
        weights = (weights / weights.sum()).clamp(min=1e-30)
        if kind == _FULL:
            file.expect(b"<INV_COVARS>")
            covariances = file.covariances(*scaled.shape)
            return KaldiUBM("full", weights, (covariances @ scaled[..., None])[..., 0], covariances)
        precisions = file.field(b"<INV_VARS>")
        require(precisions.shape == scaled.shape, _DAMAGED)
        require(precisions.min() > 0, "has a variance that is not positive")
        return KaldiUBM("diagonal", weights, scaled / precisions, 1 / precisions)


def read_extractor(path: Path) -> KaldiExtractor:
    with _opened(path, "a Kaldi i-vector extractor", _EXTRACTOR) as (file, _):
        require(
            not file.field(b"<w>").numel(),
            "was trained with --use-weights=true, which makes the weights depend on the i-vector. "
            "ivtorch has no such model: train it with --use-weights=false, as Kaldi's recipes do",
        )
        file.field(b"<w_vec>")
        file.expect(b"<M>")
        _require_sizes(components := int(file.number("i")), 1)
        matrices = [file.array() for _ in track(range(components), f"Reading {path.name}")]
        require(matrices[0].ndim == 2 and len({x.shape for x in matrices}) == 1, _DAMAGED)
        _require_sizes(components, dim := len(matrices[0]))
        file.expect(b"<SigmaInv>")
        covariances = file.covariances(components, dim)
        file.expect(b"<IvectorOffset>")
        return KaldiExtractor(torch.stack(matrices), covariances, file.number("d"))


def _require_sizes(components: int, dim: int) -> None:
    require(
        0 < components <= _MOST_COMPONENTS,
        f"has {components} Gaussians, not 1 to {_MOST_COMPONENTS}",
    )
    require(0 < dim <= _MOST_DIM, f"has {dim} values a frame, not 1 to {_MOST_DIM}")


@contextmanager
def _opened(path: Path, meant: str, *tags: bytes) -> Iterator[tuple["_Fields", bytes]]:
    """The fields between one of these tags and its closing tag. Errors name the file."""
    require(path.is_file(), f"{path}: is not a file")
    try:
        with path.open("rb") as opened:
            file = _Fields(opened)
            kind = next(filter(file.finds, tags), b"")
            hints = (f": {hint}" for start, hint in _OTHER_FILES.items() if file.finds(start))
            require(kind, f"is not {meant}{'' if kind else next(hints, '')}")
            yield file, kind
            file.expect(b"</" + kind[1:])
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


class _Fields:
    """No size that the file states is allocated before its values have been read."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.binary = self.finds(_BINARY)
        self.finds(codecs.BOM_UTF8)

    def finds(self, word: bytes) -> bool:
        """Whether it comes next. If so, it is passed, and with it a space that follows."""
        ahead = self.file.read(_LONGEST_WORD)
        found = ahead.lstrip().startswith(word)
        left = ahead.lstrip()[len(word) :].removeprefix(b" ") if found else ahead
        self.file.seek(-len(left), os.SEEK_CUR)
        return found

    def expect(self, word: bytes) -> None:
        require(self.finds(word), f"{_DAMAGED}: byte {self.file.tell()} should be {word.decode()}")

    def field(self, tag: bytes) -> Tensor:
        self.expect(tag)
        return self.array()

    def array(self) -> Tensor:
        try:
            values = (read_binary_array if self.binary else read_array)(self.file)
        except InputError:
            raise InputError(f"{_DAMAGED} before byte {self.file.tell()}") from None
        return _finite(values)

    def number(self, code: str) -> float:
        """Of this `struct` code. In a binary file it follows a byte that gives its size."""
        try:
            if self.binary:
                value = struct.unpack(f"<x{code}", self.file.read(1 + struct.calcsize(code)))[0]
            else:
                start = self.file.tell()
                ahead = self.file.read(_LONGEST_WORD)
                value = float(word := ahead.split()[0])
                self.file.seek(start + ahead.index(word) + len(word))
        except (struct.error, ValueError, IndexError):
            raise InputError(_DAMAGED) from None
        return float(_finite(np.array(value)))

    def covariances(self, components: int, dim: int) -> Tensor:
        """`(C, D, D)`, from the lower triangles of their inverses."""
        triangles = torch.stack([self._triangle(dim) for _ in range(components)])
        precisions = triangles.new_zeros(components, dim, dim)
        rows, columns = torch.tril_indices(dim, dim)
        precisions[:, rows, columns] = precisions[:, columns, rows] = triangles
        factors, faults = torch.linalg.cholesky_ex(precisions)
        require(not faults.any(), "has a covariance that is not positive definite")
        return torch.cholesky_inverse(factors)

    def _triangle(self, dim: int) -> Tensor:
        size = dim * (dim + 1) // 2
        try:
            if self.binary:
                dtype = np.dtype(_TRIANGLES[next(filter(self.finds, _TRIANGLES), b"")])
                require(self.number("i") == dim, _DAMAGED)
                values = np.frombuffer(self.file.read(size * dtype.itemsize), dtype)
            else:
                self.expect(b"[")
                # The bracket ends a line, and then each row has one.
                text = b"".join(self.file.readline() for _ in range(dim + 1))
                values = np.array(text.rstrip().removesuffix(b"]").split(), np.float64)
        except (KeyError, ValueError):
            values = np.empty(0)
        require(len(values) == size, f"{_DAMAGED} before byte {self.file.tell()}")
        return _finite(values)


def _finite(values: np.ndarray) -> Tensor:
    require(np.isfinite(values).all(), "holds NaN or infinite values")
    return torch.tensor(values, dtype=torch.float64)
