"""What one round of review gains on the soundscapes.

    python benchmarks/review.py [--model DIR] [--marks 100] [the recipe's options]

It trains on the class folders, detects in all of the test's recordings, marks the first events of
the review page from the known truth, and trains again. Errors are counted only where nothing was
reviewed. The page's own script writes the table, which needs Node.js 26.
"""

import argparse
import json
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import soundfile

import ivtorch
from ivtorch.data.clips import Clips, Event
from ivtorch.detector import Detector
from ivtorch.experiments.run import recipe_config
from ivtorch.experiments.soundscape_test import SoundscapesConfig, SoundscapeTest
from ivtorch.report.output import claim_folder, unused_path
from ivtorch.report.review import review
from ivtorch.report.text import print_table, write_csv
from ivtorch.runtime.errors import clean_exit, require
from ivtorch.runtime.progress import note, track
from ivtorch.runtime.waveforms import Waveform, loaded

DEFAULTS = Path(__file__).parents[1] / "configs" / "soundscapes.yaml"
Events = Mapping[str, Sequence[Event]]
"""By the path of their recording."""


def write_audio(folder: Path, waveforms: Sequence[Waveform], rate: int) -> list[str]:
    folder.mkdir()
    # With `__`, each name states a source of its own.
    paths = [str(folder / f"{folder.name}{number}__.flac") for number in range(len(waveforms))]
    for path, waveform in zip(paths, track(waveforms, f"Writing {folder.name}"), strict=True):
        samples = loaded(waveform)
        soundfile.write(path, (0.9 * samples / samples.abs().max()).numpy(), rate)
    return paths


def write_clips(out: Path, clips: Clips) -> Path:
    paths = write_audio(out / "clips", clips.waveforms, clips.sample_rate)
    labels = [clips.labels[k] for k in clips.targets.argmax(1).tolist()]
    rows = zip(paths, labels, clips.groups or paths, strict=True)
    write_csv(out / "clips.csv", [("path", "label", "group"), *rows])
    return out / "clips.csv"


def detected(detector: Detector, paths: Iterable[str], table: Path) -> Events:
    found = {x.path: x.events for x in ivtorch.detect(detector, list(paths))}
    rows = [(path, *event) for path, events in found.items() for event in events]
    write_csv(table, [("filename", "onset", "offset", "event_label", "score"), *rows])
    return found


def shared(event: Event, others: Iterable[Event]) -> float:
    """Seconds."""
    return sum(max(0, min(event.offset, x.offset) - max(event.onset, x.onset)) for x in others)


def mark_of(event: Event, truth: Sequence[Event]) -> list[str] | str:
    """Wrong if it touches no sound, and otherwise the label that fills half of it, if any."""
    if not shared(event, truth):
        return []
    for label in event.label, *(x.label for x in truth):
        if 2 * shared(event, (x for x in truth if x.label == label)) >= event.offset - event.onset:
            return [label]
    return "unsure"


def on_page(page: Path, expression: str) -> list:
    """The value of an expression that may use the page's data and its script for the table."""
    files = (page.parent / "review_files" / name for name in ("events.js", "table.js"))
    script = "".join(file.read_text(encoding="utf-8") for file in files)
    script += f"console.log(JSON.stringify({expression}))"
    return json.loads(subprocess.check_output(["node"], input=script.encode()))


def mark_round(page: Path, truth: Events, count: int, table: Path) -> Events:
    """Write the table that the page would save, and return the events that were reviewed."""
    reviewed, marks, kinds = defaultdict(list), [], []
    for x in on_page(page, f"REVIEW.events.slice(0, {count})"):
        reviewed[x["path"]].append(event := Event(x["start"], x["end"], x["label"]))
        marks.append(mark := mark_of(event, truth[x["path"]]))
        right = "right" if mark == [event.label] else "relabelled"
        kinds.append(mark if isinstance(mark, str) else right if mark else "wrong")
    lines = on_page(page, f"tableLines(REVIEW.events, {json.dumps(marks)})")
    table.write_text("".join(lines), encoding="utf-8")
    note(f"Marked from the known truth: {dict(Counter(kinds))}, in {len(lines) - 1} excerpts")
    return reviewed


def unmatched(events: Events, others: Events, reviewed: Events) -> int:
    """How many touch neither one of the others of their class, nor anything that was reviewed."""
    return sum(
        not shared(event, reviewed.get(path, ()))
        and not shared(event, (x for x in others[path] if x.label == event.label))
        for path, some in events.items()
        for event in some
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", type=Path, help="the `before` of an earlier run with this seed")
    parser.add_argument("--marks", type=int, default=100, help="events in the round")
    options, sys.argv[1:] = parser.parse_known_args()
    require(shutil.which("node"), "this needs Node.js, to run the page's script")
    config = recipe_config(SoundscapesConfig, DEFAULTS, None)[0]
    config.conditions = ("clips",)
    test = SoundscapeTest(config)
    out = (config.out or unused_path(Path("results", "review"))).resolve()
    tables = ["clips.csv", "before.csv", "reviewed.csv", "after.csv"]
    claim_folder(out, ["clips", "site", "page", "before", "after", *tables])

    clips, site = write_clips(out, test.conditions["clips"]), [*test.alone, *test.recordings]
    paths = write_audio(out / "site", [x.waveform for x in site], test.sample_rate)
    truth = {path: recording.events for path, recording in zip(paths, site, strict=True)}

    def trained(name: str, *data: Path) -> Detector:
        return ivtorch.train(data, out / name, config.multistream, config.seed)

    first = ivtorch.load(options.model) if options.model else trained("before", clips)
    found = {"before": detected(first, paths, out / "before.csv")}
    page = review(out / "before.csv", out / "page")
    reviewed = mark_round(page, truth, options.marks, out / "reviewed.csv")
    second = trained("after", clips, out / "reviewed.csv")
    found["after"] = detected(second, paths, out / "after.csv")

    errors = {
        name: (unmatched(x, truth, reviewed), unmatched(truth, x, reviewed))
        for name, x in found.items()
    }
    print_table(
        f"Errors where nothing was reviewed: {test.title}, seed {config.seed}",
        ["model", "false events", "misses", "errors"],
        [(name, *counts, sum(counts)) for name, counts in errors.items()],
    )
    print(f"Left: {sum(errors['after']) / max(1, sum(errors['before'])):.0%}; the target is 50%")
    note(f"Wrote {out}")


if __name__ == "__main__":
    with clean_exit():
        main()
