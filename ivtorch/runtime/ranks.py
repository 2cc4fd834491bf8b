"""Sharing work among the processes of `torch.distributed`. With one, everything here is trivial.

Every rank runs the same program. Shares are strided and never padded, and a rank whose share is
empty still joins each exchange.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import lru_cache, wraps
from typing import Any

import torch
from torch import Tensor, distributed

PATIENCE = timedelta(hours=12)
"""A rank may wait this long for the others, while one of them fits a baseline, say."""

_alone = ContextVar("alone", default=False)


def joined() -> bool:
    """Whether this process belongs to a group."""
    return distributed.is_available() and distributed.is_initialized()


def together() -> bool:
    """Whether the other ranks are running this code too."""
    return joined() and not _alone.get()


def rank() -> int:
    return distributed.get_rank() if together() else 0


def count() -> int:
    return distributed.get_world_size() if together() else 1


def first() -> bool:
    """Whether this is the process that prints and writes."""
    return not joined() or distributed.get_rank() == 0


@contextmanager
def alone() -> Iterator[None]:
    """Inside, this process behaves as the only one: for work that is its own."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


def first_only[**Arguments](function: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """A decorator for what prints or writes."""

    @wraps(function)
    def guarded(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        if first():
            function(*args, **kwargs)

    return guarded


def share[Item](items: Sequence[Item]) -> list[Item]:
    return list(items[rank() :: count()])


def gather[Item](value: Item) -> list[Item]:
    """Every rank's value. Tensors in it belong on the CPU, and never touch a GPU."""
    values: list[Any] = [value] * count()
    if together():
        distributed.all_gather_object(values, value, _cpu_group(distributed.group.WORLD))
    return values


def wait() -> None:
    """Return once every rank has come this far."""
    gather(None)


@lru_cache(1)
def _cpu_group(world: Any) -> Any:
    """NCCL refuses CPU tensors, and would stage pickled audio on every GPU."""
    if "gloo" in distributed.get_backend(world):
        return world
    return distributed.new_group(backend="gloo", timeout=PATIENCE)


def in_shares[Item, Result](
    function: Callable[[list[Item]], Result], items: Sequence[Item]
) -> tuple[list[Result], Tensor]:
    """The result for each rank's share that is not empty, and where each item lies among them."""
    mine = share(items)
    with alone():
        results = [function(mine)] if mine else []
    places = torch.argsort(torch.arange(len(items)) % count(), stable=True).argsort()
    return [result for some in gather(results) for result in some], places


def shared_rows[Item](function: Callable[[list[Item]], Tensor], items: Sequence[Item]) -> Tensor:
    """`function(items)`, a row an item, on the CPU."""
    parts, places = in_shares(lambda mine: function(mine).cpu(), items)
    return torch.cat(parts)[places]


def shared_list[Item, Result](
    function: Callable[[list[Item]], Sequence[Result]], items: Sequence[Item]
) -> list[Result]:
    """`function(items)`, an element an item."""
    parts, places = in_shares(function, items)
    results = [result for part in parts for result in part]
    return [results[place] for place in places.tolist()]


def shared_map[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item]
) -> list[Result]:
    return shared_list(lambda mine: list(map(function, mine)), items)


def from_first[Result](compute: Callable[[], Result]) -> Result:
    """Computed once, and known to all."""
    return shared_map(lambda _: compute(), [None])[0]


def sum_(values: Tensor) -> Tensor:
    """Add up over the ranks, in place."""
    if together():
        world = distributed.group.WORLD
        distributed.all_reduce(values, group=_cpu_group(world) if values.is_cpu else world)
    return values


def sum_with_gradient(values: Tensor) -> Tensor:
    """The sum over ranks, for a loss that all of them then compute alike.

    Each rank's own gradient is scaled up, since DDP averages them.
    """
    if not together():
        return values
    return sum_(values.detach().clone()) + count() * (values - values.detach())


def gather_with_gradient(*columns: Tensor) -> list[Tensor]:
    """Each tensor with the rows of all ranks, and with the gradient of `sum_with_gradient`."""
    if not together():
        return list(columns)
    sizes = gather(len(columns[0]))
    margins = sum(sizes[: rank()]), sum(sizes[rank() + 1 :])
    return [
        sum_with_gradient(torch.nn.functional.pad(rows, (0, 0) * (rows.ndim - 1) + margins))
        for rows in columns
    ]
