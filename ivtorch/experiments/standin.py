"""Simulations of the MED corpus, made from a sound bank and written as MP4 files.

No source of sound or noise is on both sides of a split. Figures on them are not figures on MED.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
import torch

from ivtorch.data.clips import Clips
from ivtorch.data.folders import class_files, read_each
from ivtorch.data.manifest import SEGMENT_SECONDS
from ivtorch.experiments.ambience import in_setting, list_settings
from ivtorch.experiments.bank import Bank, Sound, read_bank
from ivtorch.experiments.esc50 import is_esc50, list_esc50
from ivtorch.experiments.mixing import Placement, Segment, loud_starts, source_folds, split_sources
from ivtorch.experiments.nist import write_table
from ivtorch.experiments.synthetic import synthetic_bank
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require

# Huang's Table 1: the segments, and the positives of each of its six classes.
HUANG_SEGMENTS, HUANG_POSITIVES = 1021, (474, 264, 278, 114, 209, 38)
_SEGMENTS_A_VIDEO = 6
_SECONDS_A_SOUND, _ON_THEME = 3.0, 0.6
_SNR_DB = (-5, 15)


@dataclass
class VideoDesign:
    """The size of the simulated video corpus, and what an event's videos share.

    Args:
        events: At most this many; a bank with few classes allows fewer.
        training_positives: Training videos of each event.
        training_background: Training videos of none.
        test_positives: Test videos of each event.
        test_background: Test videos of none.
        shortest: Seconds. Lengths are log-uniform.
        longest: Seconds.
        setting_db: The level, over the noise, of the kind of ambience that an event's videos
            share. With null they share only their sounds.
    """

    events: int = 15
    training_positives: int = 24
    training_background: int = 60
    test_positives: int = 10
    test_background: int = 600
    shortest: float = 10.0
    longest: float = 40.0
    setting_db: float | None = None

    def __post_init__(self) -> None:
        require(
            min(self.events, self.test_positives) > 0
            and min(self.training_background, self.test_background) >= 0,
            "need positive sizes",
        )
        require(abs(self.setting_db or 0) <= 60, "setting_db must be -60 to 60, or null")
        require(self.training_positives >= 5, "training_positives must be at least 5")
        require(3 <= self.shortest <= self.longest <= 1200, "videos must last 3 to 1,200 s")


def load_bank(sounds: Path | None, noise: Path | None, sample_rate: int) -> tuple[Bank, str]:
    """ESC-50 or class folders, and noises; either is synthetic if not named. And a caption."""
    if sounds is None:
        require(noise is None, "--noise needs --bank too")
        return synthetic_bank(sample_rate), "SIMULATION from synthetic sounds"
    events = list_esc50(sounds).files if is_esc50(sounds) else class_files(sounds)
    bank = read_bank(events, class_files(noise, loose=True) if noise else [], sample_rate)
    noises = bank.noises or synthetic_bank(bank.sample_rate).noises
    return Bank(bank.events, noises, bank.sample_rate), f"SIMULATION from {sounds.resolve().name}"


class _Composer:
    """Draws excerpts from a bank."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.rng, self.starts = rng, cache(loud_starts)

    def pick(self, sounds: Sequence[Sound], label: str) -> Sound:
        fitting = [sound for sound in sounds if sound.label == label]
        return fitting[self.rng.integers(len(fitting))]

    def noise(self, bank: Bank, size: int) -> Placement:
        kind = str(self.rng.choice(sorted({s.label for s in bank.noises})))
        sound = self.pick(bank.noises, kind)
        return Placement(sound, int(self.rng.choice(loud_starts(sound, size, 0.01))), size)

    def sound(self, bank: Bank, label: str, start: int, end: int) -> Placement:
        """One to three seconds of it, at some level, somewhere between two samples."""
        sound = self.pick(bank.events, label)
        length = min(int(self.rng.integers(1, 4)) * bank.sample_rate, len(sound.waveform))
        onset = int(self.rng.integers(start, end - length + 1))
        first = int(self.rng.choice(self.starts(sound, length, 0.25)))
        return Placement(sound, first, length, onset, self.rng.uniform(*_SNR_DB))


class Video(NamedTuple):
    clip: str
    event: str
    audio: Segment


@dataclass(frozen=True)
class VideoPlan:
    """What a simulated corpus is made of. A background video's event is `NULL`."""

    events: dict[str, str]
    """Their names, by identifier."""
    training: list[Video]
    test: list[Video]
    sample_rate: int

    def clips(self, videos: Sequence[Video]) -> Clips:
        """Their audio as it is before AAC."""
        return Clips(
            [video.audio.render(0) for video in videos],
            torch.tensor([[float(video.event == e) for e in self.events] for video in videos]),
            list(self.events),
            self.sample_rate,
            [video.audio.group or video.clip for video in videos],
        )


def plan_videos(bank: Bank, design: VideoDesign, seed: int) -> VideoPlan:
    """An event is a theme of a few classes; a background video has a theme that is no event's.

    A video holds a sound every three seconds on average, 60% of them from its theme. With
    `setting_db`, an event has a setting too, and a background video has any of the settings.
    """
    rng, labels = np.random.default_rng(seed), bank.labels
    require(len(labels) >= 4, "the bank needs at least four classes")
    train, test = split_sources(bank, rng)
    folds, composer, size = source_folds(train, rng), _Composer(rng), 4 if len(labels) >= 12 else 2

    def new_theme(pool: Sequence[str], taken: Sequence[list[str]]) -> list[str]:
        while (theme := sorted(map(str, rng.choice(pool, size, replace=False)))) in taken:
            pass
        return theme

    # Events draw on so few classes that a class serves two of them on average.
    count = min(design.events, math.comb(len(labels), size) // 2)
    pool = rng.permutation(labels)[: max(size + 4, count * size // 2)].tolist()
    themes: dict[str, list[str]] = {}
    for number in range(1, count + 1):
        themes[f"E{number:03}"] = new_theme(pool, list(themes.values()))

    # Settings are drawn apart, so that all else is the same with and without them.
    setting_rng, settings = np.random.default_rng([seed, 1]), list_settings(train, count)
    setting_rng.shuffle(settings)
    setting_of = dict(zip(themes, cycle(settings)))

    def video(event: str, part: Bank, group: str) -> Segment:
        theme = themes.get(event) or new_theme(labels, list(themes.values()))
        seconds = np.exp(rng.uniform(np.log(design.shortest), np.log(design.longest)))
        samples = math.ceil(seconds * bank.sample_rate)
        sounds = [
            composer.sound(
                part, rng.choice(theme if rng.random() < _ON_THEME else labels), 0, samples
            )
            for _ in range(max(2, rng.poisson(seconds / _SECONDS_A_SOUND)))
        ]
        audio = Segment(composer.noise(part, samples), tuple(sounds), group)
        if design.setting_db is None:
            return audio
        setting = setting_of.get(event) or settings[setting_rng.integers(len(settings))]
        return in_setting(audio, setting, part, design.setting_db, setting_rng)

    training = [
        *sorted([*themes] * design.training_positives),
        *["NULL"] * design.training_background,
    ]
    testing = [*themes] * design.test_positives + ["NULL"] * design.test_background
    videos = [
        video(e, folds[n % len(folds)], f"fold {n % len(folds)}") for n, e in enumerate(training)
    ]
    videos = videos if len(folds) > 1 else [Segment(v.noise, v.events, "") for v in videos]
    videos += [video(event, test, "") for event in testing]
    clips = [f"{number:06}" for number in rng.permutation(len(videos))]
    planned = list(map(Video, clips, training + testing, videos))
    names = {event: " + ".join(theme) for event, theme in themes.items()}
    if design.setting_db is not None:
        names = {e: f"{name}, amid {' + '.join(setting_of[e])}" for e, name in names.items()}
    return VideoPlan(names, planned[: len(training)], planned[len(training) :], bank.sample_rate)


def write_video_corpus(folder: Path, plan: VideoPlan) -> None:
    """The videos and NIST's tables."""
    videos, rate = plan.training + plan.test, plan.sample_rate
    files = {folder / "video" / f"HVC{video.clip}.mp4": video.audio for video in videos}
    folder.mkdir(parents=True, exist_ok=True)
    sums = _write_videos(files, rate)

    def table(name: str, header: str, rows: Sequence[Sequence[object]]) -> None:
        write_table(folder / f"SIMULATION_{name}.csv", header, sorted(rows, key=str))

    details = [
        (clip, file.name, "MPEG-4/AAC", md5, f"{audio.noise.length / rate:.2f}", audio.group)
        for (clip, _, audio), file, md5 in zip(videos, files, sums, strict=True)
    ]
    trials = [(f"{c}.{e}", c, e, truth == e) for c, truth, _ in plan.test for e in plan.events]
    kinds = [(c, e, "NULL" if e == "NULL" else "positive") for c, e, _ in plan.training]
    table("ClipMD", "ClipID MEDIA_FILE CODEC MD5SUM DURATION GROUP", details)
    table("EventDB", "EventID EventName", list(plan.events.items()))
    table("JudgementMD", "ClipID EventID INSTANCE_TYPE", kinds)
    table("TrialIndex", "TrialID ClipID EventID", [trial[:3] for trial in trials])
    table("Ref", "TrialID Targ", [(trial[0], "ny"[trial[3]]) for trial in trials])
    ranks.gather(None)


def write_segment_corpus(
    folder: Path, bank: Bank, classes: Sequence[str], segments: int, seed: int
) -> Path:
    """Videos of labelled 5 s segments, the classes as common as Huang's. Returns their manifest."""
    lacking = [label for label in classes if label not in bank.labels]
    require(not lacking, f"the bank lacks {lacking}: name six of its classes with --classes")
    require(
        len(set(classes)) == len(classes) == 6 and segments >= 60, "need 6 classes, 60 segments"
    )
    rng = np.random.default_rng(seed)
    bank = Bank([s for s in bank.events if s.label in classes], bank.noises, bank.sample_rate)
    folds, composer = source_folds(bank, rng), _Composer(rng)
    require(len(folds) == 5, "five folds need five sources of noise and of every class")
    size = round(SEGMENT_SECONDS * bank.sample_rate)
    positives = [round(count * segments / HUANG_SEGMENTS) for count in HUANG_POSITIVES]
    present = np.stack([rng.permutation(segments) < count for count in positives], 1)
    videos, rows = {}, []
    for number, first in enumerate(range(0, segments, _SEGMENTS_A_VIDEO)):
        part, name, sounds = folds[number % 5], f"video/HVC{number:06}.mp4", []
        for place, row in enumerate(own := present[first : first + _SEGMENTS_A_VIDEO]):
            labels = [label for label, on in zip(classes, row, strict=True) if on]
            sounds += [composer.sound(part, x, place * size, (place + 1) * size) for x in labels]
            times = place * SEGMENT_SECONDS, (place + 1) * SEGMENT_SECONDS
            rows.append((name, *times, ";".join(labels), f"sources {number % 5}"))
        videos[folder / name] = Segment(composer.noise(part, len(own) * size), tuple(sounds), "")
    _write_videos(videos, bank.sample_rate)
    write_table(folder / "segments.csv", "path start end labels group", rows)
    ranks.gather(None)
    return folder / "segments.csv"


def _write_videos(videos: Mapping[Path, Segment], rate: int) -> list[str]:
    """The sound as AAC, under a black picture. Returns the files' MD5 sums."""

    def write(path: Path) -> str:
        samples = videos[path].render(0).numpy()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file, av.open(file, "w", "mp4") as media:
            picture = media.add_stream("mpeg4", 1, width=16, height=16)
            sound = media.add_stream("aac", rate, {"aac_coder": "fast"}, layout="mono")
            sound.codec_context.bit_rate = 3 * rate
            black = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
            frame = av.AudioFrame.from_ndarray(samples[None], "fltp", "mono")
            frame.sample_rate, frame.pts, frame.time_base = rate, 0, Fraction(1, rate)
            media.mux(
                [*picture.encode(black), *picture.encode(), *sound.encode(frame), *sound.encode()]
            )
        return hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()

    return [md5 for _, md5 in read_each(write, list(videos), description="Writing videos")]
