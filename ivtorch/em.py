"""Expectation-maximisation: what a model provides, and the one loop that drives every model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

from ivtorch.functional.product import as_float64
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import track
from ivtorch.runtime.threads import stop_if_abandoned

Sums = dict[str, Tensor]
"""Statistics that add up over batches and ranks."""


class EMModel[Batch](nn.Module, ABC):
    """A module whose parameters closed-form EM can fit, and gradients can then tune."""

    em_iterations: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("em_iterations", torch.zeros((), dtype=torch.long))

    @abstractmethod
    def empty_batch(self) -> Batch:
        """A batch without data, whose zero statistics let an idle rank join the sum."""

    @abstractmethod
    def initialise(self, batches: Iterable[Batch], generator: torch.Generator) -> None:
        """Set the starting point, equal on all ranks."""

    @abstractmethod
    def e_step(self, batch: Batch) -> Sums:
        """New float64 sums, the log-likelihood `objective` and its `frames` among them."""

    @abstractmethod
    def m_step(self, sums: Sums) -> None:
        """Update the parameters in place."""


def accumulate[Batch](
    measure: Callable[[Batch], Sums], batches: Iterable[Batch], empty: Batch
) -> Sums:
    """Sum `measure` over this rank's batches, and then over the ranks."""
    total: Sums = {}
    for batch in batches:
        stop_if_abandoned()
        for name, value in measure(batch).items():
            total[name] = total[name].add_(value) if name in total else as_float64(value)
    return {
        name: ranks.sum_(as_float64(value).contiguous())
        for name, value in (total or measure(empty)).items()
    }


@torch.no_grad()
def em_step[Batch](model: EMModel[Batch], batches: Iterable[Batch]) -> Tensor:
    """One iteration. Returns the log-likelihood per frame before the update."""
    sums = accumulate(model.e_step, batches, model.empty_batch())
    model.m_step(sums)
    model.em_iterations += 1
    return sums["objective"] / sums["frames"]


@torch.no_grad()
def fit_em[Batch](
    model: EMModel[Batch],
    batches: Iterable[Batch],
    iterations: int,
    seed: int = 0,
    keep: Callable[[dict[str, Tensor]], None] = lambda state: None,
) -> list[float]:
    """Iterate until the model has had `iterations` in all, and return each new objective.

    The count is saved with the model, so a second call repeats nothing. Under
    `torch.distributed` every rank makes this call, with its own share of the batches.
    `keep` is given the model's state after each iteration.
    """
    require(
        not isinstance(batches, Iterator),
        "EM reads the batches once an iteration: pass a list or a DataLoader, not an iterator",
    )
    remaining = range(int(model.em_iterations), iterations)
    if remaining and remaining.start == 0:
        model.initialise(batches, torch.Generator().manual_seed(seed))
    objectives = []
    for _ in track(remaining, f"EM, {type(model).__name__}"):
        objectives.append(em_step(model, batches))
        require(objectives[-1].isfinite(), "EM has no data, or data with NaN or infinite values")
        keep(model.state_dict())
    return [float(objective) for objective in objectives]
