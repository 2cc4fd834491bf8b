"""What every figure shares."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ivtorch.report.text import printable

_STYLE = {
    # A label such as `$x$` is text, not mathematics.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
    "legend.frameon": False,
}


@contextmanager
def canvas(path: Path, title: str, width: float, height: float) -> Iterator[Figure]:
    """A figure, sized in inches, that is saved when the block ends."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure((width, height), layout="constrained")
        figure.suptitle(printable(title), fontsize=11)
        yield figure
        figure.savefig(path, dpi=120)


def panels(figure: Figure, count: int, columns: int) -> list[Axes]:
    rows = math.ceil(count / columns)
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]
