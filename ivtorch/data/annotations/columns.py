"""Tables with a header: manifests, and those of DCASE, UrbanSound8K and FSD50K."""

import re
from collections.abc import Collection
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from ivtorch.data.annotations.cells import MISSING, TIME, needed_seconds, seconds, split_labels
from ivtorch.data.annotations.marks import Annotations, Mark, Timing
from ivtorch.data.tables import Row, require_utf8, tidy
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import note

# The names of a column in order of preference. Two of the same rank are a mistake.
_PATHS = (
    "path",
    "filename file_name file filepath file_path",
    "slice_file_name fname audio audiofilename audio_file audio_filename audio_path audio_filepath",
)
_LABELS = (
    "labels event_labels",
    "label event_label class category",
    "annotation species scene_label",
    "text",
)
_GROUPS = ("group", "source")

_TIME_COLUMN = re.compile(
    r"(?P<cut>(clip|excerpt)_?)?(event_|time_|t_?)?"
    r"(?P<word>start|begin|onset|(?<=t)min|xmin|end|stop|offset|(?<=t)max|xmax|duration|dur)"
    r"(_?time)?_?[(\[]?(?P<unit>s|secs?|seconds|ms|msec)?[)\]]?"
)
_STARTS, _DURATIONS = ("start", "begin", "onset", "min", "xmin"), ("duration", "dur")
_EDGE_WORD = re.compile(
    r"(?<![a-z])(start|begin|onset|end|stop|offset)(time|sample|frame|sec|ms|pos)?s?(?![a-z])"
    r"|^(time_?)?(from|to|until)(_?(time|s|sec|ms))?$|^t_?[012]$"
)
_TIME_WORD = re.compile(r"time|sec|pos|sample|frame|(?<![a-z])(t|s|ms|at|min)(?![a-z])")
ACCEPTED = (
    f"a column for the recording ({', '.join(' '.join(_PATHS).split()[:8])}), "
    "or with two for times (onset and offset, start and end, or the like)"
)


class _Times(NamedTuple):
    """The names of the time columns; empty for one that is not there."""

    start: str = ""
    end: str = ""
    duration: str = ""

    @property
    def timing(self) -> Timing:
        """Annotation tools' words mean events. `start` and `end` are used for both."""
        name = self.start or self.end
        if name.startswith(("clip", "excerpt")):
            return "excerpts"
        return "events" if re.search("event|onset|begin|min|starttime", name) else "auto"

    def of(self, row: Row) -> tuple[float | None, float | None]:
        if all(seconds(row, name) is None for name in (self.start, self.end) if name):
            return None, None
        start, end, duration = (
            needed_seconds(row, name) / (1000 if re.search(r"ms(ec)?\W?$", name) else 1)
            if name
            else None
            for name in self
        )
        return start, end if duration is None else round((start or 0) + duration, 9)


def _time_columns(names: Collection[str]) -> tuple[list[str], ...]:
    """Those for starts, ends and durations."""
    words = {name: match["word"] for name in names if (match := _TIME_COLUMN.fullmatch(name))}
    starts = [name for name, word in words.items() if word in _STARTS]
    durations = [name for name, word in words.items() if word in _DURATIONS]
    ends = [name for name in words if name not in starts + durations]
    if durations and not starts and [words[name] for name in ends] == ["offset"]:
        # As in librosa and NeMo, this offset is where the audio starts.
        return ends, [], durations
    return starts, ends, durations


def has_times(names: list[str]) -> bool:
    starts, ends, durations = _time_columns(names)
    return bool(starts and ends + durations)


def is_header(names: list[str]) -> bool:
    return has_times(names) or not set(names).isdisjoint(" ".join(_PATHS).split())


def _only(path: Path, names: list[str], purpose: str) -> str:
    require(len(names) < 2, f"{path}: has more than one column for {purpose}: {', '.join(names)}")
    return "".join(names)


def _column(path: Path, names: Collection[str], ranks: tuple[str, ...]) -> str:
    found = ([name for name in names if name in rank.split()] for rank in ranks)
    return _only(path, next(filter(None, found), []), ranks[0].split()[0])


def read_columns(path: Path, names: list[str], rows: list[Row], labelled: bool) -> Annotations:
    audio, label, group = (_column(path, names, ranks) for ranks in (_PATHS, _LABELS, _GROUPS))
    if not rows:
        require(not audio, f"{path}: has no rows under its header")
        return Annotations([Mark(str(path))])
    # DCASE's few-shot tables have a column for each class.
    classes = (
        [] if label else [x for x in names if {row[x] for row in rows} <= {"POS", "NEG", "UNK"}]
    )
    require(
        not labelled or label or classes,
        f"{path}: has no labels column, only {', '.join(map(repr, names))}; "
        f"call it one of {', '.join(' '.join(_LABELS).split())}",
    )
    if audio == "slice_file_name":
        # UrbanSound8K's times say where each file lay in its source.
        times, group = _Times(), group or _column(path, names, ("fsid fs_id",))
    else:
        times = _times(path, names)
        unused = [x for x in names if x not in (audio, label, group, *times, "score", "")]
        _check_unused(path, rows, unused, audio, times)
    marks = []
    for row in rows:
        start, end = times.of(row)
        require_utf8(row[group] if group else "", row)
        cell = row[label] if label else ";".join(x for x in classes if row[x] == "POS")
        # R writes NA into every cell of a recording without events.
        if start is None and times.start and row[times.start] == cell and cell.lower() in MISSING:
            cell = ""
        cell = cell.replace(",", ";") if label == "event_labels" and "[" not in cell else cell
        labels = split_labels(cell, row, labelled and label == "labels")
        source = tidy(row[group]) if group else ""
        marks.append(
            Mark(str(row), row[audio] if audio else None, labels, group=source).between(start, end)
        )
    timing = "events" if times.timing == "auto" and not audio else times.timing
    return Annotations(marks, timing, search=audio in ("slice_file_name", "fname"))


def _times(path: Path, names: list[str]) -> _Times:
    kinds = zip(_time_columns(names), _Times._fields, strict=True)
    start, end, duration = (_only(path, found, purpose) for found, purpose in kinds)
    # Without a start, a duration is the whole file's.
    return _Times(start, end, duration if start and not end else "")


def _check_unused(
    path: Path, rows: list[Row], unused: list[str], audio: str, times: _Times
) -> None:
    """Refuse numbers that seem to be the times that the table lacks, and name all others."""
    filled = {x: [row[x] for row in rows if row[x].lower() not in ("", *MISSING)] for x in unused}
    numeric = [
        name
        for name, cells in filled.items()
        if 2 * sum(bool(re.fullmatch(rf"{TIME} ?(m?s|sec)?", x)) for x in cells) > len(cells)
    ]
    if not (times.start and (times.end or times.duration)):
        suspects = (
            numeric if any(times) else [x for x in unused if _EDGE_WORD.search(x) and filled[x]]
        )
        # What changes from row to row of one recording may be a place in it.
        files = len({row[audio] for row in rows})
        varying = [x for x in numeric if len({(row[audio], row[x]) for row in rows}) > files]
        suspects = suspects or [x for x in varying if _TIME_WORD.search(x)]
        suspects = suspects or [
            x for pair in combinations(varying, 2) if _ordered(rows, *pair) for x in pair
        ]
        require(
            not suspects,
            f"{path}: {', '.join(map(repr, dict.fromkeys(suspects)))} may hold times: give them in "
            "seconds as onset and offset, or as clip_start and clip_end; else drop the column",
        )
    if numeric:
        note(f"{path}: these columns of numbers are not used: {', '.join(map(repr, numeric))}")


def _ordered(rows: list[Row], first: str, second: str) -> bool:
    def value(cell: str) -> list[float]:
        return [float(x) for x in re.findall(r"\d+\.?\d*", cell.replace(",", "."))]

    return all(value(row[first]) <= value(row[second]) for row in rows)
