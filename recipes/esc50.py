"""ESC-50 on its official folds: Huang's i-vector and Gaussian SVM beside `multistream`."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from ivtorch.experiments.esc50 import list_esc50
from ivtorch.experiments.run import Run, run_recipe
from ivtorch.experiments.systems import SystemsConfig
from ivtorch.report.figures import plot_confusion
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require

DEFAULTS = Path(__file__).parents[1] / "configs" / "esc50.yaml"


@dataclass
class Config(SystemsConfig):
    """The experiment.

    Args:
        data: A local copy of ESC-50; by default it is downloaded once.
        folds: The test folds to run; by default all.
        sample_rate: Audio is converted to this rate, in hertz.
    """

    data: Path | None = None
    folds: list[int] = field(default_factory=list)
    sample_rate: int = 16000


def main(config: Config, run: Run) -> None:
    listing = list_esc50(config.data)
    folds = sorted(set(config.folds or listing.folds))
    require(set(folds) <= set(listing.folds), f"the folds are {sorted(set(listing.folds))}")
    plots: dict[str, str] = {system: f"confusion_{system}.png" for system in config.systems}
    clips = listing.read(config.sample_rate)
    run.begin(plots.values(), "ESC-50")

    classes = torch.eye(len(clips.labels))
    confusions = {system: torch.zeros_like(classes) for system in plots}
    for fold in folds:
        test = clips.subset(i for i, other in enumerate(listing.folds) if other == fold)
        train = clips.subset(i for i, other in enumerate(listing.folds) if other != fold)
        for system, fitted in run.fit_each(run.systems(train), f"fold{fold}", "accuracy"):
            predicted = ranks.shared_rows(fitted.score_each, test.waveforms).argmax(1)
            confusion = test.targets.T @ classes[predicted]
            confusions[system] += confusion
            accuracy = confusion.trace().double() / len(test)
            run.results.add(system, f"fold{fold}", clips.labels, {"accuracy": accuracy})

    for system, confusion in confusions.items():
        mean = run.results.mean(system=system)
        run.results.add(system, "mean", clips.labels, {"accuracy": torch.tensor(mean)})
        title = f"ESC-50, {system}: accuracy {mean:.3f}"
        plot_confusion(confusion.numpy(), clips.labels, run.out / plots[system], title)
    run.write_results()
    run.results.print("accuracy", f"ESC-50, seed {config.seed}")


if __name__ == "__main__":
    run_recipe(Config, DEFAULTS, __doc__, main)
