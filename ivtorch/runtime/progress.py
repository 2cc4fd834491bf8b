"""Progress on stderr."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

from ivtorch.runtime import ranks


def bar(description: str, total: int | None = None, items: Iterable[Any] | None = None) -> tqdm:
    """A bar that shows once the work has taken a while; a log file gets few updates."""
    delay, interval = (1, 0.2) if sys.stderr.isatty() else (10, 10)
    hidden = not ranks.first()
    return tqdm(items, description, total, False, delay=delay, mininterval=interval, disable=hidden)


def track[Item](
    items: Iterable[Item], description: str, total: int | None = None
) -> Iterable[Item]:
    return bar(description, total, items)


@ranks.first_only
def note(message: str) -> None:
    """Print a line without breaking a running bar."""
    tqdm.write(message, file=sys.stderr)
