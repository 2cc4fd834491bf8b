"""Every cough in phone recordings, learnt from timed labels and from clip labels."""

from pathlib import Path

from ivtorch.experiments.coughs import CoughsConfig, CoughTest
from ivtorch.experiments.run import Run, run_recipe

DEFAULTS = Path(__file__).parents[1] / "configs" / "coughs.yaml"
SHOWN = ["frame_f1", "overlap_f1", "collar_f1", "psds", "false_events_an_hour"]


def main(config: CoughsConfig, run: Run) -> None:
    run.compare_detectors(CoughTest(config, run.workspace), SHOWN)


if __name__ == "__main__":
    run_recipe(CoughsConfig, DEFAULTS, __doc__, main)
