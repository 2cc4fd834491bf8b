"""Scored trials, and the figures that follow from them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from ivtorch.data.trials import Trial, trial_speakers
from ivtorch.functional.curve import Curve
from ivtorch.functional.verification import (
    P_TARGET,
    interval,
    speaker_bootstrap,
    verification_metrics,
)
from ivtorch.report.output import claim_folder
from ivtorch.report.text import write_csv
from ivtorch.workspace import write_whole


@dataclass(frozen=True, eq=False)
class TrialScores:
    """The figures are fractions, and NaN unless there are target and non-target trials.

    Args:
        trials: The trials, in the order of their list.
        scores: `(N,)`; higher means more likely one speaker.
        p_target: The prior of a target in `min_dcf`.
    """

    trials: list[Trial]
    scores: Tensor
    p_target: float = P_TARGET

    def __repr__(self) -> str:
        figures = f"eer={self.eer:.4f}, min_dcf={self.min_dcf:.4f}"
        return f"TrialScores({len(self.trials)} trials, {figures})"

    @cached_property
    def targets(self) -> Tensor:
        return torch.tensor([bool(trial.target) for trial in self.trials])

    @property
    def curve(self) -> Curve:
        return Curve.of(self.scores, self.targets)

    @cached_property
    def _figures(self) -> dict[str, Tensor]:
        return verification_metrics(self.scores, self.targets, self.p_target)

    @property
    def eer(self) -> float:
        return float(self._figures["eer"])

    @property
    def min_dcf(self) -> float:
        return float(self._figures["min_dcf"])

    def draws(self, seed: int = 0) -> dict[str, Tensor]:
        """Of a bootstrap over speakers. Those of two systems pair up, if the seed is the same."""
        speakers = trial_speakers(self.trials)
        return speaker_bootstrap(self.scores, self.targets, speakers, self.p_target, seed)

    def intervals(self, seed: int = 0) -> dict[str, tuple[float, float, float]]:
        """`eer` and `min_dcf`, each with the ends of its 95% interval."""
        return {k: (float(self._figures[k]), *interval(x)) for k, x in self.draws(seed).items()}

    def write(self, path: str | Path) -> None:
        """A new file with Kaldi's lines `enrol test score`, or a table if it ends in `.csv`."""
        claim_folder((path := Path(path)).parent, [path.name])
        if path.suffix.lower() != ".csv":
            return write_whole(path, "".join(self.lines()).encode())
        scored = zip(self.trials, self.scores.tolist(), strict=True)
        rows = ([a, b, "" if target is None else int(target), x] for (a, b, target), x in scored)
        write_csv(path, [["enrol", "test", "target", "score"], *rows])

    def lines(self) -> Iterator[str]:
        """Kaldi's `enrol test score` for each trial."""
        scored = zip(self.trials, self.scores.tolist(), strict=True)
        return (f"{_word(a)} {_word(b)} {x:.9g}\n" for (a, b, _), x in scored)


def _word(name: str) -> str:
    return "%20".join(name.split())
