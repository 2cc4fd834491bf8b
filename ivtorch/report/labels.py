"""What a data set holds of each label."""

import re
from typing import NamedTuple

import numpy as np

from ivtorch.data.clips import Clips, kinds_of
from ivtorch.data.manifest import BACKGROUND_FOLDER
from ivtorch.report.text import printable

_NO_SOUND = re.compile(
    r"noise|other|background|silence|negatives?|none|no[-_ ]?call", re.IGNORECASE
)


class LabelCount(NamedTuple):
    label: str
    """Empty for background."""
    clips: int
    sources: int
    seconds: float
    """Of its events where they are timed, and else of its clips."""


def count_labels(clips: Clips) -> list[LabelCount]:
    """Each label, and then any background."""
    groups = np.arange(len(clips)) if clips.groups is None else np.asarray(clips.groups)
    seconds, events = clips.seconds, clips.events or [None] * len(clips)
    untimed = np.array([some is None for some in events])
    timed = dict.fromkeys(clips.labels, 0.0)
    for event in (event for some in events for event in some or () if event.label in timed):
        timed[event.label] += event.offset - event.onset
    counts = []
    for label, has in zip([*clips.labels, ""], kinds_of(clips.targets).T, strict=True):
        total = seconds[has & untimed].sum() + timed[label] if label else seconds[has].sum()
        counts.append(LabelCount(label, int(has.sum()), len(set(groups[has])), float(total)))
    return [count for count in counts if count.label or count.clips]


def describe_labels(clips: Clips) -> str:
    """A table of `count_labels`, and a hint for each label that seems to mean background."""
    counts = count_labels(clips)
    names = [printable(count.label) or "(background)" for count in counts]
    width = max(map(len, ["label", *names]))
    lines = [f"{'label':{width}}    clips  sources   seconds"]
    lines += [
        f"{name:{width}} {count.clips:8} {count.sources:8} {count.seconds:9.1f}"
        for name, count in zip(names, counts, strict=True)
    ]
    lines += [
        f"{label!r} is learned as a sound to find. If it is background, call its folder "
        f"{BACKGROUND_FOLDER}, or leave its rows' label empty"
        for label in filter(_NO_SOUND.fullmatch, clips.labels)
    ]
    return "\n".join(lines)
