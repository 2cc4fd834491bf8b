"""Clips to train on, and other sources' sounds in kinds of ambience that training never hears."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from ivtorch.data.clips import Clips
from ivtorch.data.folders import ClassFile, class_files
from ivtorch.detector import Detector
from ivtorch.experiments.bank import Bank, Sound, read_bank
from ivtorch.experiments.detection import (
    EVENT_METRICS,
    DetectionTest,
    Metrics,
    Recording,
    event_metrics,
    scan_all,
)
from ivtorch.experiments.esc50 import ESC50Classes
from ivtorch.experiments.mixing import divide
from ivtorch.experiments.soundscapes import Soundscapes
from ivtorch.experiments.systems import SystemsConfig
from ivtorch.models.tracker import Tracker
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import note

# Recordings of a sustained sound for each class, and of each kind of pair.
_SUSTAINED, _PAIRS = 3, 20


@dataclass
class ESC50Sounds(ESC50Classes):
    """Sounds from ESC-50, for whatever has no folder named.

    Args:
        ambiences: The classes of ESC-50 to test in.
        ambience_folds: The folds that those are taken from.
    """

    ambiences: list[str] = field(default_factory=list)
    ambience_folds: list[int] = field(default_factory=list)


@dataclass
class SoundscapesConfig(SystemsConfig):
    """The experiment.

    Args:
        events: A folder of class folders. A third of each class's sources are for the test.
        noise: Backgrounds to train with: a folder of folders, one for each kind.
        ambiences: Backgrounds to test in, laid out like `noise`. Without these or `esc50.folder`,
            half of the kinds in `noise` are set aside for that.
        esc50: Sounds from ESC-50 instead.
        conditions: `clips` trains on the class folders alone, `background` with the noise too.
        sources_a_kind: The most recordings of each kind of ambience to test in.
        pair: Two classes to hear one after the other, and overlapping; else the first two.
        skip_bad: Whether files that cannot be read are left out, instead of stopping the job.
        sample_rate: The rate of all audio, unless a background has a lower one.
    """

    events: Path | None = None
    noise: Path | None = None
    ambiences: Path | None = None
    esc50: ESC50Sounds = field(default_factory=ESC50Sounds)
    conditions: tuple[str, ...] = ("clips", "background")
    sources_a_kind: int = 10
    pair: tuple[str, str] = ("dog", "speech")
    skip_bad: bool = False
    sample_rate: int = 16000


class SoundscapeTest(DetectionTest):
    def __init__(self, config: SoundscapesConfig) -> None:
        require(
            set(config.conditions) <= {"clips", "background"},
            "the conditions are clips and background",
        )
        require(config.sources_a_kind > 0, "sources_a_kind must be positive")
        esc50, rng = config.esc50, np.random.default_rng(config.seed)
        events = class_files(config.events) if config.events else esc50.files(esc50.events)
        noises, ambiences = _backgrounds(config)
        bank = read_bank(events, [*noises, *ambiences], config.sample_rate, None, config.skip_bad)
        self.labels, self.sample_rate = bank.labels, bank.sample_rate
        self.title = (
            f"{config.events.resolve().name if config.events else 'ESC-50'} in unheard ambiences"
        )

        test, *rest = divide(Bank(bank.events, [], bank.sample_rate), 3, rng)
        train = [sound for part in rest for sound in part.events]
        for label in self.labels:
            both = label in test.labels and any(sound.label == label for sound in train)
            require(
                both, f"class {label!r}: needs at least two sources, to train on and to test on"
            )
        kinds = sorted({file.label for file in ambiences})
        unheard = [sound for sound in bank.noises if sound.label in kinds]
        unheard = [x for x in unheard if x.source not in {sound.source for sound in train}]
        reserved = {sound.source for sound in (*test.events, *unheard)}
        heard = [x for x in bank.noises if x.label not in kinds and x.source not in reserved]
        sets = {"clips": self._clips(train, []), "background": self._clips(train, heard)}
        self.conditions = {name: sets[name] for name in config.conditions}
        note(f"Testing {', '.join(self.labels)} in {', '.join(kinds)}")

        maker = Soundscapes(Bank(test.events, unheard, bank.sample_rate), config.seed)
        self.alone, self.recordings = maker.ambiences_alone(), maker.with_events()
        self.sustained = [maker.sustained(x) for x in self.labels for _ in range(_SUSTAINED)]
        pair = config.pair if set(config.pair) <= set(self.labels) else (self.labels * 2)[:2]
        pauses = {"pair_apart_found": 1.0, "pair_overlapping_found": -1.5}
        self.pairs = {
            name: [maker.pair(pair, x) for _ in range(_PAIRS)] for name, x in pauses.items()
        }

    def measure(self, model: Detector | Tracker) -> Metrics:
        figures = event_metrics(model, self.recordings, *EVENT_METRICS)
        figures += event_metrics(model, self.alone, "false_events_an_hour")
        for kind in sorted({recording.name for recording in self.alone}):
            some = [recording for recording in self.alone if recording.name == kind]
            (rate,) = event_metrics(model, some, "false_events_an_hour")[1].values()
            figures.append({f"false_events_an_hour_in_{kind}": rate})
        found = torch.tensor(_found(model, self.sustained)).view(len(self.labels), _SUSTAINED, 2)
        for name, values in zip(
            ("sustained_events", "sustained_seconds"), found.mean(1).T, strict=True
        ):
            figures += [{name: values}, {name: values.mean()}]
        for name, recordings in self.pairs.items():
            counts = torch.tensor(_found(model, recordings))[:, 0].view(-1, 2)
            figures.append({name: counts.all(1).double().mean()})
        return figures

    def _clips(self, events: Sequence[Sound], backgrounds: Sequence[Sound]) -> Clips:
        rows = [[float(sound.label == label) for label in self.labels] for sound in events]
        targets = torch.cat([torch.tensor(rows), torch.zeros(len(backgrounds), len(self.labels))])
        sounds = [*events, *backgrounds]
        waveforms, sources = [x.waveform for x in sounds], [x.source for x in sounds]
        return Clips(waveforms, targets, self.labels, self.sample_rate, sources)


def _backgrounds(config: SoundscapesConfig) -> tuple[list[ClassFile], list[ClassFile]]:
    """Those to train with, and those to test in."""
    esc50, rng = config.esc50, np.random.default_rng([config.seed, 1])
    noises = class_files(config.noise, loose=True) if config.noise else esc50.files(esc50.noises)
    if config.ambiences:
        ambiences = class_files(config.ambiences, loose=True)
    elif esc50.folder or not config.noise:
        ambiences = esc50.files(esc50.ambiences, esc50.ambience_folds)
    else:
        kinds = rng.permutation(sorted({file.label for file in noises})).tolist()
        require(len(kinds) > 1, f"{config.noise}: needs two kinds, to train with and to test in")
        ambiences = [file for file in noises if file.label in kinds[: len(kinds) // 2]]
    sources: dict[str, set[str]] = {}
    for file in ambiences:
        sources.setdefault(file.label, set()).add(file.source)
    chosen = {
        x
        for some in sources.values()
        for x in rng.permutation(sorted(some))[: config.sources_a_kind]
    }
    return [x for x in noises if x.label not in sources], [
        x for x in ambiences if x.source in chosen
    ]


def _found(model: Detector | Tracker, recordings: Sequence[Recording]) -> list[list[float]]:
    """For each true event: how many events of its class lie in it, and for how many seconds."""
    rows = []
    for scan, recording in zip(scan_all(model, recordings), recordings, strict=True):
        for onset, offset, label, _ in recording.events:
            own = (event for event in scan.events() if event.label == label)
            shared = [min(offset, event.offset) - max(onset, event.onset) for event in own]
            rows.append([float(sum(x > 0 for x in shared)), float(sum(max(0, x) for x in shared))])
    return rows
