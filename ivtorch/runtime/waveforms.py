"""Waveforms that need not be in memory."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

Signature = tuple[float, ...]


@dataclass(frozen=True)
class Deferred:
    """A waveform that is decoded or made whenever it is needed.

    Args:
        length: Its samples; near enough, since this only groups clips into batches.
        load: Gives the tensor `(samples,)`. It runs in a worker thread, and should work in NumPy:
            torch would start more OpenMP threads than there are cores, which then stop
            spinning and make every small operation of the main thread wait for a wake-up.
        signature: For the keys of a workspace. Without one, it is loaded whenever that is needed.
    """

    length: int
    load: Callable[[], Tensor]
    signature: Signature = ()

    def __len__(self) -> int:
        return self.length


Waveform = Tensor | Deferred


def loaded(waveform: Waveform) -> Tensor:
    return waveform.load() if isinstance(waveform, Deferred) else waveform


def load_ahead(batches: Iterable[Sequence[Waveform]]) -> Iterator[list[Tensor]]:
    """Each batch, while worker threads load the next few."""
    workers = min(8, torch.get_num_threads())
    pending: deque[list[Tensor | Future[Tensor]]] = deque()
    with ThreadPoolExecutor(workers) as pool:

        def oldest() -> list[Tensor]:
            return [x.result() if isinstance(x, Future) else x for x in pending.popleft()]

        for batch in batches:
            pending.append([pool.submit(x.load) if isinstance(x, Deferred) else x for x in batch])
            if len(pending) > workers:
                yield oldest()
        while pending:
            yield oldest()
