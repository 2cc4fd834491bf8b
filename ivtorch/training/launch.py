"""Starting the ranks, through Lightning, before the first file is read; and ending them."""

import atexit
import logging
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning_fabric.utilities.distributed import _destroy_dist_connection
from pytorch_lightning import Callback
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.strategies.launchers import _MultiProcessingLauncher

from ivtorch.runtime import ranks
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import note
from ivtorch.training.trainers import new_trainer

# Seconds that another rank holds its message back: the first, failing alike, ends it before.
_GRACE = 3


@contextmanager
def launched(options: Mapping[str, Any] | None = None) -> Iterator[torch.device]:
    """Run the block on every rank, each a new run of this program. It is given its device.

    Every `Trainer` with these options then finds its ranks running.
    """
    with quiet():
        trainer = new_trainer(options)
        strategy = trainer.strategy
        if trainer.world_size > 1 and not ranks.joined():
            require(
                not isinstance(strategy.launcher, _MultiProcessingLauncher),
                "several devices need the strategy ddp, from a script and not from a notebook",
            )
            if "SLURM_JOB_ID" in os.environ and not strategy.launcher:
                note(f"Waiting for all {trainer.world_size} tasks, which srun must have started")
            if isinstance(strategy, DDPStrategy):
                strategy._timeout = ranks.PATIENCE
            if strategy.launcher:
                strategy.launcher.launch(lambda: None)
            strategy.setup_environment()
    require(
        trainer.world_size == ranks.count(),
        f"the job has {ranks.count()} processes, but its options name {trainer.world_size} devices",
    )
    device, processes = strategy.root_device, getattr(strategy.launcher, "procs", ())
    note(f"Running on {ranks.count()} × {device.type.upper()}")
    try:
        with _exit_on_sigterm():
            yield device
            ranks.wait()
    except BaseException as error:
        # That exit handler waits for the other ranks, which under NCCL may never come.
        atexit.unregister(_destroy_dist_connection)
        lost = isinstance(error, RuntimeError) and "by peer" in str(error)
        if not ranks.first() and isinstance(error, Exception):
            time.sleep(_GRACE * (1 + lost))
        for process in processes:
            process.kill()
        if lost:
            raise InputError("another rank has stopped") from None
        raise


@contextmanager
def _exit_on_sigterm() -> Iterator[None]:
    """As an exception, so that the other ranks are ended too."""

    def leave(number: int, _: Any) -> None:
        raise SystemExit(128 + number)

    ours = _in_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if ours:
        signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


class KeepSigterm(Callback):
    """Lightning's handler would exit with success, or wait for ranks that got no signal."""

    def on_fit_start(self, *_: Any) -> None:
        self.handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, *_: Any) -> None:
        if _in_main_thread() and self.handler is not None:
            signal.signal(signal.SIGTERM, self.handler)


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def quiet() -> Iterator[None]:
    """Hold back Lightning's tips, which concern a `Trainer` that the caller never sees."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="pytorch_lightning|lightning_fabric")
        try:
            for logger in loggers:
                logger.setLevel(logging.WARNING)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)
