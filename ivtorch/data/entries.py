"""One item of a list of audio."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ivtorch.data.audio import InMemory
from ivtorch.data.frames import NUMPY_SUFFIX, Frames, frames_in
from ivtorch.runtime.errors import InputError


class Entry(NamedTuple):
    """A file, or a stretch of it in seconds, and its labels."""

    name: str
    """The path as the user wrote it."""
    path: Path
    labels: tuple[str, ...] = ()
    start: float | None = None
    end: float | None = None
    group: str = ""
    row: str = ""
    """Where it is listed, for messages."""
    event: bool = False
    """Whether its times mark an event in a recording that is otherwise background."""
    samples: InMemory | Frames | None = None
    """Audio in memory, or frames. The path may then be only a name."""
    key: str = ""
    """Its id in Kaldi's lists."""
    archive: Path | None = None
    """The file that holds it, if its path names a place in one."""

    @property
    def audio(self) -> Path | InMemory | Frames:
        """What to read."""
        if self.samples is None and self.path.suffix.lower() == NUMPY_SUFFIX:
            return frames_in(self.path)
        return self.samples or self.path

    def for_frames(self, dim: int) -> "Entry":
        """As a model reads it that takes frames of so many values, or audio if that is 0."""
        if not dim:
            return self
        if not isinstance(frames := self.audio, Frames):
            raise InputError(
                f"{self.title}: is not a .npy file or in a Kaldi archive, and the model takes "
                "precomputed frames, not audio"
            )
        return self._replace(samples=replace(frames, dim=dim))

    @property
    def timed(self) -> bool:
        return self.start is not None or self.end is not None

    @property
    def fragment(self) -> str:
        """Its stretch, if it has one, as a media fragment: `#t=5,10`."""
        end = "" if self.end is None else f",{self.end:.10g}"
        return f"#t={self.start or 0:.10g}{end}" * self.timed

    @property
    def title(self) -> str:
        """Its id, or else its name and stretch: `a.wav#t=5,10`."""
        return self.key or self.name + self.fragment
