"""The files that can be written for each recording, beside its rows in `detect`'s table."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from threading import Lock

from ivtorch.data.clips import Event
from ivtorch.data.entries import Entry
from ivtorch.data.excerpts import stream_entry
from ivtorch.data.manifest import Manifest
from ivtorch.inference.files import Detections
from ivtorch.report.detections import write_audacity, write_raven
from ivtorch.report.output import claim_folder

# Matplotlib's settings are global.
_drawing = Lock()


@dataclass(frozen=True)
class Companions:
    """Each folder mirrors those of the recordings.

    Args:
        audacity: The folder for label tracks.
        raven: The folder for selection tables.
        plot: The folder for pictures of the spectrogram over the score tracks, in pages.
        truth: Timed labels to show in those.
    """

    audacity: Path | None = None
    raven: Path | None = None
    plot: Path | None = None
    truth: Manifest = field(default_factory=lambda: Manifest([]))

    def _folders(self) -> dict[str, Path]:
        folders = {".txt": self.audacity, ".selections.txt": self.raven, ".png": self.plot}
        return {suffix: Path(folder) for suffix, folder in folders.items() if folder}

    def files(self, name: str) -> dict[str, Path]:
        """By suffix. Later pages of a plot lie beside the first."""
        return {suffix: folder / (name + suffix) for suffix, folder in self._folders().items()}

    def claim(self, names: Iterable[str]) -> None:
        """Make the folders, which must not yet hold the files of these recordings."""
        names = list(names)
        for suffix, folder in self._folders().items():
            claim_folder(folder, [name + suffix for name in names])

    def write(self, name: str, found: Detections, sample_rate: int, keep: bool = False) -> None:
        """With `keep`, files that exist stay as they are: someone may have corrected them."""
        files = {k: file for k, file in self.files(name).items() if not (keep and file.exists())}
        if file := files.get(".txt"):
            write_audacity(file, found.events)
        if file := files.get(".selections.txt"):
            write_raven(file, found.events, sample_rate)
        if file := files.get(".png"):
            from ivtorch.report.timeline import plot_pages

            entry, scan = found.entry, found.scan
            start, place = entry.start or 0, entry.path.resolve()
            true = [
                Event(row.start or 0, row.end or start + scan.duration, label)
                for row in self._true_rows.get(place, ())
                for label in row.labels
            ]
            file.parent.mkdir(parents=True, exist_ok=True)
            with _drawing:
                pieces = stream_entry(entry, sample_rate)
                plot_pages(scan, pieces, sample_rate, file, entry.title, start, true)

    @cached_property
    def _true_rows(self) -> dict[Path, list[Entry]]:
        return self.truth.by_file()
