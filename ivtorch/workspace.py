"""A job's folder on disk: what does not fit in memory, and what a killed job resumes from."""

import io
import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from ivtorch.config import MEMORY_GB
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import fingerprint

_SUFFIX = ".ivtorch"


def write_whole(path: Path, contents: bytes | memoryview) -> None:
    """The file appears complete or stays as it was, also on a full disk or after a kill."""
    staged = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with staged.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        staged.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        staged.unlink(missing_ok=True)


def write_tensors(path: Path, value: Any) -> None:
    torch.save(value, contents := io.BytesIO())
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, contents.getbuffer())


def read_tensors(path: Path) -> Any:
    """Mapped, so that only the parts which are used get read."""
    return torch.load(path, "cpu", weights_only=True, mmap=True)


class Workspace:
    """Files are named by a fingerprint of all that they depend on, so none can go stale.

    Args:
        folder: Made when first needed. Without it, a temporary one serves, and nothing resumes.
        memory_gb: The most that a rank holds of audio, and again of features or statistics.
    """

    def __init__(self, folder: str | Path | None = None, memory_gb: float = MEMORY_GB) -> None:
        require(memory_gb >= 0, "memory_gb must not be negative")
        self.folder, self.memory = None if folder is None else Path(folder), memory_gb * 1e9

    @cached_property
    def _temporary(self) -> TemporaryDirectory:
        return TemporaryDirectory(prefix="ivtorch-")

    def path(self, key: str) -> Path:
        return (self.folder or Path(self._temporary.name)) / f"{key}{_SUFFIX}"

    def job(self, *inputs: object) -> "Job":
        """Where the progress of the work that these inputs determine is kept."""
        return Job(self, fingerprint(inputs) if self.folder else None)

    def clear(self) -> None:
        """Remove this kind of file, and the folder if that empties it."""
        ranks.gather(None)
        if self.folder:
            for path in self.folder.glob(f"*{_SUFFIX}*"):
                path.unlink(missing_ok=True)
            with suppress(OSError):
                self.folder.rmdir()


class Job:
    """Named states, which the first rank keeps for all."""

    def __init__(self, workspace: Workspace, key: str | None) -> None:
        self.workspace, self.key = workspace, key

    def path(self, name: str) -> Path | None:
        return self.workspace.path(f"{self.key}-{name}") if self.key else None

    def save(self, name: str, state: Any) -> None:
        if ranks.first() and (path := self.path(name)):
            write_tensors(path, state)

    def load(self, name: str) -> Any:
        """The state last saved, or None."""
        path = self.path(name)
        return path and ranks.from_first(lambda: read_tensors(path) if path.exists() else None)


Parts = Sequence[tuple[Tensor, ...]]


class BatchCache:
    """Holds results in memory up to the workspace's limit, and the rest on disk."""

    def __init__(self, workspace: Workspace, *settings: object) -> None:
        self.workspace, self.settings = workspace, fingerprint(settings)
        self.room = workspace.memory
        self._has_files = workspace.folder and any(workspace.folder.glob(f"{self.settings}-*"))

    def find(self, inputs: object) -> Callable[[], Parts] | None:
        """A function that gives the result for these inputs, if an earlier run left it on disk."""
        if self._has_files and (path := self._path(inputs)).exists():
            return partial(read_tensors, path)
        return None

    def hold(self, inputs: object, parts: Parts) -> Callable[[], Parts]:
        """A function that gives the result back."""
        self.room -= sum(x.nbytes for part in parts for x in part)
        if self.room >= 0:
            return lambda: parts
        write_tensors(path := self._path(inputs), parts)
        return partial(read_tensors, path)

    def _path(self, inputs: object) -> Path:
        return self.workspace.path(f"{self.settings}-{fingerprint(inputs)}")
