"""Which audio has which labels, from class folders, manifests and annotation files."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from ivtorch.data.annotations import read_annotations
from ivtorch.data.annotations.cells import split_labels
from ivtorch.data.annotations.marks import Annotations, Timing
from ivtorch.data.annotations.timing import evident_timing
from ivtorch.data.entries import Entry
from ivtorch.data.folders import class_files, listed_sources
from ivtorch.data.kaldi import is_kaldi, list_utterances
from ivtorch.data.lookup import Recordings, label_files, listed_paths
from ivtorch.data.sources import sources_by_name
from ivtorch.data.tables import distinct_labels, tidy
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import note

Data = str | Path | Iterable[str | Path]
"""A folder or an annotation file, or several."""

SEGMENT_SECONDS = 5.0
BACKGROUND_FOLDER = "_background"
# A point label marks an event of this length around it.
_POINT_SECONDS = 0.5
_SPLIT_FOLDER = re.compile(
    r"(train(ing)?|test(ing)?|val(id(ation)?)?|dev|eval(uation)?)([-_ ]?(set|data))?|fold[-_ ]?\d+",
    re.IGNORECASE,
)


class Manifest(NamedTuple):
    """A list of labelled audio, of which nothing has been read yet."""

    entries: list[Entry]

    def by_file(self) -> dict[Path, list[Entry]]:
        """The entries of each file, however its path is spelled."""
        files: dict[Path, list[Entry]] = {}
        for entry in self.entries:
            files.setdefault(entry.path.resolve(), []).append(entry)
        return files


def list_labelled(
    data: Data, root: Path | None = None, timing: Timing = "auto", frames: bool = False
) -> Manifest:
    """The contents of class folders, folders with label files, manifests and annotation files.

    A Kaldi data folder gives its audio, unless its `frames` are asked for.
    """
    entries: list[Entry] = []
    for path in map(Path, [data] if isinstance(data, str | Path) else data):
        require(path.exists(), f"{path}: no such folder or manifest")
        if is_kaldi(path):
            entries += list_utterances(path, root, frames, labelled=True)
        elif path.is_dir():
            entries += _list_folder(path, root, timing)
        else:
            entries += read_manifest(path, root, timing, labelled=True).entries
    entries = _without_counter_labels(entries)
    check_labels(entries)
    _check_events(Manifest(entries))
    return with_sources(Manifest(distinctly_named(entries)))


def read_manifest(
    table: Path, root: Path | None = None, timing: Timing = "auto", labelled: bool = False
) -> Manifest:
    """Paths are absolute, or relative to `root`, which by default is the table's folder."""
    annotations, own = read_annotations(table, labelled), None
    recordings = Recordings(root or table.parent)
    if any(mark.audio is None for mark in annotations.marks):
        own = recordings.of(table, recordings.folder) or recordings.of(table, None)
    return Manifest(_entries(table, annotations, own, recordings, root is None, timing))


def _entries(
    table: Path,
    annotations: Annotations,
    own: Path | None,
    recordings: Recordings,
    rootless: bool,
    timing: Timing,
) -> list[Entry]:
    """`own` is the recording that the table is named after."""
    paths = listed_paths(table, annotations, own, recordings, rootless)
    timing = annotations.timing if timing == "auto" else timing
    timing = evident_timing(annotations.marks) if timing == "auto" else timing
    entries: dict[Entry, Entry] = {}
    for mark in annotations.marks:
        row, name, labels, start, end, group = mark
        if end == (middle := start or 0):
            require(timing == "events", f"{row}: the end, {end}, is not after the start")
            start, end = max(0, middle - _POINT_SECONDS / 2), middle + _POINT_SECONDS / 2
        name = name if name and not annotations.search else str(paths[name])
        event = mark.timed and timing == "events"
        entry = Entry(name, paths[mark.audio], labels, start, end, group, row, event)
        # Raven lists a selection once for each view.
        entries.setdefault(entry._replace(row=""), entry)
    return list(entries.values())


def _list_folder(folder: Path, root: Path | None, timing: Timing) -> list[Entry]:
    tables, media = label_files(folder, root)
    require(
        tables or media,
        f"{folder}: holds no audio or video files; for label files, name their audio with --root",
    )
    if not tables:
        return _list_classes(folder)
    recordings = Recordings(folder, media) if media else Recordings(root or folder)
    entries = []
    for table, own in tables.items():
        annotations = read_annotations(table)._replace(search=True)
        entries += _entries(table, annotations, own, recordings, False, timing)
    labelled = {*tables.values(), *(entry.path for entry in entries)}
    rest = [path for path in media if path not in labelled]
    background = [path for path in rest if path.relative_to(folder).parts[0] == BACKGROUND_FOLDER]
    if unknown := sorted(set(rest) - set(background)):
        lacking = (
            f"{len(unknown)} of {len(media)} recordings, such as {unknown[0]}, have no label file"
        )
        require(
            any(path.parent == folder for path in media),
            f"{folder}: may be class folders or annotated recordings, since {lacking}. Give each "
            f"one, empty if it has no events, or move label files such as {min(tables)} away",
        )
        note(f"Left out: {lacking}. An empty one marks a recording as background")
    sources = listed_sources(folder)
    entries += [Entry(str(path), path) for path in background]
    return [_with_listed_source(entry, sources) for entry in entries]


def _list_classes(folder: Path) -> list[Entry]:
    files, sources = class_files(folder), listed_sources(folder)
    names = {file.label for file in files} - {BACKGROUND_FOLDER}
    flat = {file.label for file in files if file.path.parent.parent == folder}
    splits = set(filter(_SPLIT_FOLDER.fullmatch, names))
    # A lone `train` that holds audio itself is the vehicle.
    require(
        len(splits - flat) < 2 and (splits != names or len(splits) == len(splits & flat) < 2),
        f"{folder}: {', '.join(map(repr, sorted(splits)))} look like parts of a data set, not "
        f"classes; name one or more of them as DATA, such as {folder / max(splits, default='')}",
    )
    labels = {name: split_labels(name, folder / name) for name in names}
    entries = (Entry(str(path), path, labels.get(name, ())) for path, name, _ in files)
    return [_with_listed_source(entry, sources) for entry in entries]


def _with_listed_source(entry: Entry, sources: dict[str, str]) -> Entry:
    if entry.group or not sources:
        return entry
    return entry._replace(group=sources.get(tidy(str(entry.path.resolve())), ""))


def _without_counter_labels(entries: list[Entry]) -> list[Entry]:
    """As for BirdNET, a folder `-hoot` holds what sounds like a hoot and is none."""
    counter = {f"-{label}" for entry in entries for label in entry.labels}
    return [
        e if e.row else e._replace(labels=tuple(x for x in e.labels if x not in counter))
        for e in entries
    ]


def check_labels(entries: list[Entry]) -> None:
    places = {label: e.row or e.path.parent for e in reversed(entries) for label in e.labels}
    distinct_labels(places)
    for label, place in places.items():
        parts = {tidy(part) for part in re.split("[,|]", label)}
        require(
            len(parts) == 1 or parts.isdisjoint(places),
            f"{place}: {label!r} looks like several labels; join labels with ';'",
        )


def _check_events(manifest: Manifest) -> None:
    for entries in manifest.by_file().values():
        if event := next((entry for entry in entries if entry.event), None):
            for entry in entries:
                require(
                    entry.event or not entry.labels,
                    f"{entry.row or entry.path}: labels {entry.title} as a clip, but {event.row} "
                    "times an event in it; give this label an onset and an offset too",
                )
    if unnamed := [entry for entry in manifest.entries if entry.event and not entry.labels]:
        note(f"Events without a label count as background: {len(unnamed)}, from {unnamed[0].row}")


def distinctly_named(entries: list[Entry]) -> list[Entry]:
    """Where two tables mean different files by one name, those files go by their paths."""
    places: dict[str, tuple[Path, str]] = {}
    for entry in (entry for entry in entries if entry.key):
        place = entry.path.absolute(), entry.fragment
        require(
            places.setdefault(entry.key, place) == place,
            f"{entry.row or entry.path}: the id {entry.key!r} is already that of other audio",
        )
    files = {(entry.name, os.path.normpath(entry.path)) for entry in entries}
    uses = Counter(name for name, _ in files)
    if len(uses) == len(files):
        return entries
    # A path may in turn be what another table calls a file of its own.
    return distinctly_named(
        [e._replace(name=str(e.path)) if uses[e.name] > 1 else e for e in entries]
    )


def with_sources(manifest: Manifest) -> Manifest:
    """Files that have no group get the one that their names show they share, if any."""
    files = [rows for rows in manifest.by_file().values() if not any(row.group for row in rows)]
    kinds = [() if rows[0].timed else rows[0].labels for rows in files]
    sources = sources_by_name([rows[0].path for rows in files], kinds)
    groups = {row.path: x for rows, x in zip(files, sources, strict=True) for row in rows}
    return Manifest([e._replace(group=groups.get(e.path, e.group)) for e in manifest.entries])
