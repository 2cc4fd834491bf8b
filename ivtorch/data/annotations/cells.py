"""Times and labels, as people and programs write them into a cell."""

import ast
import json
import re
from collections.abc import Iterable

from ivtorch.data.tables import Row, require_utf8, tidy
from ivtorch.runtime.errors import InputError, require

TIME = r"[-+]?[.,]?\d[\d.,:]*(?:[eE][-+]?\d+)?"
"""What looks like a time. `seconds` says whether it is one."""
MISSING = ("na", "nan", "n/a", "<na>", "null")
_CLOCK = re.compile(r"(?:(\d+):(?=[0-5]?\d:))?(\d+):([0-5]\d(?:[.,]\d+)?)")
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|\d++"""
# JSON, and the lists that Python, NumPy and R print.
_LIST = re.compile(rf"(?:\[|c?[({{](?=\s*['\"]))(?:\s*+(?:{_ITEM})\s*+,?)*\s*[\])}}]")


def seconds(row: Row, column: str) -> float | None:
    """From a plain number, `m:ss` or `h:mm:ss`; None if the cell is empty or `NA`."""
    if row[column].lower() in MISSING:
        return None
    if clock := _CLOCK.fullmatch(row[column]):
        hours, minutes, rest = clock.groups("0")
        return 3600 * int(hours) + 60 * int(minutes) + float(rest.replace(",", "."))
    return row.number(column)


def needed_seconds(row: Row, column: str) -> float:
    if (value := seconds(row, column)) is None:
        raise InputError(f"{row}: has no {column}; give a row both of its times")
    return value


def split_labels(cell: str, place: object, several: bool = False) -> tuple[str, ...]:
    """The labels of a list, or those between semicolons, or else between bare commas.

    A comma and a space may be part of one label, as in `Chirp, tweet`. So it is refused in a
    column that is meant for `several`, and kept elsewhere.
    """
    require_utf8(cell := cell.strip(), place)
    if _LIST.fullmatch(cell):
        try:
            return tidy_labels(map(_unquoted, re.findall(_ITEM, cell)))
        except (ValueError, SyntaxError):
            raise InputError(f"{place}: the list {cell!r} has a stray backslash") from None
    if ";" in cell:
        return tidy_labels(cell.split(";"))
    require(
        not re.match(r"""[\[{]\s*["'{]|[\[{(][^\])}]*,.*[\])}]$""", cell),
        f"{place}: {cell[:80]!r} is not a list of quoted labels; join labels with ';'",
    )
    spaced = re.search(r",\s", cell)
    require(
        not (spaced and several),
        f"{place}: {cell!r} may be one label or several; join labels with ';', "
        "or put a ';' after a single label that holds a comma",
    )
    return tidy_labels([cell] if spaced else cell.split(","))


def _unquoted(item: str) -> str:
    return (
        json.loads(item) if item[0] == '"' else ast.literal_eval(item) if item[0] == "'" else item
    )


def tidy_labels(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(tidy, names))))
