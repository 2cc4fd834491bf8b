"""A MED corpus as NIST shipped it: tables and videos, at any depth under one folder."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ivtorch.data.audio import read_audio
from ivtorch.data.clips import Clips
from ivtorch.data.folders import media_files, read_each
from ivtorch.data.holding import AudioHolder
from ivtorch.data.segments import LONGEST_CLIP
from ivtorch.data.tables import read_table
from ivtorch.experiments.nist import Trial, read_keyed, read_reference, read_trials
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.waveforms import Waveform

_INSTANCE_TYPES = ("positive", "near_miss", "related", "not_sure", "null", "")


@dataclass(frozen=True)
class Corpus:
    """The clips of the trials are the test side, and all other judged clips the training side."""

    events: dict[str, str]
    """The names of the events that have trials, by identifier."""
    trials: list[Trial]
    targets: list[bool] | None
    """Of the trials, if the corpus tells."""
    training: dict[str, set[str]]
    """Each training clip's events."""
    media: dict[str, Path]
    groups: dict[str, str]

    def read(self, holder: AudioHolder) -> tuple[Clips, dict[str, Waveform], dict[str, str]]:
        """The training clips, the test audio by clip, and why each other video is unusable."""

        def read(clip: str) -> Waveform | str:
            try:
                recording = read_audio(self.media[clip], holder.sample_rate)
            except InputError as error:
                return str(error)
            end = LONGEST_CLIP * holder.sample_rate if clip in self.training else len(recording)
            return holder.hold(self.media[clip], recording, [(0, end)])[0]

        results = dict(read_each(read, list(self.media)))
        audio = {clip: x for clip, x in results.items() if not isinstance(x, str)}
        unusable = {clip: x for clip, x in results.items() if isinstance(x, str)}
        usable = [clip for clip in self.training if clip in audio]
        cause = next(iter(unusable.values()), "")
        lacking = self.events.keys() - {event for clip in usable for event in self.training[clip]}
        require(not lacking, f"no usable training video for {', '.join(sorted(lacking))}. {cause}")
        require(len(audio) > len(usable), f"no test video is usable. {cause}")
        clips = Clips(
            [audio.pop(clip) for clip in usable],
            torch.tensor(
                [[float(e in self.training[clip]) for e in self.events] for clip in usable]
            ),
            list(self.events),
            holder.sample_rate,
            [self.groups.get(clip) or clip for clip in usable],
        )
        return clips, audio, unusable


def list_corpus(
    folder: Path, trial_index: Path | None = None, judgements: Sequence[Path] = ()
) -> Corpus:
    """By default, of the folder's only TrialIndex and of all its JudgementMD tables."""
    require(folder.is_dir(), f"{folder}: no such folder")
    tables = sorted(p for p in folder.rglob("*.[cC][sS][vV]") if not p.name.startswith("."))

    def named(kind: str) -> list[Path]:
        return [path for path in tables if path.stem.lower().split("_")[-1] == kind.lower()]

    indexes = [trial_index] if trial_index else named("TrialIndex")
    require(indexes, f"{folder}: holds no *_TrialIndex.csv")
    require(len(indexes) == 1, f"choose one with --trials: {', '.join(map(str, indexes))}")
    require(
        judgements := judgements or named("JudgementMD"), f"{folder}: holds no *_JudgementMD.csv"
    )
    trials, judged = read_trials(indexes[0]), _read_judgements(judgements)
    tested = dict.fromkeys(trial.clip for trial in trials)
    prefix = indexes[0].stem.rpartition("_")[0]
    references = [path for path in named("Ref") if path.stem.rpartition("_")[0] == prefix]
    targets = None
    if references:
        targets = read_reference(references[0], trials)
    elif tested.keys() <= judged.keys():
        targets = [trial.event in judged[trial.clip] for trial in trials]

    names = {
        k: r["eventname"] for p in named("EventDB") for k, r in read_keyed(p, "eventid").items()
    }
    details = {k: row for path in named("ClipMD") for k, row in read_keyed(path, "clipid").items()}
    training = {clip: events for clip, events in judged.items() if clip not in tested}
    files = {path.name.lower(): path for path in media_files(folder)}

    def media(clip: str) -> Path:
        listed = details[clip]["media_file"] if clip in details else ""
        name = Path(listed.replace("\\", "/") or f"HVC{clip}.mp4").name
        return files.get(name.lower(), folder / name)

    return Corpus(
        {event: names.get(event, "") for event in sorted({trial.event for trial in trials})},
        trials,
        targets,
        training,
        {clip: media(clip) for clip in (*training, *tested)},
        {clip: row["group"] for clip, row in details.items()},
    )


def _read_judgements(tables: Sequence[Path]) -> dict[str, set[str]]:
    judged: dict[str, set[str]] = {}
    for table in tables:
        for row in read_table(table, ["clipid", "eventid", "instance_type"]):
            kind, events = row["instance_type"].lower(), judged.setdefault(row["clipid"], set())
            require(row["clipid"], f"{row}: the clipid is empty")
            require(
                kind in _INSTANCE_TYPES, f"{row}: unknown INSTANCE_TYPE {row['instance_type']!r}"
            )
            require(
                kind or row["eventid"].lower() in ("null", ""), f"{row}: INSTANCE_TYPE is empty"
            )
            if kind == "positive":
                events.add(row["eventid"])
    return judged
