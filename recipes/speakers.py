"""Speaker verification: GMM-UBM, i-vectors under cosine and PLDA, and `multistream`."""

from pathlib import Path

import torch

from ivtorch.experiments.run import Run, run_recipe
from ivtorch.experiments.speakers import CONDITIONS, SpeakersConfig, SpeakerSystems, SpeakerTest
from ivtorch.inference.trial_scores import TrialScores
from ivtorch.report.curves import plot_det
from ivtorch.report.text import print_table
from ivtorch.runtime.progress import note

DEFAULTS = Path(__file__).parents[1] / "configs" / "speakers.yaml"


@torch.no_grad()
def main(config: SpeakersConfig, run: Run) -> None:
    test = SpeakerTest.read(config)
    title = "Held-out training speakers" if config.held_out else "Speaker trials"
    plots = {condition: f"det_{condition}.png" for condition in CONDITIONS}
    run.begin(plots.values(), title)

    systems, rows, curves = SpeakerSystems(config, test, run.device, run.workspace), [], {}
    for system in config.systems:
        for condition, scores in systems.scores(system).items():
            scored = TrialScores(test.trials, scores, config.p_target)
            figures = scored.intervals(config.seed)
            for metric, values in figures.items():
                names = metric, f"{metric}_low", f"{metric}_high"
                values_by_name = zip(names, torch.tensor(values, dtype=torch.float64), strict=True)
                run.results.add(system, condition, [], dict(values_by_name))
            eer = "{:.2%} ({:.2%} to {:.2%})".format(*figures["eer"])
            rows.append(
                [system, condition, eer, "{:.3f} ({:.3f} to {:.3f})".format(*figures["min_dcf"])]
            )
            curves[system, condition] = scored.curve
            note(f"{condition} {system}: eer {eer}")
        run.write_results()

    for condition, name in plots.items():
        shown = {system: curves[system, condition] for system in config.systems}
        plot_det(shown, run.out / name, f"{title}, {condition}")
    heading = f"{title}, with 95% intervals over speakers, seed {config.seed}"
    print_table(heading, ["system", "condition", "eer", "min_dcf"], rows)


if __name__ == "__main__":
    run_recipe(SpeakersConfig, DEFAULTS, __doc__, main)
