"""Kaldi's matrices and vectors, binary, compressed or as text, and the archives that hold them."""

import math
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ivtorch.runtime.errors import InputError, require

_BINARY = b"\0B"
_PLAIN = {b"FM": ("<f4", 2), b"DM": ("<f8", 2), b"FV": ("<f4", 1), b"DV": ("<f8", 1)}
_EVENLY_QUANTISED = {b"CM2": "<u2", b"CM3": "u1"}
# A byte of a `CM` matrix lies between its column's quantiles, which have these codes.
_QUANTILE_CODES = 0, 64, 192, 255
_LONGEST_KEY = 4096


def list_archive(path: Path) -> Iterator[tuple[str, int]]:
    """Each key, and the byte at which its array begins."""
    with path.open("rb") as file:
        while key := _token(file):
            offset = file.tell()
            try:
                read_array(file)
            except InputError as error:
                shown = key[:40].decode(errors="replace")
                raise InputError(f"{path}: {shown!r}, at byte {offset}, {error}") from None
            yield os.fsdecode(key), offset


def read_array(file: BinaryIO) -> np.ndarray:
    """The matrix or vector that begins at the file's position."""
    if (start := file.read(len(_BINARY))) == _BINARY:
        return read_binary_array(file)
    file.seek(-len(start), os.SEEK_CUR)
    return _read_text(file)


def read_binary_array(file: BinaryIO) -> np.ndarray:
    """As it stands after the mark of binary data."""
    if (kind := _token(file)) in _PLAIN:
        dtype, axes = _PLAIN[kind]
        # Each number follows a byte that gives its size.
        shape = struct.unpack("<" + "xi" * axes, _values(file, "u1", 5 * axes).tobytes())
        return _values(file, dtype, *shape)
    require(kind == b"CM" or kind in _EVENLY_QUANTISED, "is not a Kaldi matrix")
    lowest, extent, rows, columns = struct.unpack("<ffii", _values(file, "u1", 16).tobytes())

    def spread(dtype: str, *shape: int) -> np.ndarray:
        return lowest + _values(file, dtype, *shape) * np.float32(extent / np.iinfo(dtype).max)

    if kind != b"CM":
        return spread(_EVENLY_QUANTISED[kind], rows, columns)
    quantiles, codes = spread("<u2", columns, 4), _values(file, "u1", columns, rows)
    shares = np.array([np.interp(np.arange(256), _QUANTILE_CODES, x) for x in np.eye(4)], "f4")
    return np.take_along_axis(quantiles @ shares, codes, 1).T


def _token(file: BinaryIO) -> bytes:
    """The next word, and the one space after it."""
    word = b""
    while (byte := file.read(1)) and len(word) < _LONGEST_KEY:
        if byte.isspace() and word:
            break
        word += byte.strip()
    return word


def _values(file: BinaryIO, dtype: str, *shape: int) -> np.ndarray:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    left = os.fstat(file.fileno()).st_size - file.tell()
    require(min(shape) >= 0 and size <= left, "is cut off or damaged")
    return np.frombuffer(file.read(size), dtype).reshape(shape)


def _read_text(file: BinaryIO) -> np.ndarray:
    require(_token(file) == b"[", "is not a Kaldi matrix")
    lines = [file.readline()]
    while lines[-1] and b"]" not in lines[-1]:
        lines.append(file.readline())
    require(lines[-1], "is cut off or damaged")
    rows = [row for line in lines if (row := line.replace(b"]", b"").split())]
    try:
        values = np.array(rows, np.float64)
    except ValueError:
        raise InputError("has rows that differ in length, or that are not numbers") from None
    return values.reshape(-1) if len(lines) == 1 else values
