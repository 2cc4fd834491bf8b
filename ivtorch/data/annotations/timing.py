"""What the times mean in a table whose header, `start` and `end`, does not say."""

import math
from collections import Counter
from collections.abc import Sequence

from ivtorch.data.annotations.marks import Mark, Timing
from ivtorch.runtime.errors import InputError

# Five seconds, less what rounding takes.
_SHORTEST_EXCERPT = 4.99


def evident_timing(marks: Sequence[Mark]) -> Timing:
    """Only a table that is plainly of one kind is read.

    The two kinds lie so far apart that no row, added, removed or changed, turns one into the other.
    """
    rows = [
        (mark, math.inf if mark.end is None else round(mark.end - (mark.start or 0), 2))
        for mark in marks
        if mark.timed
    ]
    brief = [(mark, length) for mark, length in rows if mark.labels and length < _SHORTEST_EXCERPT]
    if not brief:
        return "excerpts"
    blanks = [length for mark, length in rows if not mark.labels]
    usual, count = Counter(length for _, length in rows).most_common(1)[0]
    if 4 * count >= 3 * len(rows) and (usual >= _SHORTEST_EXCERPT or blanks.count(usual) > 1):
        return "excerpts"
    # One unnamed selection is a slip, unless it is as long as another row, like an excerpt.
    slip = len(blanks) == 1 and all(length != blanks[0] for _, length in brief)
    if 2 * len(brief) > len(rows) and (slip or not blanks):
        return "events"
    other = next(mark for mark, length in rows if not mark.labels or length >= _SHORTEST_EXCERPT)
    raise InputError(
        f"{brief[0][0].row} is brief, like an event, but {other.row.rpartition(', ')[2]} "
        f"{'is long' if other.labels else 'has no label'}, like an excerpt. If the rest of each "
        "recording is background, call the columns onset and offset; if it is not to be used, call "
        "them clip_start and clip_end. For train and evaluate, --timing says the same"
    )
