"""A job's folder on disk: what does not fit in memory, and what a killed job resumes from."""

import io
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

import torch

from ivtorch.config import MEMORY_GB
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.fingerprints import fingerprint, same_signatures, signature
from ivtorch.runtime.waveforms import Waveform

_SUFFIX = ".ivtorch"
_OWN_FILE = re.compile(r"[0-9a-f]{32}[-\w]*\.ivtorch(\.[0-9a-f]{8}\.partial)?")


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
    """Where a job keeps its cache and its progress. A finished model is never kept here.

    Files are named by a key of all that they depend on, so none can go stale.

    Args:
        folder: Made when first needed. Without it, a temporary one serves, and nothing resumes.
        memory_gb: The most gigabytes of audio that a rank holds. It holds as much again of features
            or statistics.
    """

    def __init__(self, folder: str | Path | None = None, memory_gb: float = MEMORY_GB) -> None:
        require(memory_gb >= 0, "memory_gb must not be negative")
        self.folder, self.memory = None if folder is None else Path(folder), memory_gb * 1e9
        self._checkpoints: list[Path] = []
        self._open_jobs = 0

    @cached_property
    def _temporary(self) -> TemporaryDirectory:
        return TemporaryDirectory(prefix="ivtorch-")

    def path(self, key: str) -> Path:
        return (self.folder or Path(self._temporary.name)) / f"{key}{_SUFFIX}"

    def key(self, settings: object, computed: Iterable[Waveform] = ()) -> str:
        """A name for what follows from these settings and these tensors.

        Another kind of CPU rounds the tensors differently, so they count as the same if they are
        close to those that the folder last saw with these settings.
        """
        if self.folder is None:
            return uuid.uuid4().hex
        values = list(computed)
        name = fingerprint([settings, list(map(len, values))])
        signatures = torch.tensor(ranks.shared_map(signature, values), dtype=torch.float64)
        known = self.load(f"{name}-signatures")
        if known is None or not same_signatures(known, signatures):
            self.save(f"{name}-signatures", known := signatures)
        return fingerprint([name, known])

    def save(self, key: str, state: Any) -> None:
        """The first rank keeps the state for all."""
        if self.folder and ranks.rank() == 0:
            write_tensors(self.path(key), state)

    def load(self, key: str) -> Any:
        """The state last saved, or None."""
        if self.folder is None:
            return None
        path = self.path(key)
        return ranks.from_first(lambda: torch.load(path, "cpu") if path.exists() else None)

    def checkpoint(self, key: str) -> Path | None:
        """A place for a `Trainer`'s checkpoint, which lasts until the outermost `job` succeeds."""
        if self.folder is None:
            return None
        self._checkpoints.append(self.path(f"{key}-checkpoint"))
        return self._checkpoints[-1]

    @contextmanager
    def job(self) -> Iterator[None]:
        self._open_jobs += 1
        try:
            yield
        finally:
            self._open_jobs -= 1
        if not self._open_jobs:
            ranks.wait()
            while self._checkpoints:
                self._checkpoints.pop().unlink(missing_ok=True)

    def clear(self) -> None:
        """Remove the files that workspaces write, and the folder if that empties it."""
        ranks.wait()
        if self.folder:
            for path in self.folder.glob("*"):
                if _OWN_FILE.fullmatch(path.name):
                    path.unlink(missing_ok=True)
            with suppress(OSError):
                self.folder.rmdir()


class Store:
    """Holds values in memory up to a share of the workspace's limit, and the rest on its disk."""

    def __init__(self, workspace: Workspace, share: float = 1.0) -> None:
        self.workspace, self._room, self._lock = workspace, share * workspace.memory, Lock()

    def has_room(self, size: int) -> bool:
        """Whether so many bytes more fit in memory. They count as taken from now on."""
        with self._lock:
            self._room -= size
            return self._room >= 0

    def find(self, key: str) -> Callable[[], Any] | None:
        """A function that reads the value, if it lies on disk."""
        return partial(read_tensors, path) if (path := self.workspace.path(key)).exists() else None

    def on_disk[Value](self, key: str, value: Value) -> Callable[[], Value]:
        """A function that reads the value back."""
        if not (path := self.workspace.path(key)).exists():
            write_tensors(path, value)
        return partial(read_tensors, path)
