"""What the decoders have in common."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

BLOCK = 2**18
"""The most samples that a decoder gives at once."""


class Block(NamedTuple):
    samples: np.ndarray
    """`(samples, channels)` in float32, with full scale at one."""
    rate: int

    @property
    def seconds(self) -> float:
        return len(self.samples) / self.rate


Report = Callable[[str], None]
"""Is told of damage that did not stop the reading."""


def as_floats(samples: np.ndarray) -> np.ndarray:
    """In float32. The range of an integer type becomes −1 to 1."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    floats = np.multiply(samples, 2.0 ** (1 - 8 * samples.itemsize), dtype=np.float32)
    return floats - 1 if samples.dtype.kind == "u" else floats


def cut_off(found: float, stated: float | None = None) -> str:
    claim = "" if stated is None else f" of the {stated:.1f} s that its header states"
    return f"is cut off after {found:.1f} s{claim}; what is there was read"


def until(blocks: Iterable[Block], seconds: float) -> Iterator[Block]:
    """So much of the beginning. No later block is asked for."""
    for block in blocks:
        if block.seconds >= seconds:
            yield Block(block.samples[: round(seconds * block.rate)], block.rate)
            return
        seconds -= block.seconds
        yield block


def version(path: Path) -> tuple[Path, int, int]:
    """A key for what is remembered about a file, which changes when the file does."""
    status = path.stat()
    return path.absolute(), status.st_size, status.st_mtime_ns
