"""Starting the ranks, through Lightning, before the first file is read."""

import logging
import os
import signal
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from lightning_fabric import Fabric
from lightning_fabric.strategies import DDPStrategy
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Trainer

from ivtorch.runtime import ranks
from ivtorch.runtime.errors import InputError

# A rank may wait this long for the others, while one of them fits a baseline, say.
_PATIENCE = timedelta(hours=12)
# Seconds that another rank holds its message back: the first, failing alike, ends it before.
_GRACE = 3


class Machine(NamedTuple):
    device: torch.device
    """This rank's."""
    trainer: dict[str, Any]
    """Arguments for each `Trainer` of the job."""


def trainer_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """With the defaults: no output of Lightning's own, and one GPU or what `torchrun` started."""
    local = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    defaults = {
        "accelerator": "cuda" if torch.cuda.is_available() else "cpu",
        "devices": local or 1,
        "num_nodes": int(os.environ.get("WORLD_SIZE", local)) // local if local else 1,
        "num_sanity_val_steps": 0,
        "logger": False,
        "enable_model_summary": False,
        "enable_progress_bar": False,
    }
    return defaults | dict(options or {})


@contextmanager
def launched(options: Mapping[str, Any] | None = None) -> Iterator[Machine]:
    """Run the block on every rank. As under a `Trainer`, each is a new run of this program."""
    options = trainer_options(options)
    with quiet():
        try:
            trainer = Trainer(**options)
        except (TypeError, ValueError, RuntimeError, MisconfigurationException) as error:
            raise InputError(f"the Trainer's options do not work: {error}") from None
        if trainer.world_size == 1 or ranks.joined():
            device, launcher = trainer.strategy.root_device, None
        else:
            layout = {name: options[name] for name in ("accelerator", "devices", "num_nodes")}
            fabric = Fabric(strategy=DDPStrategy(timeout=_PATIENCE), **layout)
            fabric.launch()
            device, launcher = fabric.device, fabric.strategy.launcher
    try:
        yield Machine(device, options)
        ranks.gather(None)
    except BaseException as error:
        lost = isinstance(error, RuntimeError) and "by peer" in str(error)
        if not ranks.first():
            time.sleep(_GRACE * (1 + lost))
        for process in getattr(launcher, "procs", ()):
            process.send_signal(signal.SIGKILL)
        if lost:
            raise InputError("another rank has stopped") from None
        raise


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
