"""Label Studio's exports: JSON, JSON-MIN, CSV and TSV."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ivtorch.data.annotations.cells import split_labels, tidy_labels
from ivtorch.data.annotations.marks import Annotations, Mark
from ivtorch.data.tables import Row, require_utf8
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import note

_AUDIO = ("audio", "audio_url", "url", "video", "path", "file", "filename")
_LABELS = ("labels", "label", "choice")
_BOOKKEEPING = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", ""}
_REGIONS = re.compile(r"""\[\s*\{.*["']start["']""", re.DOTALL)


def is_export(rows: list[Row]) -> bool:
    return any(
        row.cells.keys() >= {"annotation_id", "lead_time"}
        or any(map(_REGIONS.match, row.cells.values()))
        for row in rows
    )


def read_json(path: Path, text: str) -> Annotations:
    require_utf8(text, path)
    tasks = _parsed(text, path)
    tasks = tasks if isinstance(tasks, list) else [tasks]
    return _read(path, {f"{path}, task {n}": task for n, task in enumerate(tasks, 1)})


def read_export(path: Path, rows: list[Row]) -> Annotations:
    require(rows[0].cells.keys() - {*_BOOKKEEPING, *_AUDIO}, f"{path}: has no labels column")
    tasks = {
        str(row): {
            name: _parsed(cell, row) if re.match(r'\[\s*\{|\{\s*"', cell) else cell
            for name, cell in row.cells.items()
        }
        for row in rows
    }
    return _read(path, tasks)


def _parsed(text: str, place: object) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise InputError(f"{place}: is not valid JSON ({error})") from None


def _read(path: Path, tasks: dict[str, Any]) -> Annotations:
    marks: list[Mark] = []
    for place, task in tasks.items():
        try:
            marks += _marks(place, task)
        except (TypeError, KeyError, AttributeError) as error:
            raise InputError(
                f"{place}: is not a task as Label Studio exports it ({error!r})"
            ) from None
    require(marks, f"{path}: has no task with an annotation")
    choices = [mark for mark in marks if mark.labels and not mark.timed]
    if choices and any(mark.timed for mark in marks):
        note(f"Regions are used, and not labels of whole recordings, as in {choices[0].row}")
        marks = [mark for mark in marks if mark.timed or not mark.labels]
    return Annotations(marks)


def _marks(place: str, task: dict[str, Any]) -> Iterator[Mark]:
    """An annotation without regions is background. A task that nobody finished is left out."""
    data = task.get("data", task)
    names = [data[key] for key in _AUDIO if key in data]
    require(names, f"{place}: names no recording as {', '.join(_AUDIO)}")
    whole = Mark(place, _file_name(names[0]))
    if "annotations" in task:
        finished = [x for x in task["annotations"] if not x.get("was_cancelled")]
        chosen = [x for x in finished if x.get("ground_truth")] or finished
        answers = [[result.get("value", {}) for result in x["result"]] for x in chosen]
    else:
        answers = [_flat_values(place, task)] if task.get("annotation_id", True) else []
    for values in answers:
        marks = [_mark(whole, value) for value in values]
        # A region's text or rating is a value of its own, with the region's times.
        named = {(mark.start, mark.end) for mark in marks if mark.labels}
        yield from [m for m in marks if m.labels or (m.start, m.end) not in named] or [whole]


def _flat_values(place: str, task: Mapping[str, Any]) -> list[Any]:
    """In the flat exports, a column has the name that the project gave its control."""
    answers = {k: x for k, x in task.items() if k not in _BOOKKEEPING and k not in _AUDIO}
    lists = [x for x in answers.values() if isinstance(x, list)]
    if regions := [value for x in lists for value in x if isinstance(value, dict)]:
        return regions
    names = [name for name in _LABELS if name in answers] or [k for k, x in answers.items() if x]
    require(len(names) < 2, f"{place}: call one of {', '.join(map(repr, names))} 'label'")
    return [
        x if isinstance(x, dict) else {"choices": x if x in lists else split_labels(x, place)}
        for x in (answers[name] for name in names)
        if x
    ]


def _mark(whole: Mark, value: Mapping[str, Any]) -> Mark:
    if "start" not in value and "end" not in value:
        return whole._replace(labels=tidy_labels(value.get("choices", value.get("labels", ()))))
    times = value["start"], value["end"]
    require(
        all(type(x) in (int, float) and abs(x) < 1e9 for x in times),
        f"{whole.row}: a region's start and end, {times}, are not seconds",
    )
    labels = value.get("labels", [])
    labels = [labels] if isinstance(labels, str) else labels
    return whole._replace(labels=tidy_labels(labels)).between(*times)


def _file_name(address: str) -> str:
    """The part of an address that names the file. Nothing is fetched."""
    if not re.match(r"/data/(upload|local-files)/|\w\w+://", address):
        return address
    path = address.partition("local-files/?d=")[2] or address.partition("?")[0]
    return unquote(path.split("://")[-1])
