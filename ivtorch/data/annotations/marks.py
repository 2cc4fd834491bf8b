"""What every kind of annotation file is read into."""

from typing import Literal, NamedTuple

from ivtorch.runtime.errors import require

Timing = Literal["auto", "events", "excerpts"]


class Mark(NamedTuple):
    """Labels on a recording, or on a stretch of it in seconds."""

    row: str
    """Where it is listed, for messages."""
    audio: str | None = None
    """The recording as the file names it; None for the one that the file is named after."""
    labels: tuple[str, ...] = ()
    start: float | None = None
    end: float | None = None
    group: str = ""

    @property
    def timed(self) -> bool:
        return self.start is not None or self.end is not None

    def between(self, start: float | None, end: float | None) -> "Mark":
        require((start or 0) >= 0, f"{self.row}: the start, {start}, is before the recording's")
        require(
            end is None or end >= (start or 0),
            f"{self.row}: the end, {end}, is not after the start",
        )
        return self._replace(start=start, end=end)


class Annotations(NamedTuple):
    marks: list[Mark]
    timing: Timing = "events"
    """`auto` where the kind of file leaves open what its times mean."""
    search: bool = True
    """Whether recordings are looked for by name, since the file has no paths that hold here."""
