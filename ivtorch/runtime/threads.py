"""Using every core, on a busy machine too.

Independent work runs side by side on one thread each. That scales better than threads within
an operation, which have to wait for each other after every one.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from functools import cache, partial
from itertools import chain, islice

import torch
from torch import nn

# Each worker holds a batch, and all share one interpreter. Further cores help inside operations.
_MOST_WORKERS = 16
_WAIT_SETTINGS = "OMP_WAIT_POLICY", "GOMP_SPINCOUNT"
_LAYERS = nn.GELU, nn.Identity, nn.LayerNorm, nn.Linear, nn.ModuleDict, nn.ModuleList, nn.Sequential

# Set only in a worker.
_abandoned: ContextVar[threading.Event | None] = ContextVar("abandoned", default=None)


def workers_for(model: nn.Module | None) -> int:
    """How many threads may run this model at once, starting from this one."""
    if model is None or torch.compiler.is_compiling() or (threads := torch.get_num_threads()) == 1:
        return 1
    if not all(x.is_cpu for x in islice(chain(model.parameters(), model.buffers()), 1)):
        return 1
    stop_spinning()
    # Other threads would lack this one's autocast and modes, or undo each other's precision.
    special = (
        torch.is_autocast_enabled("cpu")
        or torch.overrides.has_torch_function((torch.empty(0),))
        or torch.backends.mkldnn.matmul.fp32_precision not in ("ieee", "none")  # type: ignore[attr-defined]
    )
    if special or _abandoned.get():
        return 1
    return min(threads, _MOST_WORKERS) if all(map(_is_stateless, model.modules())) else 1


def _is_stateless(module: nn.Module) -> bool:
    """A user's module or hook may count on being called in order, and so does dropout."""
    if module._forward_hooks or module._forward_pre_hooks or getattr(module, "stateful", False):
        return False
    own = type(module).__module__.startswith("ivtorch.")
    return own or type(module) in _LAYERS or (type(module) is nn.Dropout and not module.training)


def side_by_side[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], model: nn.Module | None
) -> Iterator[Result]:
    """`map`, on as many threads as can share the model that the work runs. With none, on this one.

    The calling thread takes the next few items meanwhile, so reading them overlaps the work.
    """
    workers, rest = workers_for(model), iter(items)
    if workers == 1 or len(first := list(islice(rest, 2))) < 2:
        yield from map(work, rest if workers == 1 else first)
        return
    pool, pending = _pool(workers, torch.get_num_threads()), deque[Future[Result]]()

    abandoned = threading.Event()

    def run(item: Item, gradients: bool, inference: bool) -> Result:
        _abandoned.set(abandoned)
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            return work(item)

    try:
        for item in chain(first, rest):
            task = partial(run, item, torch.is_grad_enabled(), torch.is_inference_mode_enabled())
            pending.append(pool.submit(copy_context().run, task))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        abandoned.set()
        for future in pending:
            future.cancel()


def stop_if_abandoned() -> None:
    """Long work calls this now and then, so that Ctrl-C or an error need not wait for its end."""
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise CancelledError


@cache
def _pool(workers: int, threads: int) -> ThreadPoolExecutor:
    pool, started = ThreadPoolExecutor(workers), threading.Barrier(workers)

    def start(_: int) -> None:
        _set_own_threads(threads // workers)
        started.wait()

    list(pool.map(start, range(workers)))
    torch.set_num_threads(threads)
    return pool


def stop_spinning() -> None:
    """Have OpenMP's threads sleep when they wait. Spinning, they starve each other under load.

    `OMP_WAIT_POLICY` is read only when torch is imported, which may have been long ago. But GNU
    OpenMP also stops spinning while it has more threads than cores, so it is given an idle team.
    """
    chosen = any(name in os.environ for name in _WAIT_SETTINGS)
    if torch.get_num_threads() > 1 and hasattr(os, "sched_getaffinity") and not chosen:
        _form_idle_team()


@cache
def _form_idle_team() -> None:
    threads, formed = torch.get_num_threads(), threading.Event()

    def keep_team() -> None:
        try:
            _set_own_threads(len(os.sched_getaffinity(0)) + 1)
            torch.ones(2**17)
        finally:
            formed.set()
        threading.Event().wait()

    threading.Thread(target=keep_team, daemon=True).start()
    formed.wait()
    torch.set_num_threads(threads)


def _set_own_threads(count: int) -> None:
    """It also becomes the default of new threads, until another thread sets its own again."""
    # A thread takes that default when it first asks, which must not come later.
    torch.get_num_threads()
    torch.set_num_threads(count)


if hasattr(os, "register_at_fork"):
    # A child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)
