"""Praat's TextGrids. The long and the short form hold the same strings and numbers in turn."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from ivtorch.data.annotations.cells import split_labels
from ivtorch.data.annotations.marks import Annotations, Mark
from ivtorch.runtime.errors import InputError, require

# As in Praat, all else is comment: names, `[1]`, and the rest of a line after `!`.
_VALUE = re.compile(r'"(?:[^"]|"")*"|!.*|(?<![^\s=])[-+.\d]\S*')
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE](-\d+|\+?\d\d?))?")


class _Values:
    def __init__(self, path: Path, text: str) -> None:
        self.path, self.line = path, 1
        self.rest = self._each(text)

    def _each(self, text: str) -> Iterator[str]:
        position = 0
        for match in _VALUE.finditer(text):
            self.line += text.count("\n", position, position := match.start())
            if not match[0].startswith("!"):
                yield match[0]

    def __str__(self) -> str:
        return f"{self.path}, line {self.line}"

    def _next(self) -> str:
        require(value := next(self.rest, ""), f"{self}: the TextGrid is cut off")
        return value

    def text(self) -> str:
        value = self._next()
        require(value[0] == '"', f"{self}: has {value} where a TextGrid has text in quotes")
        return value[1:-1].replace('""', '"')

    def number(self) -> float:
        value = self._next()
        require(_NUMBER.fullmatch(value), f"{self}: has {value} where a TextGrid has a number")
        return float(value)


def read_textgrid(path: Path) -> Annotations:
    """The intervals and points of all tiers that have text."""
    try:
        # Praat writes UTF-16 with a byte order mark once a label is not ASCII.
        text = path.read_text(json.detect_encoding(path.read_bytes()))
    except UnicodeError:
        raise InputError(f"{path}: is not UTF-8 or UTF-16; have Praat save it as text") from None
    values, marks = _Values(path, text), []
    require(
        text.lstrip().startswith("File type") and values.text() and values.text() == "TextGrid",
        f"{path}: is not a TextGrid in Praat's long or short text form",
    )
    _ = values.number(), values.number()
    for _tier in range(int(values.number()) if "<exists>" in text else 0):
        kind, *_ = values.text(), values.text(), values.number(), values.number()
        require(kind in ("IntervalTier", "TextTier"), f"{values}: {kind!r} is no kind of tier")
        for _item in range(int(values.number())):
            start = values.number()
            end = values.number() if kind == "IntervalTier" else start
            if labels := split_labels(values.text(), values):
                marks.append(Mark(str(values), None, labels).between(start, end))
    require(not next(values.rest, ""), f"{values}: holds more than its tiers' sizes say")
    return Annotations(marks or [Mark(str(path))])
