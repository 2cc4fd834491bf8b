"""NIST's tables of MED trials, read by column name. Identifiers stay text."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ivtorch.data.tables import Row, read_table
from ivtorch.runtime.errors import require
from ivtorch.runtime.ranks import first_only
from ivtorch.workspace import write_whole


class Trial(NamedTuple):
    name: str
    clip: str
    event: str


def read_keyed(path: Path, key: str, *columns: str) -> dict[str, Row]:
    """The rows by their identifier, which must be there, and only once."""
    rows: dict[str, Row] = {}
    for row in read_table(path, [key, *columns]):
        require(row[key], f"{row}: the {key} is empty")
        require(rows.setdefault(row[key], row) is row, f"{row}: {row[key]!r} is listed twice")
    return rows


def read_trials(path: Path) -> list[Trial]:
    """A TrialIndex."""
    rows = read_keyed(path, "trialid", "clipid", "eventid")
    for row in rows.values():
        require(row["clipid"] and row["eventid"], f"{row}: the clipid or eventid is empty")
    return [Trial(name, row["clipid"], row["eventid"]) for name, row in rows.items()]


def _rows_for(names: Iterable[str], path: Path, key: str, column: str) -> list[Row]:
    rows, names = read_keyed(path, key, column), list(names)
    missing = [name for name in names if name not in rows]
    require(not missing, f"{path}: has no row for {len(missing)} {key}s, such as {missing[:3]}")
    return [rows[name] for name in names]


def read_reference(path: Path, trials: Sequence[Trial]) -> list[bool]:
    """From a Ref, whether each trial is a target."""
    rows = _rows_for((trial.name for trial in trials), path, "trialid", "targ")
    for row in rows:
        require(row["targ"].lower() in ("y", "n"), f"{row}: Targ {row['targ']!r} is not y or n")
    return [row["targ"].lower() == "y" for row in rows]


def read_detections(path: Path, trials: Sequence[Trial]) -> list[float]:
    """Each trial's score."""
    rows = _rows_for((trial.name for trial in trials), path, "trialid", "score")
    return [_fraction(row, "score") for row in rows]


def read_thresholds(path: Path, events: Sequence[str]) -> dict[str, float]:
    rows = _rows_for(events, path, "eventid", "detectionthreshold")
    return {row["eventid"]: _fraction(row, "detectionthreshold") for row in rows}


def _fraction(row: Row, column: str) -> float:
    number = row.number(column)
    require(number is not None and number <= 1, f"{row}: {column} {row[column]!r} is not 0 to 1")
    return number or 0.0


@first_only
def write_table(path: Path, header: str, rows: Iterable[Iterable[object]]) -> None:
    """Every value quoted, as NIST does. `header` is the column names, with spaces between."""
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_ALL, lineterminator="\n")
    writer.writerows([header.split(), *rows])
    write_whole(path, text.getvalue().encode())


def write_detections(path: Path, trials: Sequence[Trial], scores: Iterable[float]) -> None:
    write_table(path, "TrialID Score", zip((trial.name for trial in trials), scores, strict=True))


def write_thresholds(
    path: Path, thresholds: Mapping[str, float], detection_hours: float, training_hours: float
) -> None:
    """The events share their work, so each is charged an equal part of the hours."""
    hours = [f"{total / len(thresholds):.6f}" for total in (detection_hours, training_hours)]
    rows = ([event, threshold, *hours] for event, threshold in thresholds.items())
    write_table(path, "EventID DetectionThreshold DetectionTPT EAGTPT", rows)
