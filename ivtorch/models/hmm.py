"""A hidden Markov model with a diagonal Gaussian mixture in each state."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor, nn

from ivtorch.em import EMModel, Sums
from ivtorch.functional.gaussians import LN2, expand, exponentiate_
from ivtorch.functional.markov import forward_backward, log_likelihood
from ivtorch.functional.product import as_float64, chunk_length, full_precision, multiply
from ivtorch.functional.sequences import valid_mask
from ivtorch.models.mixture import Mixture

Sequences = tuple[Tensor, Tensor]
"""Padded features `(B, T, D)` and their lengths."""
Topology = Literal["left-to-right", "ergodic"]

# The logit of a forbidden move. Minus infinity would turn differences into NaN.
_NEVER = -1e9


class HMM(EMModel[Sequences]):
    """A hidden Markov model, which Baum-Welch fits. A clip may end in any state.

    Args:
        states: S, the number of states.
        components: The number of Gaussians in each state.
        dim: D, the number of values in a frame.
        topology: With `left-to-right`, a clip starts in the first state, and stays or advances by
            one. With `ergodic`, it moves freely.
        **limits: `variance_floor` is the least variance, as a share of the data's. A Gaussian with
            fewer frames than `min_count` is started anew.
    """

    def __init__(
        self,
        states: int,
        components: int,
        dim: int,
        topology: Topology = "left-to-right",
        **limits: float,
    ) -> None:
        super().__init__()
        self.mixture = Mixture((states, components), dim, **limits)
        start, transitions = torch.zeros(states), 4 * torch.eye(states)
        if topology == "left-to-right":
            start[1:] = _NEVER
            transitions[torch.ones(states, states).triu().tril(1) == 0] = _NEVER
        self.start_logits = nn.Parameter(start)
        self.transition_logits = nn.Parameter(transitions)

    @torch.no_grad()
    def forward(self, features: Tensor, lengths: Tensor) -> Tensor:
        """`ln p(x)` of each clip, `(B,)`, in float64 and without gradient."""
        emissions, _ = self._emit(features, lengths)
        return log_likelihood(emissions, lengths, *self._chain()) * LN2

    def _chain(self) -> tuple[Tensor, Tensor]:
        start, transitions = as_float64(self.start_logits), as_float64(self.transition_logits)
        return start.log_softmax(-1) / LN2, transitions.log_softmax(-1) / LN2

    def _emit(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
        """Each state's `log₂ p(x_t)` `(B, T, S)`, and by chunk what the moments need."""
        weights = self.mixture.coefficients()
        valid = valid_mask(features, lengths).flatten()[:, None]
        step = chunk_length(self.mixture.logits.numel(), features.device)
        emissions = []
        chunks: list[tuple[Tensor, ...]] = []
        with full_precision(features.device):
            for frames, real in zip(
                features.flatten(0, 1).split(step), valid.split(step), strict=True
            ):
                expanded = expand(self.mixture.standardise(frames).where(real, 0))
                # Frames come last, so that the sums over a state's few components vectorise.
                densities = multiply(weights.flatten(0, 1), expanded.T).unflatten(
                    0, weights.shape[:2]
                )
                total, log_total = exponentiate_(densities, 1)
                emissions.append(log_total[:, 0].T)
                chunks.append((expanded, densities, total))
        return as_float64(torch.cat(emissions)).unflatten(0, features.shape[:2]), chunks

    def empty_batch(self) -> Sequences:
        return self.mixture.centre.expand(0, 1, -1), torch.zeros(0, dtype=torch.long)

    def initialise(self, batches: Iterable[Sequences], generator: torch.Generator) -> None:
        self.mixture.initialise((x[valid_mask(x, lengths)] for x, lengths in batches), generator)

    def e_step(self, batch: Sequences) -> Sums:
        emissions, chunks = self._emit(*batch)
        posteriors, transitions, likelihood = forward_backward(emissions, batch[1], *self._chain())
        occupancies = posteriors.flatten(0, 1).to(batch[0]).split([len(c[0]) for c in chunks])
        moments = emissions.new_zeros(())
        with full_precision(batch[0].device):
            for (expanded, densities, total), occupancy in zip(chunks, occupancies, strict=True):
                shares = densities.mul_(occupancy.T.contiguous()[:, None] / total).flatten(0, 1)
                moments = moments + as_float64(multiply(shares, expanded))
        return {
            "moments": moments.unflatten(0, self.mixture.logits.shape),
            "start": posteriors[:, 0].sum(0),
            "transitions": transitions,
            "objective": likelihood.sum() * LN2,
            "frames": batch[1].sum().to(likelihood),
        }

    def m_step(self, sums: Sums) -> None:
        self.mixture.update(sums["moments"])
        for logits, name in (self.start_logits, "start"), (self.transition_logits, "transitions"):
            # The small count leaves a state that nothing visited with equal chances.
            logits.copy_((sums[name] + 1e-10).log().to(logits).where(logits > _NEVER, _NEVER))
