"""Waveforms that need not be in memory."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")


@dataclass(frozen=True)
class Deferred:
    """A waveform that is decoded or made whenever it is needed.

    Args:
        length: Its samples; near enough, since this only groups clips into batches.
        load: Gives the tensor `(samples,)`. It runs in a worker thread, and should work in NumPy:
            torch would start more OpenMP threads than there are cores, which then stop
            spinning and make every small operation of the main thread wait for a wake-up.
        key: Its `fingerprint`. Without one, it is loaded whenever that is needed.
    """

    length: int
    load: Callable[[], Tensor]
    key: str = ""

    def __len__(self) -> int:
        return self.length


Waveform = Tensor | Deferred


def loaded(waveform: Waveform) -> Tensor:
    return waveform.load() if isinstance(waveform, Deferred) else waveform


def load_ahead(batches: Iterable[Sequence[Waveform]]) -> Iterator[list[Tensor]]:
    """Each batch, while worker threads load the next few."""
    return make_ahead(
        [x.load if isinstance(x, Deferred) else x for x in batch] for batch in batches
    )


def make_ahead(batches: Iterable[Sequence[Item | Callable[[], Item]]]) -> Iterator[list[Item]]:
    """Each batch with its functions called, while worker threads call those of the next few."""
    workers = min(8, torch.get_num_threads())
    pending: deque[list[Callable[[], Item]]] = deque()
    with ThreadPoolExecutor(workers) as pool:

        def start(item: Item | Callable[[], Item]) -> Callable[[], Item]:
            return pool.submit(item).result if callable(item) else lambda: item

        for batch in batches:
            pending.append([start(item) for item in batch])
            if len(pending) > workers:
                yield [finish() for finish in pending.popleft()]
        while pending:
            yield [finish() for finish in pending.popleft()]


def fingerprint(value: object) -> str:
    """A key that changes with the contents of waveforms, tensors, configs, and nests of them."""
    if isinstance(value, Deferred):
        return value.key or fingerprint(value.load())
    digest = hashlib.sha256()
    if isinstance(value, Tensor):
        digest.update(value.contiguous().numpy(force=True).data)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            digest.update(fingerprint(item).encode())
    else:
        digest.update(repr(value).encode())
    return digest.hexdigest()[:32]
