"""Tables as people and spreadsheets save them. Every cell stays text."""

import csv
import io
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ivtorch.runtime.errors import InputError, require

_DELIMITERS = ",\t;|"
_TITLE_ROWS = 20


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


def read_table(
    path: Path, required: Collection[str], aliases: Mapping[str, str] | None = None
) -> list[Row]:
    """The rows under the first line that names all `required` columns.

    Column names are taken in lower case with `_` for spaces, and then renamed by `aliases`.
    """
    try:
        text = path.read_text(encoding="utf-8-sig")
        delimiter, header_line, columns = _find_header(text, required, aliases or {})
        lines = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        rows = []
        for cells in lines:
            cells = [cell.strip() for cell in cells]
            if lines.line_num > header_line and any(cells):
                require(
                    not any(cells[len(columns) :]),
                    f"line {lines.line_num} has more cells than the header: "
                    f"put quotes around a cell that holds {delimiter!r}",
                )
                named = dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))
                rows.append(Row(path, lines.line_num, named, delimiter))
        require(rows, "has no rows under its header")
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text; save it as 'CSV UTF-8'") from None
    except csv.Error as error:
        raise InputError(f"{path}: has a stray or unclosed quote ({error})") from None
    except (InputError, OSError) as error:
        raise InputError(f"{path}: {error}") from None
    return rows


def _find_header(
    text: str, required: Collection[str], aliases: Mapping[str, str]
) -> tuple[str, int, list[str]]:
    for number, line in enumerate(islice(io.StringIO(text), _TITLE_ROWS), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = ["_".join(cell.lower().split()) for cell in cells]
            # A column's own name wins over another column's alias.
            columns = [n if aliases.get(n) in names else aliases.get(n, n) for n in names]
            if set(required) <= set(columns):
                repeated = {name for name in columns if name and columns.count(name) > 1}
                require(not repeated, f"has more than one column for {', '.join(sorted(repeated))}")
                return delimiter, number, columns
    raise InputError(f"has no header line with the columns {', '.join(required)}")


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
