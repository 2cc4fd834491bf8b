"""A `Trainer` from options that may be plain text, on the devices that the job was given."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from lightning_fabric.plugins.environments import LightningEnvironment, SLURMEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint

from ivtorch.runtime import ranks
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.plugins import construct

LAYOUT = ("accelerator", "devices", "num_nodes", "strategy", "plugins")
"""The options that say where a job runs, and leave its result as it is."""

_HOMES = {
    "callbacks": "pytorch_lightning.callbacks",
    "logger": "pytorch_lightning.loggers",
    "plugins": "pytorch_lightning.plugins",
    "profiler": "pytorch_lightning.profilers",
    "strategy": "pytorch_lightning.strategies",
}
_LISTS = ("callbacks", "plugins")


def new_trainer(
    options: Mapping[str, Any] | None,
    callbacks: Sequence[Callback] = (),
    plugins: Sequence[Any] = (),
) -> Trainer:
    """By default it prints and writes nothing, and never resumes from a checkpoint by itself."""
    arguments = _with_layout(built(options))
    arguments["callbacks"] = [*arguments["callbacks"], *callbacks]
    arguments["plugins"] = [*arguments["plugins"], *plugins]
    defaults: dict[str, Any] = {
        "num_sanity_val_steps": 0,
        "logger": False,
        "enable_model_summary": False,
        "enable_progress_bar": any("ProgressBar" in repr(x) for x in arguments["callbacks"]),
    }
    if any(isinstance(x, Checkpoint) for x in arguments["callbacks"]):
        arguments["enable_checkpointing"] = True
    arguments.setdefault("enable_checkpointing", False)
    try:
        trainer = Trainer(**defaults | arguments)
    except (TypeError, ValueError, RuntimeError, ImportError, MisconfigurationException) as error:
        raise InputError(f"the Trainer's options do not work: {error}") from None
    require_full_weights(trainer)
    # Under SLURM it would take up any hpc_ckpt_*.ckpt that another job left in the folder.
    trainer._checkpoint_connector._user_managed = True
    return trainer


def require_full_weights(trainer: Trainer) -> None:
    require(
        "16" not in str(trainer.precision) or "mixed" in str(trainer.precision),
        f"the UBMs need 32-bit weights: use bf16-mixed or 16-mixed, not {trainer.precision}",
    )


def built(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """With a new object for each class that is named, and with callbacks and plugins in lists.

    A class is named by its path, or by its bare name if it is Lightning's, or as `{class_path:
    ..., init_args: {...}}`.
    """
    arguments = dict(options or {})
    for name, home in _HOMES.items():
        given = arguments.get(name)
        items = list(given) if isinstance(given, list | tuple) else [given] * (given is not None)
        made = [_made(item, home, {}) for item in items]
        if name in _LISTS or made:
            arguments[name] = made if name in _LISTS or made[1:] else made[0]
    require(
        all(isinstance(x, Callback) for x in arguments["callbacks"]),
        "trainer.callbacks must name subclasses of Lightning's Callback",
    )
    return arguments


def _made(item: Any, home: str, more: Mapping[str, Any]) -> Any:
    if isinstance(item, Mapping):
        own = {k: x for k, x in item.items() if k not in ("class_path", "init_args")}
        require("class_path" in item, f"{dict(item)} needs a class_path")
        return _made(item["class_path"], home, {**item.get("init_args", {}), **own, **more})
    # Lower case is for Lightning's own names, such as ddp.
    if not isinstance(item, str) or not item.rpartition(".")[2][:1].isupper():
        require(not more, f"{item!r} takes no arguments; name a class")
        return item
    try:
        return construct(item if "." in item else f"{home}.{item}", **more)
    except (ImportError, MisconfigurationException) as error:
        raise InputError(f"cannot make {item}: {error}") from None


def _with_layout(arguments: dict[str, Any]) -> dict[str, Any]:
    """By default one GPU, or else the CPU; or the processes that `torchrun` or `srun` started."""
    total, local = ranks.count(), ranks.count()
    if "LOCAL_WORLD_SIZE" in os.environ:
        local = int(os.environ["LOCAL_WORLD_SIZE"])
        total = int(os.environ.get("WORLD_SIZE", local))
    elif SLURMEnvironment.detect():
        tasks, nodes = (int(os.environ.get(x, 1)) for x in ("SLURM_NTASKS", "SLURM_NNODES"))
        devices = arguments.get("devices")
        if tasks > 1:
            total, local = tasks, max(1, tasks // nodes)
            asked = len(devices) if isinstance(devices, list) else devices
            require(
                asked in (None, "auto", local)
                and total == local * arguments.get("num_nodes", nodes),
                f"SLURM started {tasks} tasks on {nodes} nodes: give every node as many, and "
                f"leave out --devices and --trainer.num_nodes, or make them {local} and {nodes}",
            )
            arguments["devices"] = devices if isinstance(devices, list) else local
            if nodes == 1:
                # Lightning refuses --ntasks without it.
                os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(tasks))
        elif not arguments["plugins"]:
            # One task starts its own ranks, as it would without SLURM.
            arguments["plugins"] = [LightningEnvironment()]
    accelerator = "cuda" if torch.cuda.is_available() else "cpu"
    return {"accelerator": accelerator, "devices": local, "num_nodes": total // local} | arguments
