"""Events as `detect`'s table, and as the files that annotation tools open."""

import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from ivtorch.data.clips import Event
from ivtorch.report.text import Cell, printable, write_rows
from ivtorch.workspace import write_whole

HEADER = ("filename", "onset", "offset", "event_label", "score")
_RAVEN = (
    *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)"),
    *("Low Freq (Hz)", "High Freq (Hz)", "Annotation", "Score"),
)


def event_rows(name: str, events: Iterable[Event]) -> Iterator[Sequence[Cell]]:
    return ((name, round(e.onset, 3), round(e.offset, 3), e.label, e.score) for e in events)


def write_table(path: Path, name: str, events: Iterable[Event]) -> None:
    _write_tsv(path, [HEADER, *event_rows(name, events)])


def write_raven(path: Path, events: Iterable[Event], sample_rate: int) -> None:
    """A selection table. Each selection spans the band that the model hears."""
    rows = (
        (number, "Spectrogram 1", 1, onset, offset, 0, sample_rate // 2, label, score)
        for number, (_, onset, offset, label, score) in enumerate(event_rows("", events), 1)
    )
    _write_tsv(path, [_RAVEN, *rows])


def write_audacity(path: Path, events: Iterable[Event]) -> None:
    """A label track. An empty one says that the recording is background."""
    _write(path, "".join(f"{e.onset:.3f}\t{e.offset:.3f}\t{printable(e.label)}\n" for e in events))


def _write_tsv(path: Path, rows: Iterable[Sequence[Cell]]) -> None:
    write_rows(text := io.StringIO(), rows, "\t")
    _write(path, text.getvalue())


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_whole(path, text.encode(errors="surrogateescape"))
