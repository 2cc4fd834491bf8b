"""Where results go. Nothing that is already there is ever overwritten."""

import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from ivtorch.runtime.errors import InputError, require


def claim_folder(folder: Path, names: Iterable[str]) -> Path:
    """Make the folder, which must not yet hold any of the named files."""
    taken = [name for name in names if os.path.lexists(folder / name)]
    require(
        not taken,
        f"{folder} already holds {', '.join(taken)}: nothing is overwritten, so name another place",
    )
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"{folder}: cannot be made a folder ({error.strerror})") from None
    require(os.access(folder, os.W_OK), f"{folder}: cannot be written to")
    return folder


def unused_path(stem: Path, suffix: str = "") -> Path:
    """The first of `stem`, `stem-2`, `stem-3`, …, each with the suffix, that does not exist."""
    names = (f"{stem.name}-{n}{suffix}" if n > 1 else stem.name + suffix for n in count(1))
    return next(path for path in map(stem.with_name, names) if not os.path.lexists(path))
