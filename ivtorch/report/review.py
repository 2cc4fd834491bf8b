"""A page for listening to detected events, and for marking them as further training data."""

import json
import math
import shutil
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from ivtorch.data.audio import native_rate
from ivtorch.data.entries import Entry
from ivtorch.data.folders import read_each
from ivtorch.data.manifest import read_manifest, with_sources
from ivtorch.data.tables import find_header, no_header, read_rows, read_text
from ivtorch.report.output import claim_folder
from ivtorch.report.snippets import write_snippet
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.fingerprints import fingerprint

_ASSETS = Path(__file__).parent / "review_page"
_PAGE, _FILES = "index.html", "review_files"
# Events of a label within so many seconds of a recording are likely to teach the same.
_ALIKE_SECONDS = 60


class _Listed(NamedTuple):
    """A row of the table. The page knows its fields by these names."""

    path: str
    onset: float
    offset: float
    label: str
    score: float
    name: str
    group: str
    row: str


def review(table: str | Path, out: str | Path, root: Path | None = None) -> Path:
    """Make the page, which opens from disk, and return its path.

    Args:
        table: What `detect` or `search` printed.
        out: A folder that holds no such page yet.
        root: The folder in which the table's paths start, if that is neither its own nor the
            current one.
    """
    table, out = Path(table), Path(out)
    events = _in_order_of_use(_read_events(table, root))
    paths = sorted({event.path for event in events})
    rates = dict(read_each(native_rate, paths, description="Opening recordings"))
    # A failure must not leave half a page, which would stand in the way of the next try.
    with TemporaryDirectory(".partial", dir=claim_folder(out, [_PAGE, _FILES])) as staging:
        (files := Path(staging, _FILES)).mkdir()
        for asset in _ASSETS.iterdir():
            shutil.copyfile(asset, files / asset.name)

        def prepared(number: int) -> dict[str, object]:
            path, onset, offset, *_ = event = events[number]
            try:
                snippet = write_snippet(path, rates[path], onset, offset, files / str(number))
            except InputError as error:
                raise InputError(f"{event.row}: {error}") from None
            return event._asdict() | snippet._asdict()

        shown = [x for _, x in read_each(prepared, range(len(events)), description="Events")]
        key = fingerprint([event[:5] for event in events])
        data = json.dumps({"title": table.stem, "key": key, "events": shown})
        (files / "events.js").write_text(f"const REVIEW = {data};\n", encoding="ascii")
        files.rename(out / _FILES)
    return (out / _FILES / _PAGE).rename(out / _PAGE)


def _read_events(table: Path, root: Path | None) -> list[_Listed]:
    columns = "filename", "onset", "offset", "event_label", "score"
    # Unlike `read_table`, this lets a file's name hold bytes that are not UTF-8.
    header = find_header(text := read_text(table), set(columns).issubset)
    if header is None:
        raise no_header(table, text, f"the columns {', '.join(columns)}")
    scores = {str(row): row["score"] for row in read_rows(table, text, header)}
    require(scores, f"{table}: lists no events; a lower --threshold finds more")
    entries = with_sources(read_manifest(table, root)).entries
    return [_listed(entry, scores[entry.row]) for entry in entries]


def _listed(entry: Entry, score: str) -> _Listed:
    if entry.start is None or entry.end is None:
        raise InputError(f"{entry.row}: has no onset and offset")
    require(entry.labels, f"{entry.row}: has no event_label")
    try:
        value = float(score)
    except ValueError:
        value = math.nan
    require(math.isfinite(value), f"{entry.row}: the score {score!r} is not a number")
    # The saved table must hold wherever it is put, and a recording must stay one source.
    path, label = str(entry.path.resolve()), ";".join(entry.labels)
    group = entry.group or ascii(path)[1:-1]
    onset, offset = round(entry.start, 4), round(entry.end, 4)
    return _Listed(path, onset, offset, label, value, entry.name, group, entry.row)


def _in_order_of_use(events: Sequence[_Listed]) -> list[_Listed]:
    """The lowest scores first, but of events that are alike only one in each turn.

    Events that overlap follow each other, since their audio is saved only once all are marked.
    """
    seen: Counter[object] = Counter()
    places = {}
    for event in sorted(events, key=lambda event: (event.score, event)):
        seen[kind := (event.path, event.onset // _ALIKE_SECONDS, event.label)] += 1
        places[event] = (seen[kind], event.score, event)
    runs: list[list[_Listed]] = []
    for _, recorded in groupby(sorted(events), key=lambda event: event.path):
        end = -1.0
        for event in recorded:
            if event.onset >= end:
                runs.append([])
            runs[-1].append(event)
            end = max(end, event.offset)
    runs.sort(key=lambda run: min(places[event] for event in run))
    return [event for run in runs for event in run]
