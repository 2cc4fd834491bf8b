"""Huang et al.'s Table 1: blind 5 s segments of videos, labelled, in five-fold cross-validation."""

import os
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ivtorch.data.audio import stream_audio
from ivtorch.data.clips import Clips
from ivtorch.data.folders import read_each
from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import SEGMENT_SECONDS, list_labelled
from ivtorch.data.recordings import list_audio
from ivtorch.data.segments import read_clips
from ivtorch.experiments.run import Run, run_recipe
from ivtorch.experiments.standin import HUANG_SEGMENTS, load_bank, write_segment_corpus
from ivtorch.experiments.systems import SystemsConfig
from ivtorch.metrics import F1
from ivtorch.report.figures import plot_f1_by_class
from ivtorch.report.results import Results
from ivtorch.report.text import Cell, print_table, write_csv
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require

DEFAULTS = Path(__file__).parents[1] / "configs" / "med_segments.yaml"
OUTPUTS = ["table1.csv", "f1_by_class.png", "corpus"]
FOLDS = 5


@dataclass
class Config(SystemsConfig):
    """The experiment.

    Args:
        manifest: Segments: `path`, `start`, `end`, `labels`. Without it, they are simulated.
        cut: Instead of the experiment, write the sheet to fill in for this folder of videos.
        skip_bad: Whether files that cannot be read are left out, instead of stopping the job.
        bank: Sounds for the simulation: ESC-50 or class folders. By default, synthetic ones.
        noise: The simulation's noises. By default they are synthetic.
        classes: Six of the bank's, which take the prevalences of Table 1's rows in turn.
        segments: The number of segments in the simulation.
        sample_rate: Audio is converted to this rate, in hertz.
    """

    manifest: Path | None = None
    cut: Path | None = None
    skip_bad: bool = False
    bank: Path | None = None
    noise: Path | None = None
    classes: list[str] = field(default_factory=list)
    segments: int = HUANG_SEGMENTS
    sample_rate: int = 16000


def write_sheet(videos: Path, config: Config, run: Run) -> None:
    """A row for each 5 s of each video. A last piece under a second is left out."""

    def seconds(path: Path) -> float:
        return sum(map(len, stream_audio(path, config.sample_rate))) / config.sample_rate

    rows: list[list[Cell]] = [["path", "start", "end", "labels"]]
    paths = [entry.path for entry in list_audio(videos)]
    for path, duration in read_each(seconds, paths, config.skip_bad):
        name = os.path.relpath(path.resolve(), run.out.resolve())
        for start in np.arange(0, max(duration - 1, 1e-3), SEGMENT_SECONDS).tolist():
            rows.append([name, start, round(min(duration, start + SEGMENT_SECONDS), 3), ""])
    run.begin(["segments.csv"], "a sheet to fill in")
    write_csv(run.out / "segments.csv", rows)


def load_segments(config: Config, run: Run) -> tuple[Clips, str]:
    """Also claims the results folder."""
    manifest, caption = config.manifest, config.manifest.name if config.manifest else ""
    if manifest is None:
        bank, caption = load_bank(config.bank, config.noise, config.sample_rate)
        run.begin(OUTPUTS, caption)
        manifest = write_segment_corpus(
            run.out / "corpus", bank, config.classes, config.segments, config.seed
        )
    listed = list_labelled(manifest, timing="excerpts")
    entries = [
        entry._replace(group=entry.group or str(entry.path.resolve())) for entry in listed.entries
    ]
    require(any(entry.labels for entry in entries), f"{manifest}: no segment has a label yet")
    require(len({entry.group for entry in entries}) >= FOLDS, f"{FOLDS} folds need {FOLDS} videos")
    holder = AudioHolder(config.sample_rate, run.workspace)
    clips, _ = read_clips(listed._replace(entries=entries), holder, config.skip_bad)
    if config.manifest:
        run.begin(OUTPUTS, caption)
    return clips, caption


def table1(means: Results, clips: Clips, metrics: list[str]) -> list[list[Cell]]:
    """A row for each class; a column for each metric and system, and one for the prevalence."""
    columns = [(metric, system) for metric in metrics for system in means.distinct("system")]
    header = [f"{metric} {system}" if metrics[1:] else system for metric, system in columns]
    rows: list[list[Cell]] = [
        [label, *(means.mean(label=label, metric=m, system=s) for m, s in columns), share]
        for label, share in zip(clips.labels, clips.targets.mean(0).tolist(), strict=True)
    ]
    return [["label", *header, "positive"], *rows]


def main(config: Config, run: Run) -> None:
    require(
        sum(map(bool, (config.manifest, config.cut, config.bank))) <= 1,
        "give one of --manifest, --cut and --bank",
    )
    if config.cut:
        return write_sheet(config.cut, config, run)
    clips, caption = load_segments(config, run)
    folds = clips.folds(FOLDS, config.seed)
    for number, fold in enumerate(np.unique(folds), 1):
        train, test = (
            clips.subset(np.flatnonzero(side)) for side in (folds != fold, folds == fold)
        )
        for system, fitted in run.fit_each(run.systems(train), f"fold{number}", "macro_f1"):
            scores = ranks.shared_rows(fitted.score_each, test.waveforms)
            figures = F1(len(clips.labels))(scores, test.targets)
            run.results.add(system, f"fold{number}", clips.labels, figures)

    means, title = run.results.averaged(), f"{caption}, seed {config.seed}"
    run.results += means
    run.write_results()
    write_csv(run.out / OUTPUTS[0], table1(means, clips, ["recall", "precision", "f1"]))
    plot_f1_by_class(means, run.out / OUTPUTS[1], title)
    for metric in "recall", "precision", "f1":
        header, *rows = table1(means, clips, [metric])
        print_table(f"{metric}, mean of the folds: {title}", list(map(str, header)), rows)
    run.results.print("macro_f1", title)


if __name__ == "__main__":
    run_recipe(Config, DEFAULTS, __doc__, main)
