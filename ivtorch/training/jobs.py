"""What training a detector and fitting an extractor from files have in common."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from ivtorch.config import USUAL_FRAME_RATE, DetectorConfig, ModelConfig, Resources
from ivtorch.data.entries import Entry
from ivtorch.data.manifest import Manifest
from ivtorch.data.recordings import frame_dim_of
from ivtorch.data.sample_rate import choose_sample_rate
from ivtorch.inference.saving import require_free
from ivtorch.runtime.errors import require
from ivtorch.runtime.parsing import parse_config
from ivtorch.runtime.progress import note
from ivtorch.training.launch import launched
from ivtorch.workspace import Workspace

AnyConfig = DetectorConfig | str | Path | None
"""A config, a YAML file of one, or a name such as `huang`. None is `multistream`."""


def settled_config(config: AnyConfig) -> DetectorConfig:
    if isinstance(config, str | Path):
        return parse_config(DetectorConfig, [f"--config={config}"])[0]
    return config or DetectorConfig()


def for_input(model: ModelConfig, entries: Sequence[Entry], frame_rate: int | None) -> ModelConfig:
    """The model, made to take precomputed frames if the entries hold those."""
    if model.frame_dim:
        own = model.with_rate().sample_rate // model.frame_dim
        return model.for_frames(model.frame_dim, own if frame_rate is None else frame_rate)
    if not (dim := frame_dim_of(entries)):
        require(frame_rate is None, "a frame rate is for precomputed frames, and these are audio")
        return model
    frame_rate = USUAL_FRAME_RATE if frame_rate is None else frame_rate
    note(f"Precomputed frames of {dim} values, taken to come {frame_rate} times a second")
    return model.for_frames(dim, frame_rate)


def with_chosen_rate(model: ModelConfig, manifest: Manifest) -> ModelConfig:
    """With the sample rate that the labelled sounds need, unless it has one."""
    if model.sample_rate:
        return model
    rate, reason = choose_sample_rate(manifest)
    note(f"Sample rate: {rate} Hz" + f", since {reason}" * bool(reason))
    return replace(model, sample_rate=rate)


def check_job(out: str | Path | None, seed: int, resources: Resources) -> None:
    """What can be refused before any file is listed."""
    require(0 <= seed < 2**32, "the seed must be 0 to 4,294,967,295")
    if out is not None:
        require_free(Path(out))
        work = resources.work and Path(resources.work).resolve()
        require(
            not (work and work.is_relative_to(Path(out).resolve())),
            f"the work folder must lie outside {out}, where only the model may be",
        )


@contextmanager
def job(out: str | Path | None, resources: Resources) -> Iterator[tuple[Workspace, torch.device]]:
    """Run the block on every rank. Its cache lies beside `out` until it has succeeded."""
    unfinished = None if out is None else Path(f"{Path(out).resolve()}.unfinished")
    workspace = Workspace(resources.work or unfinished, resources.memory_gb)
    with launched(resources.trainer_arguments()) as device, workspace.job():
        yield workspace, device
    Workspace(unfinished).clear()
