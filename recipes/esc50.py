"""ESC-50 on its official folds: Huang's i-vector and Gaussian SVM beside `multistream`."""

import time
from dataclasses import dataclass, field
from pathlib import Path

import torch

from ivtorch.command import recipe_config
from ivtorch.data.esc50 import list_esc50
from ivtorch.errors import clean_exit, require
from ivtorch.progress import note
from ivtorch.report.figures import plot_confusion
from ivtorch.report.output import claim_folder, unused_path
from ivtorch.report.results import Results
from ivtorch.systems import Systems, SystemsConfig

DEFAULTS = Path(__file__).parents[1] / "configs" / "esc50.yaml"


@dataclass
class Config(SystemsConfig):
    """The experiment.

    Args:
        data: A local copy of ESC-50; by default it is downloaded once.
        folds: The test folds to run; by default all.
        sample_rate: Audio is converted to this rate, in hertz.
        out: The results folder; by default a new one under `results/`.
    """

    data: Path | None = None
    folds: list[int] = field(default_factory=list)
    sample_rate: int = 16000
    out: Path | None = None


def main() -> None:
    config, resolved = recipe_config(Config, DEFAULTS, __doc__)
    config.check()
    listing = list_esc50(config.data)
    folds = sorted(set(config.folds or listing.folds))
    require(set(folds) <= set(listing.folds), f"the folds are {sorted(set(listing.folds))}")
    plots = {system: f"confusion_{system}.png" for system in config.systems}
    outputs = ["config.yaml", "results.csv", *plots.values()]
    clips = listing.read(config.sample_rate)
    out = claim_folder(config.out or unused_path(Path("results", "esc50")), outputs)
    (out / "config.yaml").write_text(resolved, encoding="utf-8")

    results, classes = Results(), torch.eye(len(clips.labels))
    confusions = {system: torch.zeros_like(classes) for system in config.systems}
    for fold in folds:
        test = clips.subset(i for i, other in enumerate(listing.folds) if other == fold)
        train = clips.subset(i for i, other in enumerate(listing.folds) if other != fold)
        systems = Systems(config, train)
        for system in config.systems:
            start = time.perf_counter()
            predicted = systems.fit(system).score_each(test.waveforms).argmax(1)
            confusion = test.targets.T @ classes[predicted]
            confusions[system] += confusion
            accuracy = confusion.trace().double() / len(test)
            results.add(system, f"fold{fold}", clips.labels, {"accuracy": accuracy})
            results.write(out / "results.csv")
            note(f"fold{fold} {system}: {accuracy:.3f} ({time.perf_counter() - start:.0f} s)")

    for system, confusion in confusions.items():
        mean = results.mean(system=system)
        results.add(system, "mean", clips.labels, {"accuracy": torch.tensor(mean)})
        title = f"ESC-50, {system}: accuracy {mean:.3f}"
        plot_confusion(confusion.numpy(), clips.labels, out / plots[system], title)
    results.write(out / "results.csv")
    results.print("accuracy", f"ESC-50, seed {config.seed}")
    note(f"Wrote {out}")


if __name__ == "__main__":
    with clean_exit():
        main()
