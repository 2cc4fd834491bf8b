"""Events in long recordings: train on clips, and detect in kinds of ambience never heard."""

from pathlib import Path

from ivtorch.experiments.run import Run, run_recipe
from ivtorch.experiments.soundscape_test import SoundscapesConfig, SoundscapeTest

DEFAULTS = Path(__file__).parents[1] / "configs" / "soundscapes.yaml"
SHOWN = [
    *("false_events_an_hour", "overlap_f1", "collar_f1", "psds"),
    *("sustained_events", "sustained_seconds", "pair_apart_found", "pair_overlapping_found"),
]


def main(config: SoundscapesConfig, run: Run) -> None:
    run.compare_detectors(SoundscapeTest(config), SHOWN)


if __name__ == "__main__":
    run_recipe(SoundscapesConfig, DEFAULTS, __doc__, main)
