"""Huang et al.'s mixed-data experiment: one-second events in five seconds of noise."""

from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor

from ivtorch.data.audio import RawFormat
from ivtorch.data.clips import Clips, Event
from ivtorch.data.folders import class_files
from ivtorch.data.holding import AudioHolder
from ivtorch.data.recordings import list_audio
from ivtorch.data.segments import read_unlabelled
from ivtorch.detector import Detector
from ivtorch.experiments.bank import Bank, read_bank
from ivtorch.experiments.esc50 import ESC50Classes
from ivtorch.experiments.mixing import plan_mixtures
from ivtorch.experiments.run import Run, run_recipe
from ivtorch.experiments.synthetic import synthetic_bank
from ivtorch.experiments.systems import System, SystemsConfig
from ivtorch.inference.scanning import scan_waveforms, tag_waveforms
from ivtorch.metrics import F1, EventF1, SegmentF1
from ivtorch.report.figures import plot_f1_averages, plot_f1_by_class
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import note

DEFAULTS = Path(__file__).parents[1] / "configs" / "mixed_snr.yaml"
FIGURES = ["figure3_f1_by_class.png", "figure4_f1_averages.png"]


@dataclass
class Config(SystemsConfig):
    """The experiment.

    Args:
        events: A folder of class folders. With no sounds named, a synthetic bank is used.
        noise: A folder of noises, or of folders of one type each.
        esc50: Sounds from ESC-50 instead.
        ubm_audio: A folder of other audio for the UBMs; by default they use the training side.
        raw: The format of `.raw` files.
        skip_bad: Whether files that cannot be read are left out, instead of stopping the job.
        sample_rate: The rate of the mixtures, unless a noise has a lower one.
        snrs: The signal-to-noise ratios, in decibels.
        segments: The number of segments at each SNR, of which half are for training.
    """

    events: Path | None = None
    noise: Path | None = None
    esc50: ESC50Classes = field(default_factory=ESC50Classes)
    ubm_audio: Path | None = None
    raw: RawFormat = field(default_factory=RawFormat)
    skip_bad: bool = False
    sample_rate: int = 16000
    snrs: list[float] = field(default_factory=list)
    segments: int = 1374


def load_bank(config: Config) -> tuple[Bank, str]:
    """The sounds, and what to call them in tables and figures."""
    esc50 = config.esc50
    if not (config.events or config.noise or esc50.events or esc50.noises or esc50.folder):
        return synthetic_bank(config.sample_rate), "SYNTHETIC sounds"
    require(
        (config.events or esc50.events) and (config.noise or esc50.noises),
        "name both --events and --noise, or use --config configs/mixed_snr_esc50.yaml",
    )
    events = class_files(config.events) if config.events else esc50.files(esc50.events)
    noises = class_files(config.noise, loose=True) if config.noise else esc50.files(esc50.noises)
    bank = read_bank(events, noises, config.sample_rate, config.raw, config.skip_bad)
    return bank, f"{config.events.resolve().name if config.events else 'ESC-50'} in noise"


def evaluate(system: System, test: Clips, truth: list[list[Event]]) -> list[dict[str, Tensor]]:
    """The clip-level figures and, from a system with windows, those of its onsets and offsets."""
    f1 = F1(len(test.labels))
    if not (isinstance(system, Detector) and system.config.window):
        return [f1(ranks.shared_rows(system.score_each, test.waveforms), test.targets)]
    scans = ranks.shared_list(lambda mine: list(scan_waveforms(system, mine)), test.waveforms)
    present = ranks.shared_rows(lambda mine: tag_waveforms(system, mine).present, test.waveforms)
    figures = [f1(present, test.targets)]
    timed = {"segment_f1": SegmentF1(test.labels), "event_f1": EventF1(test.labels)}
    for name, metric in timed.items():
        for scan, events in zip(scans, truth, strict=True):
            metric.update(scan.events(), events)
        with ranks.alone():
            figures += [{name: metric.compute()[part]} for part in ("f1", "macro_f1")]
    return figures


def main(config: Config, run: Run) -> None:
    require(config.snrs and all(abs(snr) <= 100 for snr in config.snrs), "snrs must be ±100 dB")
    bank, name = load_bank(config)
    train, test = plan_mixtures(bank, config.segments, config.seed)
    ubm_audio = None
    if config.ubm_audio:
        paths = [entry.path for entry in list_audio(config.ubm_audio)]
        holder = AudioHolder(bank.sample_rate, run.workspace)
        ubm_audio = read_unlabelled(paths, holder, config.skip_bad, config.raw)
    run.begin(FIGURES, f"{name}, {bank.sample_rate} Hz")
    note(f"Mixing {name} at {bank.sample_rate} Hz: {', '.join(bank.labels)}")

    for snr in dict.fromkeys(config.snrs):
        condition, test_clips = f"{snr:g}dB", test.clips(snr)
        systems = run.systems(train.clips(snr), ubm_audio)
        for system, fitted in run.fit_each(systems, condition, "macro_f1"):
            for figures in evaluate(fitted, test_clips, test.events()):
                run.results.add(system, condition, bank.labels, figures)

    title = f"{name}, seed {config.seed}"
    for metric in ("macro_f1", "segment_f1", "event_f1"):
        run.results.print(metric, title)
    plot_f1_by_class(run.results, run.out / FIGURES[0], title)
    plot_f1_averages(run.results, run.out / FIGURES[1], title)


if __name__ == "__main__":
    run_recipe(Config, DEFAULTS, __doc__, main)
