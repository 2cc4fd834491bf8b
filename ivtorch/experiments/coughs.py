"""The Cough Sound Segmentation Dataset (R. V. Sharan, from COUGHVID's recordings; CC BY 4.0)."""

import zipfile
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from ivtorch.data.annotations.lines import read_label_track
from ivtorch.data.audio import read_audio
from ivtorch.data.entries import Entry
from ivtorch.data.folders import media_files, read_each
from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import Manifest, list_labelled
from ivtorch.data.segments import read_clips
from ivtorch.data.tables import read_text
from ivtorch.detector import Detector
from ivtorch.experiments.detection import (
    EVENT_METRICS,
    DetectionTest,
    Metrics,
    Recording,
    event_metrics,
)
from ivtorch.experiments.systems import SystemsConfig
from ivtorch.inference.event_evaluation import known_recordings, true_events
from ivtorch.models.tracker import Tracker
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import note
from ivtorch.workspace import Workspace

_SHEET, _TABLES = "Datasheet.xlsx", ("train_events.tsv", "test_events.tsv")


@dataclass
class CoughsConfig(SystemsConfig):
    """The experiment.

    Args:
        data: The data set as published, or a folder with `train_events.tsv` and `test_events.tsv`.
        conditions: `timed` trains on the coughs' times, `clips` on which recordings hold any.
        sample_rate: Audio is converted to this rate, in hertz.
    """

    data: Path | None = None
    conditions: tuple[str, ...] = ("timed", "clips")
    sample_rate: int = 16000


class CoughTest(DetectionTest):
    """The official split."""

    def __init__(self, config: CoughsConfig, workspace: Workspace) -> None:
        if config.data is None:
            raise InputError(
                "name the data set with --data: github.com/roneelsharan/CoughSegmentation"
            )
        require(set(config.conditions) <= {"timed", "clips"}, "the conditions are timed and clips")
        self.title, self.sample_rate = "Coughs", config.sample_rate
        train, test = _list_sides(config.data)
        untimed = Manifest([e._replace(start=None, end=None, event=False) for e in train.entries])
        manifests = {"timed": train, "clips": untimed}
        holder = AudioHolder(config.sample_rate, workspace)
        self.conditions = {
            name: read_clips(manifests[name], holder)[0] for name in config.conditions
        }
        self.labels = sorted({label for entry in train.entries for label in entry.labels})
        known = known_recordings(test)
        self.recordings = [
            Recording(
                waveform, true_events(known[entry], len(waveform) / self.sample_rate), entry.name
            )
            for entry, waveform in read_each(
                lambda e: read_audio(e.path, self.sample_rate), list(known)
            )
        ]

    def measure(self, model: Detector | Tracker) -> Metrics:
        return event_metrics(model, self.recordings, *EVENT_METRICS, "false_events_an_hour")


def _list_sides(folder: Path) -> list[Manifest]:
    if all((folder / name).is_file() for name in _TABLES):
        return [list_labelled(folder / name, timing="events") for name in _TABLES]
    require(
        (folder / _SHEET).is_file(), f"{folder}: has neither {_SHEET} nor {' and '.join(_TABLES)}"
    )
    audio = {path.stem: path for path in media_files(folder) if path.suffix.lower() == ".wav"}
    listed = _read_sheet(folder / _SHEET)
    sides = {name: side for name, side in listed.items() if name in audio}
    # A quarter of the recordings are for testing, whatever the sheet calls them.
    counts = Counter(sides.values()).most_common()
    require(
        len(counts) == 2, f"{folder / _SHEET}: column 3 must part the WAV files of column 1 in two"
    )
    note(
        "Training on the {1} recordings marked {0!r}, testing on the {3} marked {2!r}".format(
            *counts[0], *counts[1]
        )
    )
    return [
        Manifest([e for name in sides if sides[name] == side for e in _coughs(audio[name])])
        for side, _ in counts
    ]


def _read_sheet(path: Path) -> dict[str, str]:
    """Each recording's side."""
    import openpyxl

    try:
        rows = list(openpyxl.load_workbook(path, data_only=True).worksheets[0].values)
    except (zipfile.BadZipFile, KeyError) as error:
        raise InputError(f"{path}: is not a spreadsheet ({error})") from None
    named = (row for row in rows if len(row) > 2 and row[0])
    return {Path(str(row[0]).strip(" '")).stem: str(row[2]).strip() for row in named}


def _coughs(audio: Path) -> list[Entry]:
    """From the label track beside it, whose events have no names. Without one, it holds none."""
    entry, track = Entry(audio.name, audio), audio.with_suffix(".txt")
    marks = read_label_track(track, read_text(track)).marks if track.exists() else []
    cough = entry._replace(labels=("cough",), event=True)
    return [cough._replace(start=m.start, end=m.end, row=m.row) for m in marks if m.timed] or [
        entry
    ]
