"""The files that annotation tools export and data sets come with."""

from pathlib import Path

from ivtorch.data.annotations import columns, label_studio, lines, raven
from ivtorch.data.annotations.marks import Annotations
from ivtorch.data.annotations.textgrid import read_textgrid
from ivtorch.data.tables import find_header, no_header, read_rows, read_text

SUFFIXES = (".csv", ".tsv", ".txt", ".json", ".textgrid", ".rttm", ".ann", ".lab")


def read_annotations(path: Path, labelled: bool = True) -> Annotations:
    """Of whichever kind the file is. Unless `labelled`, a table needs no labels."""
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".textgrid":
        return read_textgrid(path)
    if suffix == ".json":
        return label_studio.read_json(path, text)
    if suffix == ".rttm":
        return lines.read_rttm(path, text)
    if _begins_as_track(suffix, text):
        return lines.read_label_track(path, text)
    if header := find_header(text, columns.is_header):
        rows = read_rows(path, text, header)
        if {raven.BEGIN, raven.END} <= set(header.columns) and "selection" in header.columns:
            return raven.read_selections(path, rows, labelled)
        if label_studio.is_export(rows):
            return label_studio.read_export(path, rows)
        return columns.read_columns(path, header.columns, rows, labelled)
    if lines.TUT.match(text):
        return lines.read_tut(path, text)
    if lines.TRACK_LINE.search(text):
        return lines.read_label_track(path, text)
    raise no_header(path, text, columns.ACCEPTED)


def _begins_as_track(suffix: str, text: str) -> bool:
    """The track of a recording without events is empty. An empty table is a failed export."""
    return bool(lines.LABEL_TRACK.match(text)) if text.strip() else suffix not in (".csv", ".tsv")


def is_label_file(path: Path) -> bool:
    """Whether it times events. Notes, transcripts and metadata also lie beside recordings."""
    if (suffix := path.suffix.lower()) in (".textgrid", ".rttm"):
        return True
    if suffix == ".json" or suffix not in SUFFIXES:
        return False
    text = read_text(path)
    timed = lines.TRACK_LINE.search(text) or find_header(text, columns.has_times)
    return bool(timed) or suffix == ".ann" or _begins_as_track(suffix, text)
