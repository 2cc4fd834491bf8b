"""Tables for files and for the terminal."""

import csv
import io
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TextIO

from ivtorch.runtime.ranks import first_only
from ivtorch.workspace import write_whole

Cell = str | float


def write_rows(file: TextIO, rows: Iterable[Sequence[Cell]], delimiter: str = ",") -> None:
    """CSV or TSV. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    for row in rows:
        # Only the characters of its own line ending make the writer quote a cell.
        writer = csv.writer(line := io.StringIO(), delimiter=delimiter, lineterminator="\r\n")
        writer.writerow(map(_cell, row))
        file.write(line.getvalue().removesuffix("\r\n") + "\n")


@first_only
def write_csv(path: Path, rows: Iterable[Sequence[Cell]]) -> None:
    write_rows(text := io.StringIO(), rows)
    write_whole(path, text.getvalue().encode(errors="surrogateescape"))


def _cell(value: Cell) -> str:
    if isinstance(value, str):
        return "'" + value if value.startswith(("=", "+", "-", "@", "\t", "\r")) else value
    return "" if math.isnan(value) else str(round(value, 6))


def printable(text: str) -> str:
    """With tabs, line breaks and terminal escapes spelled out."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@first_only
def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[Cell]]) -> None:
    """To stdout, with numbers to three decimals."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    def shown(value: Cell) -> Text:
        return Text(f"{value:.3f}" if isinstance(value, float) else printable(str(value)))

    table = Table(box=box.SIMPLE_HEAD)
    for column, name in enumerate(header):
        table.add_column(shown(name), justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(shown, row))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(shown(title), table)
