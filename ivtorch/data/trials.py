"""Trial lists: pairs of recordings, and whether one speaker is in both."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ivtorch.data.tables import read_text, require_utf8, tidy
from ivtorch.runtime.errors import InputError, require

_ANSWERS = {
    **dict.fromkeys(("target", "tgt", "true", "yes", "same", "1"), True),
    **dict.fromkeys(("nontarget", "non-target", "non_target", "imp", "impostor"), False),
    **dict.fromkeys(("false", "no", "different", "0"), False),
}
_ZERO_DECIMALS = re.compile(r"(?<=^[01])([.,]0*)?(e[-+]?0+)?$")
# A spreadsheet's error in the first cell is no remark.
_REMARK = re.compile(r"\s*#(?!(DIV/0|NULL|NUM|REF|VALUE)!|N/A|NAME\?)")
_COLUMNS = (
    {"enrol", "enroll", "enrolment", "enrollment", "model", "modelid", "utt1", "file1", "path1"},
    {"test", "segment", "segmentid", "utt2", "file2", "path2"},
    {"label", "target", "targettype", "key", "same"},
)
_FORMS = "`enrol test target|nontarget`, `1|0 enrol test` or `enrol test`"
_DELIMITERS = "\t;,| "
_LINES_TRIED = 100

Places = tuple[int, ...]
"""The columns of the enrolment, of the test and, if there is one, of the answer."""
_KALDI, _VOXCELEB, _UNKEYED = (0, 1, 2), (1, 2, 0), (0, 1)


class Trial(NamedTuple):
    enrol: str
    test: str
    target: bool | None = None
    """Whether one speaker is in both; None if the list does not say."""


Trials = str | Path | Iterable[Sequence[Any]]
"""A file, or `(enrol, test)` or `(enrol, test, target)` for each trial."""


def list_trials(trials: Trials) -> list[Trial]:
    """In their order, repeats included."""
    if isinstance(trials, str | Path):
        return _read(Path(trials))
    rows = [(f"trials[{n}]", [str(cell) for cell in row]) for n, row in enumerate(trials)]
    require(rows, "there are no trials")
    return _parsed([(place, x[:2] if x[2:] == ["None"] else x) for place, x in rows])


def has_both_kinds(trials: Iterable[Trial]) -> bool:
    return {trial.target for trial in trials} == {True, False}


def numbered(trials: Iterable[Trial], names: Iterable[str]) -> Tensor:
    """`(N, 2)`: where each trial's enrolment and test stand among the names."""
    number = {name: place for place, name in enumerate(names)}
    return torch.tensor([[number[trial.enrol], number[trial.test]] for trial in trials])


def trial_speakers(trials: Sequence[Trial]) -> list[tuple[str, str]]:
    """A name for the speaker of each side. Recordings that target trials link share a speaker."""
    links: dict[str, str] = {}

    def speaker(name: str) -> str:
        while (link := links.setdefault(name, name)) != name:
            links[name] = name = links[link]
        return name

    for trial in trials:
        if trial.target:
            links[speaker(trial.enrol)] = speaker(trial.test)
    return [(speaker(trial.enrol), speaker(trial.test)) for trial in trials]


def _read(path: Path) -> list[Trial]:
    require_utf8(text := read_text(path), path)
    lines = [
        (f"{path}, line {number}", line.rstrip())
        for number, line in enumerate(io.StringIO(text, newline=None), 1)
        if line.strip(_DELIMITERS + '"\n\x1a\xa0') and not _REMARK.match(line)
    ]
    require(lines, f"{path}: has no trials; each line should be {_FORMS}")

    def evidence(delimiter: str) -> tuple[int, int]:
        """Names may hold spaces or commas, so the answers show where the cells part."""
        rows = [_cells(line, delimiter) for _, line in lines[:_LINES_TRIED]]
        keyed = sum(len(row) > 2 and any(_answer(x) is not None for x in row) for row in rows)
        return keyed, sum(len(row) > 1 for row in rows)

    delimiter = max(_DELIMITERS, key=evidence)
    rows = [(place, _cells(line, delimiter)) for place, line in lines]
    for number, (place, cells) in enumerate(rows[:_LINES_TRIED], 1):
        if places := _named_places(cells):
            require(rows[number:], f"{place}: is a header with no trials under it")
            return _trials(rows[number:], places, len(cells))
    return _parsed(rows)


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter == " ":
        line = " ".join(line.split())
    reader = csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
    cells = [cell.strip() for cell in next(reader)]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _answer(cell: str) -> bool | None:
    return _ANSWERS.get(_ZERO_DECIMALS.sub("", cell.lower()))


def _named_places(cells: list[str]) -> Places | None:
    """What a header line says."""
    names = ["".join(filter(str.isalnum, cell.lower())) for cell in cells]
    enrol, test, answer = ([n for n, x in enumerate(names) if x in known] for known in _COLUMNS)
    unexplained = not answer and len(names) > 2
    return (enrol[0], test[0], *answer[:1]) if enrol and test and not unexplained else None


def _parsed(rows: list[tuple[str, list[str]]]) -> list[Trial]:
    """Of rows without a header, in the form that most of them have."""
    triples = [cells for _, cells in rows if len(cells) == 3]
    first, last = (sum(_answer(x[n]) is not None for x in triples) for n in (0, 2))
    if not first and not last and len(triples) < len(rows) / 2:
        return _trials(rows, _UNKEYED, 2)
    require(
        first != len(rows) or last != first or not triples[0][2][0].isdigit(),
        f"{rows[0][0]}: the answer may be the first cell or the last; add a header line such as "
        "`label enrol test`",
    )
    return _trials(rows, _VOXCELEB if first > last else _KALDI, 3)


def _trials(rows: list[tuple[str, list[str]]], places: Places, width: int) -> list[Trial]:
    trials, seen = [], dict[tuple[str, str], tuple[bool | None, str]]()
    for place, cells in rows:
        if not max(places) < len(cells) <= width or not all(cells[n] for n in places):
            raise InputError(
                f"{place}: {' '.join(cells)[:120]!r} is not a trial of {width} cells. All need "
                f"one form: {_FORMS}. Put a name with spaces in quotes, and # before a remark"
            )
        enrol, test, *answer = (cells[n] for n in places)
        target = _answer(answer[0]) if answer else None
        if answer and target is None:
            raise InputError(f"{place}: {answer[0]!r} is not target, nontarget, 1 or 0")
        trials.append(trial := Trial(tidy(enrol), tidy(test), target))
        earlier, where = seen.setdefault(trial[:2], (target, place))
        require(earlier == target, f"{place}: gives the trial of {where} the opposite answer")
    return trials
