"""What every recipe does around its experiment: config, ranks, results folder, resuming."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import cast

import torch

from ivtorch.data.clips import Clips
from ivtorch.detector import Detector
from ivtorch.experiments.detection import DetectionTest
from ivtorch.experiments.systems import System, Systems, SystemsConfig
from ivtorch.report.output import claim_folder, unused_path
from ivtorch.report.results import SUMMARY, Results
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import clean_exit, require
from ivtorch.runtime.parsing import parse_config
from ivtorch.runtime.progress import note
from ivtorch.runtime.waveforms import Waveform
from ivtorch.training.launch import launched
from ivtorch.workspace import Workspace, write_whole


class Run:
    """One run of a recipe. Its folder is made by `begin`, once the input has proved usable."""

    def __init__(
        self, name: str, config: SystemsConfig, resolved: str, device: torch.device
    ) -> None:
        self.config, self.resolved, self.device = config, resolved, device
        self.out = config.out or ranks.from_first(lambda: unused_path(Path("results", name)))
        self.workspace = Workspace(config.work or self.out / "unfinished", config.memory_gb)
        self.results = Results()

    def begin(self, outputs: Iterable[str], remark: str) -> None:
        """Claim the folder for `config.yaml`, `results.csv` and the other outputs.

        The folder of an unfinished run with the same config is taken up instead.
        """
        text, file = f"# {remark!r}\n{self.resolved}".encode(), self.out / "config.yaml"

        def claim() -> None:
            if (self.out / "unfinished").is_dir() and file.is_file() and file.read_bytes() == text:
                return note(f"Resuming in {self.out}")
            claim_folder(self.out, [file.name, "results.csv", *outputs])
            (self.out / "unfinished").mkdir(exist_ok=True)
            write_whole(file, text)

        ranks.from_first(claim)

    def systems(self, clips: Clips, ubm_waveforms: Sequence[Waveform] | None = None) -> Systems:
        return Systems(self.config, clips, ubm_waveforms, self.device, self.workspace)

    def fit_each(
        self, systems: Systems, condition: str, metric: str
    ) -> Iterator[tuple[str, System]]:
        """Each system, fitted. The caller adds its results, which are then written and noted."""
        for name in self.config.systems:
            start = time.perf_counter()
            yield name, systems.fit(name)
            self.write_results()
            figure = self.results.mean(
                system=name, condition=condition, metric=metric, label=SUMMARY
            )
            note(f"{condition} {name}: {metric} {figure:.3f} ({time.perf_counter() - start:.0f} s)")

    def compare_detectors(self, test: DetectionTest, shown: Sequence[str]) -> None:
        """Train each system in each condition, measure it, and draw its worst recording."""
        others = [name for name in self.config.systems if name not in self.config.detectors()]
        require(not others, f"{', '.join(others)}: cannot time events")
        plots: dict[tuple[str, str], str] = {
            x: "worst_{}_{}.png".format(*x) for x in product(self.config.systems, test.conditions)
        }
        self.begin(plots.values(), test.title)
        for condition, clips in test.conditions.items():
            for name, system in self.fit_each(self.systems(clips), condition, "collar_f1"):
                detector = cast(Detector, system)
                for figures in test.measure(detector):
                    self.results.add(name, condition, test.labels, figures)
                test.plot_worst(detector, self.out / plots[name, condition])
        self.results.print_summaries(shown, f"{test.title}, seed {self.config.seed}")

    def write_results(self) -> None:
        self.results.write(self.out / "results.csv")


def recipe_config[Config: SystemsConfig](
    kind: type[Config], defaults: Path, description: str | None
) -> tuple[Config, str]:
    """The command line over the defaults file, and the result as YAML."""
    arguments = [f"--config={defaults}", *sys.argv[1:]]
    return parse_config(kind, arguments, description, ["--backend", "--frame_head"])


def run_recipe[Config: SystemsConfig](
    kind: type[Config], defaults: Path, description: str | None, main: Callable[[Config, Run], None]
) -> None:
    """Parse the command line over the defaults file, and call `main` on every rank."""
    with clean_exit():
        config, resolved = recipe_config(kind, defaults, description)
        config.check()
        with launched(config.trainer_arguments()) as device:
            run = Run(defaults.stem, config, resolved, device)
            with run.workspace.job():
                main(config, run)
            Workspace(run.out / "unfinished").clear()
            note(f"Wrote {run.out}")
