"""Raven's selection tables."""

import re
from pathlib import Path

from ivtorch.data.annotations.cells import TIME, needed_seconds, split_labels
from ivtorch.data.annotations.marks import Annotations, Mark
from ivtorch.data.tables import Row
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import note

BEGIN, END = "begin_time_(s)", "end_time_(s)"
_OFFSET = "file_offset_(s)"
_LABELS = ("labels", "label", "annotation", "species", "class", "common_name", "species_code")
_RAVENS_OWN = re.compile(r"view|channel|selection|(begin|end)_.*|notes?|comments?|")


def read_selections(path: Path, rows: list[Row], labelled: bool) -> Annotations:
    """Over several files, Begin Time runs on from file to file, and File Offset starts anew."""
    if not rows:
        return Annotations([Mark(str(path))])
    columns = rows[0].cells
    place = "path" if "begin_path" in columns else "file"
    require(
        _OFFSET in columns or len({row[f"begin_{place}"] for row in rows}) == 1,
        f"{path}: covers several recordings; add the measurement File Offset (s) in Raven",
    )
    require(
        _OFFSET not in columns
        or f"begin_{place}" in columns
        or all(abs(_file_start(row)) < 0.01 for row in rows),
        f"{path}: covers several recordings; add the measurement Begin File in Raven",
    )
    label = _label_column(path, rows) if labelled else None
    starts = {row[f"begin_{place}"]: _file_start(row) for row in rows}
    marks = []
    for row in rows:
        audio, last = row.cells.get(f"begin_{place}"), row[f"end_{place}"]
        mark = Mark(str(row), audio, split_labels(row[label], row) if label else ())
        begin, end = (round(needed_seconds(row, x) - _file_start(row), 6) for x in (BEGIN, END))
        runs_on = audio and last and last != audio
        marks.append(mark.between(begin, None if runs_on else end))
        # Without a selection of its own, the next file is not listed, and so is not background.
        if runs_on and last in starts:
            rest = round(needed_seconds(row, END) - starts[last], 6)
            marks.append(mark._replace(audio=last).between(0.0, rest))
    return Annotations(marks)


def _file_start(row: Row) -> float:
    return needed_seconds(row, BEGIN) - needed_seconds(row, _OFFSET) if _OFFSET in row.cells else 0


def _label_column(path: Path, rows: list[Row]) -> str:
    """Users name their annotation columns themselves."""
    filled = [name for name in rows[0].cells if any(row[name] for row in rows)]
    texts = [
        name
        for name in filled
        if not _RAVENS_OWN.fullmatch(name)
        and any(row[name] and not re.fullmatch(TIME, row[name]) for row in rows)
    ]
    known = [name for name in _LABELS if name in filled]
    require(
        known or len(texts) == 1,
        f"{path}: no column is plainly the labels, among {', '.join(map(repr, filled))}; "
        "fill in one that is called Annotation",
    )
    chosen = (known or texts)[0]
    if others := [name for name in texts if name != chosen]:
        note(f"{path}: the labels are those of {chosen!r}, not {', '.join(map(repr, others))}")
    return chosen
