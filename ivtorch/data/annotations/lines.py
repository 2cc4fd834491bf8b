"""Files with an event a line and no header: Audacity's label tracks, RTTM and TUT's tables."""

import io
import re
from collections.abc import Iterator
from pathlib import Path

from ivtorch.data.annotations.cells import TIME, needed_seconds, split_labels, tidy_labels
from ivtorch.data.annotations.marks import Annotations, Mark
from ivtorch.data.tables import Row, require_utf8
from ivtorch.runtime.errors import require

LABEL_TRACK = re.compile(rf"\s*{TIME}[ \t]+{TIME}(?!\S)")
TRACK_LINE = re.compile(rf"^{TIME}\t{TIME}(?!\S)", re.MULTILINE)
TUT = re.compile(r"\s*[^\t\r\n,;]+\.(wav|flac|ogg|mp3)(\t|[\r\n][^\r\n]+\t)", re.IGNORECASE)
# The field that names each kind of sound, and the kinds of line that mark none.
_RTTM_LABELS = {"SPEAKER": 7, "NON-SPEECH": 6, "NON-LEX": 6}
_RTTM_OTHERS = {"SPKR-INFO", "SEGMENT", "LEXEME", "FILLER", "EDIT", "IP", "SU", "CB", "A/P"}


def _lines(text: str) -> Iterator[tuple[int, str]]:
    lines = enumerate(io.StringIO(text, newline=None), 1)
    return ((number, line.strip()) for number, line in lines if line.strip())


def _event(path: Path, number: int, cells: list[str], audio: str | None = None) -> Mark:
    """From a start, an end and any label."""
    row = Row(path, number, dict(zip(("start", "end", "label"), cells, strict=False)), "\t")
    times = needed_seconds(row, "start"), needed_seconds(row, "end")
    return Mark(str(row), audio, split_labels(row["label"], row)).between(*times)


def read_label_track(path: Path, text: str) -> Annotations:
    """A line that begins with a backslash holds the frequencies of the label above it."""
    marks = []
    for number, line in _lines(text):
        if not line.startswith("\\"):
            cells = re.split(r" *\t *| +", line, maxsplit=2)
            # Some programs add a score.
            cells[2:] = [re.sub(rf"\t{TIME}$", "", label) for label in cells[2:]]
            require("\t" not in cells[-1], f"{path}, line {number}: has a tab in its label")
            marks.append(_event(path, number, cells))
    return Annotations(marks or [Mark(str(path))])


def read_rttm(path: Path, text: str) -> Annotations:
    require_utf8(text, path)
    marks = []
    for number, line in _lines(text):
        fields = line.split()
        if line.startswith(";;") or fields[0] in _RTTM_OTHERS:
            continue
        row = Row(path, number, dict(zip(("onset", "duration"), fields[3:], strict=False)), " ")
        require(
            fields[0] in _RTTM_LABELS
            and 8 <= len(fields) <= 10
            and all(re.fullmatch(f"<NA>|{TIME}", field) for field in fields[8:]),
            f"{row}: is not `SPEAKER file 1 onset duration <NA> <NA> label <NA> <NA>`, "
            "with no space inside a field",
        )
        labels = tidy_labels([fields[_RTTM_LABELS[fields[0]]].replace("<NA>", "")])
        onset = needed_seconds(row, "onset")
        end = round(onset + needed_seconds(row, "duration"), 9)
        marks.append(Mark(str(row), fields[1], labels, onset, end))
    return Annotations(marks or [Mark(str(path))])


def read_tut(path: Path, text: str) -> Annotations:
    """`file [scene] onset offset label …`; or, if no line has times, `file scene …`."""
    lines = [(number, re.split(r" *\t *", line)) for number, line in _lines(text)]
    firsts = [
        next((n for n, cell in enumerate(cells[1:3], 1) if re.fullmatch(TIME, cell)), 0)
        for _, cells in lines
    ]
    # One number after the name is a class's, not a time.
    timed = any(first and cells[2:] for first, (_, cells) in zip(firsts, lines, strict=True))
    marks = []
    for first, (number, cells) in zip(firsts, lines, strict=True):
        row = f"{path}, line {number}"
        if timed and first:
            marks.append(_event(path, number, cells[first:], cells[0]))
        else:
            require(len(cells) <= 3 - timed, f"{row}: has no onset and offset in seconds")
            labels = () if timed else split_labels("".join(cells[1:2]), row)
            marks.append(Mark(row, cells[0], labels))
    return Annotations(marks)
