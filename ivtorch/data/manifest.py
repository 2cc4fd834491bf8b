"""Manifests: which audio has which labels. DCASE's weak and strong tables are manifests too."""

import re
from pathlib import Path
from typing import Literal, NamedTuple

from ivtorch.data.folders import class_files
from ivtorch.data.tables import Row, distinct_labels, read_table, tidy
from ivtorch.runtime.errors import require

Timing = Literal["auto", "events", "excerpts"]

SEGMENT_SECONDS = 5.0
BACKGROUND_FOLDER = "_background"
SUFFIXES = (".csv", ".tsv", ".txt")

_ALIASES = {
    **dict.fromkeys(("filename", "file_name", "file", "filepath", "file_path"), "path"),
    **dict.fromkeys(("label", "event_label", "class", "category"), "labels"),
    **dict.fromkeys(("start_time", "start_seconds", "start_(s)"), "start"),
    **dict.fromkeys(("end_time", "end_seconds", "end_(s)", "stop"), "end"),
    "source": "group",
}
_TIMES = ("start", "end", "onset", "offset")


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

    @property
    def timed(self) -> bool:
        return self.start is not None or self.end is not None

    @property
    def title(self) -> str:
        """The name, with a stretch as a media fragment: `a.wav#t=5,10`."""
        end = "" if self.end is None else f",{self.end:.10g}"
        return f"{self.name}#t={self.start or 0:.10g}{end}" if self.timed else self.name


class Manifest(NamedTuple):
    entries: list[Entry]

    def by_file(self) -> dict[Path, list[Entry]]:
        """The entries of each file, however its path is spelled."""
        files: dict[Path, list[Entry]] = {}
        for entry in self.entries:
            files.setdefault(entry.path.resolve(), []).append(entry)
        return files


def list_labelled(data: Path, root: Path | None = None, timing: Timing = "auto") -> Manifest:
    """The contents of a folder of class folders, or of a manifest."""
    require(data.exists(), f"{data}: no such folder or manifest")
    if data.is_dir():
        return Manifest(
            [
                background(path, source)
                if label == BACKGROUND_FOLDER
                else Entry(str(path), path, (label,), group=source)
                for path, label, source in class_files(data)
            ]
        )
    manifest = read_manifest(data, root, timing, labelled=True)
    labels = distinct_labels(label for entry in manifest.entries for label in entry.labels)
    for label in labels:
        parts = {tidy(part) for part in re.split("[,|]", label)}
        require(
            len(parts) == 1 or not parts & set(labels),
            f"{data}: {label!r} looks like several labels; join labels with ';'",
        )
    return manifest


def background(path: Path, source: str) -> Entry:
    """A file that is its own source gets no group, so that a long one can be validated in parts."""
    return Entry(str(path), path, group="" if source == path.stem else source)


def read_manifest(
    table: Path, root: Path | None = None, timing: Timing = "auto", labelled: bool = False
) -> Manifest:
    """Paths are absolute, or relative to `root`, which by default is the table's folder."""
    rows = read_table(table, ["path"], _ALIASES)
    columns = rows[0].cells.keys()
    require(
        not labelled or columns & {"labels", "event_labels"},
        f"{table}: has no labels column, only {', '.join(map(repr, columns))}",
    )
    for column in columns:
        require(
            column in _TIMES or not re.match(rf"({'|'.join(_TIMES)})(?![a-z])", column),
            f"{table}: if the column {column!r} holds seconds, call it start or end; else drop it",
        )
    entries = [_entry(row, root) for row in rows]
    timed = [entry for entry in entries if entry.timed]
    if timing == "auto":
        lists_background = any(not entry.labels for entry in timed)
        brief = any(e.end and e.end - (e.start or 0) < SEGMENT_SECONDS - 0.01 for e in timed)
        timing = "events" if "onset" in columns or (brief and not lists_background) else "excerpts"
    return Manifest([e._replace(event=e.timed and timing == "events") for e in entries])


def _entry(row: Row, root: Path | None) -> Entry:
    names = [*row["labels"].split(";"), *row["event_labels"].split(",")]
    labels = tuple(dict.fromkeys(filter(None, map(tidy, names))))
    start, end = map(row.number, _TIMES[2:] if "onset" in row.cells else _TIMES[:2])
    require(end is None or end > (start or 0), f"{row}: the end, {end}, is not after the start")
    return Entry(
        row["path"], row.path("path", root), labels, start, end, tidy(row["group"]), str(row)
    )
