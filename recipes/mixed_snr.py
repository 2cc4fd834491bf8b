"""Huang et al.'s mixed-data experiment: one-second events in five seconds of noise."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from ivtorch.command import recipe_config
from ivtorch.data.audio import RawFormat
from ivtorch.data.bank import Bank, read_bank
from ivtorch.data.clips import Clips, Event
from ivtorch.data.esc50 import list_esc50
from ivtorch.data.folders import ClassFile, class_files, read_folder
from ivtorch.data.mixing import plan_mixtures
from ivtorch.data.synthetic import synthetic_bank
from ivtorch.detector import Detector
from ivtorch.errors import clean_exit, require
from ivtorch.metrics import F1, EventF1, SegmentF1
from ivtorch.progress import note
from ivtorch.report.figures import plot_f1_averages, plot_f1_by_class
from ivtorch.report.output import claim_folder, unused_path
from ivtorch.report.results import Results
from ivtorch.scanning import scan_waveforms
from ivtorch.systems import System, Systems, SystemsConfig

DEFAULTS = Path(__file__).parents[1] / "configs" / "mixed_snr.yaml"
OUTPUTS = ["config.yaml", "results.csv", "figure3_f1_by_class.png", "figure4_f1_averages.png"]


@dataclass
class ESC50Classes:
    """Events and noises from ESC-50, for whichever of the two has no folder named.

    Args:
        events: Its classes to detect.
        noises: Its classes to use as noise.
        folder: A local copy; by default it is downloaded once.
    """

    events: list[str] = field(default_factory=list)
    noises: list[str] = field(default_factory=list)
    folder: Path | None = None

    def files(self, labels: list[str]) -> list[ClassFile]:
        return list_esc50(self.folder).of_classes(labels)


@dataclass
class Config(SystemsConfig):
    """The experiment.

    Args:
        events: A folder of class folders. With no sounds named, a synthetic bank is used.
        noise: A folder of noises, or of folders of one type each.
        esc50: Sounds from ESC-50 instead.
        ubm_audio: A folder of other audio for the UBMs; by default they use the training side.
        raw: The format of `.raw` files.
        skip_bad: Leave out files that cannot be read, instead of stopping.
        sample_rate: Of the mixtures, unless a noise has a lower one.
        snrs: In decibels.
        segments: At each SNR, half of them for training.
        out: The results folder; by default a new one under `results/`.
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
    out: Path | None = None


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
        return [f1(system.score_each(test.waveforms), test.targets)]
    scans = list(scan_waveforms(system, test.waveforms))
    figures = [f1(torch.stack([scan.present for scan in scans]), test.targets)]
    timed = {"segment_f1": SegmentF1(test.labels), "event_f1": EventF1(test.labels)}
    for name, metric in timed.items():
        for scan, events in zip(scans, truth, strict=True):
            metric.update(scan.events(), events)
        figures += [{name: metric.compute()[part]} for part in ("f1", "macro_f1")]
    return figures


def main() -> None:
    config, resolved = recipe_config(Config, DEFAULTS, __doc__)
    config.check()
    require(config.snrs and all(abs(snr) <= 100 for snr in config.snrs), "snrs must be ±100 dB")
    bank, name = load_bank(config)
    train, test = plan_mixtures(bank, config.segments, config.seed)
    ubm_audio = None
    if config.ubm_audio:
        ubm_audio = read_folder(config.ubm_audio, bank.sample_rate, config.raw, config.skip_bad)
    out = claim_folder(config.out or unused_path(Path("results", "mixed_snr")), OUTPUTS)
    config_file, table, figure3, figure4 = (out / file for file in OUTPUTS)
    config_file.write_text(f"# {name!r}, {bank.sample_rate} Hz\n{resolved}", encoding="utf-8")
    note(f"Mixing {name} at {bank.sample_rate} Hz: {', '.join(bank.labels)}")

    results = Results()
    for snr in dict.fromkeys(config.snrs):
        condition, test_clips = f"{snr:g}dB", test.clips(snr)
        systems = Systems(config, train.clips(snr), ubm_audio)
        for system in config.systems:
            start = time.perf_counter()
            for figures in evaluate(systems.fit(system), test_clips, test.events()):
                results.add(system, condition, bank.labels, figures)
            results.write(table)
            score = results.mean(system=system, condition=condition, metric="macro_f1")
            note(
                f"{condition} {system}: macro-F1 {score:.3f} ({time.perf_counter() - start:.0f} s)"
            )

    title = f"{name}, seed {config.seed}"
    for metric in ("macro_f1", "segment_f1", "event_f1"):
        results.print(metric, title)
    plot_f1_by_class(results, figure3, title)
    plot_f1_averages(results, figure4, title)
    note(f"Wrote {out}")


if __name__ == "__main__":
    with clean_exit():
        main()
