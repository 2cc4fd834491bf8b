"""Tables as people and spreadsheets save them. Every cell stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ivtorch.runtime.errors import InputError, require

_DELIMITERS = ",\t;|"
_TITLE_ROWS = 20
# What `write_rows` puts before text that a spreadsheet would run.
_GUARD = re.compile(r"^'(?=[-=+@\t\r])")


@dataclass(frozen=True)
class Row:
    """The cells of one line by column name, and where they stand, for messages."""

    table: Path
    line: int
    cells: Mapping[str, str]
    delimiter: str

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column, "")

    def __str__(self) -> str:
        return f"{self.table}, line {self.line}"

    def path(self, column: str, root: Path | None = None) -> Path:
        """The cell as a path: absolute, or relative to `root`, or else to the table."""
        require(self[column], f"{self}: the {column} is empty")
        return (root or self.table.parent) / self[column].replace("\\", "/")

    def number(self, column: str) -> float | None:
        """The cell as a number from zero up, with a decimal point or comma; None if empty."""
        if not (text := self[column]):
            return None
        require(
            re.fullmatch(r"\+?(\d+[.,]?\d*|[.,]\d+)([eE](-\d+|\+?\d\d?))?", text),
            f"{self}: {column} {text!r} is not a plain number from zero up, such as 12.5",
        )
        # Only where cells are parted by semicolons is a comma sure to be a decimal one.
        require(
            self.delimiter == ";" or not re.fullmatch(r"[1-9]\d{0,2},\d{3}", text),
            f"{self}: {column} {text!r} may be thousands or decimals; write it without a comma",
        )
        return float(text.replace(",", "."))


class Header(NamedTuple):
    line: int
    delimiter: str
    columns: list[str]
    """In lower case, with `_` for spaces."""


def read_table(
    path: Path, required: Collection[str], aliases: Mapping[str, str] | None = None
) -> list[Row]:
    """The rows under the first line that names all `required` columns.

    Column names are taken in lower case with `_` for spaces, and then renamed by `aliases`.
    """

    def renamed(names: list[str]) -> list[str]:
        # A column's own name wins over another column's alias.
        usable = {alias: name for alias, name in (aliases or {}).items() if name not in names}
        return [usable.get(name, name) for name in names]

    require_utf8(text := read_text(path), path)
    header = find_header(text, lambda names: set(required) <= set(renamed(names)))
    if header is None:
        raise no_header(path, text, f"the columns {', '.join(required)}")
    rows = read_rows(path, text, header._replace(columns=renamed(header.columns)))
    require(rows, f"{path}: has no rows under its header")
    return rows


def read_text(path: Path) -> str:
    """Bytes that are not UTF-8 are kept, since a file's name may hold them."""
    try:
        return path.read_bytes().decode("utf-8-sig", "surrogateescape")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None


def require_utf8(text: str, place: object) -> None:
    if re.search("[\0\udc80-\udcff]", text):
        raise InputError(f"{place}: is not UTF-8 text; save it as UTF-8, or as 'CSV UTF-8'")


def find_header(text: str, accept: Callable[[list[str]], object]) -> Header | None:
    """The first of the top lines whose names are accepted."""
    return next((header for header in _top_lines(text) if accept(header.columns)), None)


def no_header(path: Path, text: str, needed: str) -> InputError:
    require_utf8(text, path)
    line, _, names = max(_top_lines(text), key=lambda h: len(h.columns), default=(1, "", []))
    found = f"line {line} has {', '.join(repr(x[:40]) for x in names[:20])}"
    return InputError(
        f"{path}: has no header line with {needed}; {found * bool(names) or 'it is empty'}"
    )


def _top_lines(text: str) -> Iterable[Header]:
    for number, line in enumerate(islice(io.StringIO(text, newline=None), _TITLE_ROWS), 1):
        for delimiter in _DELIMITERS:
            cells = next(
                csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True), []
            )
            yield Header(number, delimiter, ["_".join(cell.lower().split()) for cell in cells])


def read_rows(path: Path, text: str, header: Header) -> list[Row]:
    """The lines under the header that are not blank."""
    first, delimiter, columns = header
    repeated = sorted({name for name in columns if name and columns.count(name) > 1})
    require(not repeated, f"{path}: has more than one column for {', '.join(repeated)}")
    # Label Studio puts all of a recording's regions into one cell.
    csv.field_size_limit(2**31 - 1)
    lines = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    rows = []
    try:
        for cells in lines:
            cells = [_GUARD.sub("", cell.strip()) for cell in cells]
            if lines.line_num > first and any(cells):
                require(
                    not any(cells[len(columns) :]),
                    f"{path}: line {lines.line_num} has more cells than the header: "
                    f"put quotes around a cell that holds {delimiter!r}",
                )
                named = dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))
                rows.append(Row(path, lines.line_num, named, delimiter))
    except csv.Error as error:
        place = f"after line {rows[-1].line if rows else first}"
        raise InputError(f"{path}: has a stray or unclosed quote {place} ({error})") from None
    return rows


def tidy(name: str) -> str:
    """A name without the differences that nobody can see: outer spaces and Unicode form."""
    return unicodedata.normalize("NFC", name.strip())


def distinct_labels(names: Iterable[str]) -> list[str]:
    """The sorted labels. Two that differ only in case or spacing are a mistake."""
    labels = sorted(set(names))
    seen: dict[str, str] = {}
    for label in labels:
        twin = seen.setdefault(" ".join(label.casefold().split()), label)
        require(twin == label, f"the labels {twin!r} and {label!r} are nearly the same: keep one")
    return labels
