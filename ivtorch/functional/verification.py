"""The figures of speaker verification, in float64."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ivtorch.functional.curve import Curve
from ivtorch.runtime.progress import track

P_TARGET = 0.01
_DRAWS, _WEIGHTS_AT_ONCE = 1000, 2**21


def verification_metrics(
    scores: Tensor, targets: Tensor, p_target: float = P_TARGET, weights: Tensor | None = None
) -> dict[str, Tensor]:
    """`eer` and `min_dcf` of trials `(N,)`, with any weights `(..., N)`; NaN without both kinds."""
    curve = Curve.of(scores, targets, weights)
    return {"eer": curve.equal_error_rate(), "min_dcf": curve.least_cost(p_target)}


def speaker_bootstrap(
    scores: Tensor,
    targets: Tensor,
    speakers: Sequence[tuple[str, str]],
    p_target: float = P_TARGET,
    seed: int = 0,
) -> dict[str, Tensor]:
    """Each figure in 1,000 draws of Rubin's bootstrap over the speakers of the trials' two sides.

    A speaker's trials share their errors, so it is the speakers who get weights: a target trial
    has `w_a` and any other `w_a w_b`. One seed gives every system the same draws.
    """
    names, sides = np.unique(np.asarray(speakers), return_inverse=True)
    enrol, test = torch.from_numpy(sides.reshape(-1, 2)).T
    drawn = torch.from_numpy(np.random.default_rng(seed).exponential(1, (_DRAWS, len(names))))
    parts = [
        verification_metrics(scores, targets, p_target, w[:, enrol] * w[:, test].where(~targets, 1))
        for w in track(drawn.split(max(1, _WEIGHTS_AT_ONCE // len(scores))), "Bootstrap")
    ]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def interval(draws: Tensor) -> tuple[float, float]:
    """The middle 95%."""
    return float(draws.quantile(0.025)), float(draws.quantile(0.975))
