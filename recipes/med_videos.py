"""Elizalde et al.'s experiment: detecting events in whole videos, on NIST MED or a simulation."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ivtorch.data.holding import AudioHolder
from ivtorch.experiments.baselines.calibration import Calibration, Fusion
from ivtorch.experiments.med import list_corpus
from ivtorch.experiments.nist import write_detections, write_thresholds
from ivtorch.experiments.run import Run, run_recipe
from ivtorch.experiments.standin import VideoDesign, load_bank, plan_videos, write_video_corpus
from ivtorch.experiments.systems import System, SystemName, SystemsConfig
from ivtorch.functional.decisions import FALSE_ALARM_WEIGHT
from ivtorch.med_scoring import POOLED, ScoredTrials
from ivtorch.metrics import Curve
from ivtorch.report.curves import plot_det
from ivtorch.report.figures import plot_by_condition
from ivtorch.report.text import write_csv
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import note
from ivtorch.runtime.waveforms import Waveform

DEFAULTS = Path(__file__).parents[1] / "configs" / "med_videos.yaml"
FIGURES = {"miss_at_4fa": "figure1_miss_at_4fa.png", "miss_at_2.8fa": "figure2_miss_at_2.8fa.png"}
SUBMISSION = ["{}.detection.csv", "{}.threshold.csv", "{}.evidence.csv", "det_{}.png"]
# Where a calibrated score makes a detection cheaper than a rejection.
THRESHOLD = FALSE_ALARM_WEIGHT / (1 + FALSE_ALARM_WEIGHT)


@dataclass
class Config(SystemsConfig):
    """The experiment.

    Args:
        corpus: The folder of NIST's tables and videos. Without it, a corpus is simulated.
        trials: The corpus's TrialIndex, if it has several.
        judgements: The JudgementMD tables to train on; by default all.
        bank: Sounds for the simulation: ESC-50 or class folders. By default, synthetic ones.
        noise: The simulation's noises. By default they are synthetic.
        simulation: The simulation's size, and the strength of its events' settings.
        fusion: How `fusion` joins `ivector-plda` and `forest`; the paper adds them.
        least_targets: An event with fewer test positives is left out of `pooled`.
        sample_rate: Audio is converted to this rate, in hertz.
    """

    corpus: Path | None = None
    trials: Path | None = None
    judgements: list[Path] = field(default_factory=list)
    bank: Path | None = None
    noise: Path | None = None
    simulation: VideoDesign = field(default_factory=VideoDesign)
    fusion: Fusion = "sum"
    least_targets: int = 10
    sample_rate: int = 16000

    def check(self) -> None:
        require(
            not (self.corpus and (self.bank or self.noise)), "give --corpus or --bank, not both"
        )
        SystemsConfig.check(
            replace(self, systems=list({p for s in self.systems for p in parts(s)}))
        )


def parts(system: SystemName) -> list[SystemName]:
    return ["ivector-plda", "forest"] if system == "fusion" else [system]


def prepare(config: Config, run: Run) -> tuple[Path, str]:
    """Claim the results folder. Returns the corpus, simulated if need be, and its caption."""
    outputs = [pattern.format(system) for system in config.systems for pattern in SUBMISSION]
    outputs += [*FIGURES.values(), "det_pooled.png", "unusable.csv", "corpus"]
    if config.corpus:
        list_corpus(config.corpus, config.trials, config.judgements)
        simulated = any(config.corpus.glob("SIMULATION_*.csv"))
        caption = "SIMULATION " * simulated + config.corpus.resolve().name
        run.begin(outputs, caption)
        return config.corpus, caption
    bank, caption = load_bank(config.bank, config.noise, config.sample_rate)
    plan = plan_videos(bank, config.simulation, config.seed)
    caption += ", no settings" * (config.simulation.setting_db is None)
    run.begin(outputs, caption)
    write_video_corpus(run.out / "corpus", plan)
    return run.out / "corpus", caption


def calibrated(
    calibration: Calibration, systems: Sequence[System], waveforms: Sequence[Waveform]
) -> Tensor:
    return calibration(torch.stack([system.score_each(waveforms) for system in systems], -1))


def main(config: Config, run: Run) -> None:
    folder, caption = prepare(config, run)
    corpus = list_corpus(folder, config.trials, config.judgements)
    clips, test, unusable = corpus.read(AudioHolder(config.sample_rate, run.workspace))
    write_csv(run.out / "unusable.csv", [("ClipID", "cause"), *unusable.items()])
    note(f"{caption}: {len(clips)} training and {len(test)} test videos; {len(unusable)} unusable")

    # Every system is calibrated on the same training videos, which none of them is fitted on.
    held = clips.held_out(5, config.seed)
    require(held.any(), "there are too few training videos to hold any out")
    validation = clips.subset(np.flatnonzero(held))
    systems = run.systems(clips.subset(np.flatnonzero(~held)))

    @cache
    def fitted(name: SystemName) -> tuple[System, Tensor, Tensor, np.ndarray]:
        """The system, its validation and test scores, and the hours for scoring and training."""
        start, system = time.perf_counter(), systems.fit(name)
        on_validation = ranks.shared_rows(system.score_each, validation.waveforms)
        trained = time.perf_counter()
        on_test = ranks.shared_rows(system.score_each, list(test.values()))
        seconds = np.array([time.perf_counter() - trained, trained - start])
        note(f"{name}: trained in {seconds[1]:.0f} s, scored in {seconds[0]:.0f} s")
        return system, on_validation, on_test, seconds / 3600

    rows = {clip: row for row, clip in enumerate(test)}
    columns = {event: column for column, event in enumerate(corpus.events)}
    # A video without usable audio takes the extra last row, of zeros.
    places = torch.tensor([(rows.get(t.clip, -1), columns[t.event]) for t in corpus.trials]).T
    title = f"{caption}, seed {config.seed}"
    pooled: dict[str, Curve] = {}
    for name in config.systems:
        members, on_validation, on_test, hours = zip(*map(fitted, parts(name)), strict=True)
        calibration = Calibration(config.fusion).fit(
            torch.stack(on_validation, -1), validation.targets
        )
        scores = calibration(torch.stack(on_test, -1)).clamp(min=1e-30)
        scores = torch.nn.functional.pad(scores, (0, 0, 0, 1))[places[0], places[1]]
        scored = ScoredTrials(corpus.trials, scores, dict.fromkeys(corpus.events, THRESHOLD))
        detections, thresholds, evidence, det = (run.out / x.format(name) for x in SUBMISSION)
        write_detections(detections, corpus.trials, scores.tolist())
        write_thresholds(thresholds, scored.thresholds, *np.sum(hours, 0))
        score = partial(calibrated, calibration, members)
        write_csv(evidence, list(scored.evidence(score, test, config.sample_rate)))
        if corpus.targets is not None:
            targets = torch.tensor(corpus.targets)
            for condition, figures in scored.figures(targets, config.least_targets).items():
                run.results.add(name, condition, [], figures)
            curves = scored.curves(targets, config.least_targets)
            pooled |= {name: curves.pop(POOLED)} if POOLED in curves else {}
            plot_det(curves, det, f"{name}: {title}")
        run.write_results()

    if corpus.targets is None:
        return note(
            "The corpus has no Ref for these trials, so there are submissions but no figures"
        )
    plot_det(pooled, run.out / "det_pooled.png", f"Pooled: {title}")
    for metric, file in FIGURES.items():
        plot_by_condition(run.results, metric, run.out / file, title)
        run.results.print_by_condition(metric, title)


if __name__ == "__main__":
    run_recipe(Config, DEFAULTS, __doc__, main)
