"""EM for a whole extractor, from waveforms: first the UBMs, then the matrices."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ivtorch.config import EMConfig
from ivtorch.em import EMModel, fit_em
from ivtorch.functional.batches import batch_indices, pad
from ivtorch.functional.blocks import Runs, starts_of
from ivtorch.models.extractor import Extractor
from ivtorch.models.gmm import Statistics
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import track
from ivtorch.runtime.waveforms import Waveform, load_ahead
from ivtorch.workspace import BatchCache, Job, Parts, Workspace

# An E-step has costs of its own, so small batches are joined up to this many values.
_JOINED_FRAMES, _JOINED_STATISTICS = 2**20, 2**23


@torch.no_grad()
def fit_extractor(
    extractor: Extractor,
    waveforms: Sequence[Waveform],
    config: EMConfig | None = None,
    seed: int = 0,
    ubm_waveforms: Sequence[Waveform] | None = None,
    workspace: Workspace | None = None,
) -> None:
    """Fit whatever EM has not yet fitted. The UBMs use `ubm_waveforms` if there are any.

    Under `torch.distributed` every rank makes the same call, and they share the work.
    """
    config, workspace = config or EMConfig(), workspace or Workspace()
    require(len(waveforms), "there are no clips to train on")
    for_ubms, for_matrices = (
        _sample(x, config, seed) for x in (ubm_waveforms or waveforms, waveforms)
    )
    settings = (_identity(extractor), config.windows_per_clip, seed)
    job = workspace.job(settings, config, extractor.state_dict(), for_ubms, for_matrices)
    ubms, matrices = [s.ubm for s in extractor], [s.variability for s in extractor]

    if _resume(job, "ubm", ubms) < config.ubm_iterations:
        most = config.ubm_frames and math.ceil(config.ubm_frames / len(for_ubms))
        cache = BatchCache(workspace, "frames", settings, most)
        held = _hold(
            cache, extractor, for_ubms, partial(_frames, extractor, most, seed), "Features"
        )
        frames = _Batches(held, extractor.device, lambda values: values, _JOINED_FRAMES)
        _fit(job, "ubm", ubms, frames, config.ubm_iterations, seed)
        del held, frames
    if _resume(job, "matrix", matrices) < config.matrix_iterations:
        cache = BatchCache(workspace, "statistics", settings, [ubm.state_dict() for ubm in ubms])
        measure = partial(_statistics, extractor, config.windows_per_clip, seed)
        held = _hold(cache, extractor, for_matrices, measure, "Statistics")
        statistics = _Batches(held, extractor.device, Statistics, _JOINED_STATISTICS)
        _fit(job, "matrix", matrices, statistics, config.matrix_iterations, seed)


def _sample(waveforms: Sequence[Waveform], config: EMConfig, seed: int) -> list[Waveform]:
    chosen = np.random.default_rng(seed).permutation(len(waveforms))[: config.clips]
    return [waveforms[index] for index in sorted(chosen)]


def _identity(extractor: Extractor) -> list[object]:
    """What the features depend on. Those of a probe also show a change in a user's own code."""
    config = extractor.config
    probe = torch.randn(config.sample_rate, generator=torch.Generator().manual_seed(0))
    features = list(extractor.features(*pad([probe], extractor.device)))
    return [config.streams, config.sample_rate, config.window, config.window_hop, features]


def _resume(job: Job, name: str, models: Sequence[EMModel]) -> int:
    """Take up any saved progress. Returns the fewest iterations that a model has had."""
    for number, model in enumerate(models):
        if state := job.load(f"{name}-{number}"):
            model.load_state_dict(state)
    return min(int(model.em_iterations) for model in models)


def _fit(
    job: Job, name: str, models: Sequence[EMModel], batches: "_Batches", iterations: int, seed: int
) -> None:
    for number, model in enumerate(track(models, f"Fitting each {name}")):
        batches.stream = number
        fit_em(model, batches, iterations, seed + number, partial(job.save, f"{name}-{number}"))


def _hold(
    cache: BatchCache,
    extractor: Extractor,
    waveforms: Sequence[Waveform],
    measure: Callable[[list[int], Tensor, Tensor], Parts],
    description: str,
) -> list[Callable[[], Parts]]:
    """Each stream's measures of this rank's batches, which are the same for any ranks."""
    batches = ranks.share(batch_indices(waveforms, extractor.device))
    inputs = [(clips, [waveforms[clip] for clip in clips]) for clips in batches]
    held = {n: found for n, batch in enumerate(inputs) if (found := cache.find(batch))}
    missing = [n for n in range(len(inputs)) if n not in held]
    audio = load_ahead(inputs[n][1] for n in missing)
    for n, clips in zip(track(missing, description), audio, strict=True):
        held[n] = cache.hold(inputs[n], measure(batches[n], *pad(clips, extractor.device)))
    return [held[n] for n in range(len(inputs))]


@dataclass
class _Batches:
    """One stream's EM batches, read anew in each iteration."""

    held: list[Callable[[], Parts]]
    device: torch.device
    make: Callable[..., Any]
    size: int
    stream: int = 0

    def __iter__(self) -> Iterator[Any]:
        waiting, size = [], 0
        for number, read in enumerate(self.held, 1):
            waiting.append(part := read()[self.stream])
            size += sum(x.numel() for x in part)
            if size >= self.size or number == len(self.held):
                fields = zip(*waiting, strict=True)
                yield self.make(*(torch.cat([x.to(self.device) for x in f]) for f in fields))
                waiting, size = [], 0


def _draw(starts: Tensor, sizes: Tensor, clips: list[int], most: int | None, seed: int) -> Tensor:
    """Up to `most` of each clip's rows. The draw is keyed by the clip, whatever batch it is in."""
    return torch.cat(
        [
            start + torch.from_numpy(np.random.default_rng([seed, clip]).permutation(size)[:most])
            for start, size, clip in zip(starts.tolist(), sizes.tolist(), clips, strict=True)
        ]
    )


def _frames(
    extractor: Extractor,
    most: int | None,
    seed: int,
    clips: list[int],
    padded: Tensor,
    lengths: Tensor,
) -> Parts:
    kept = []
    for features, counts in extractor.features(padded, lengths):
        rows = _draw(torch.arange(len(clips)) * features.shape[1], counts, clips, most, seed)
        kept.append((features.flatten(0, 1).index_select(0, rows.to(features.device)),))
    return kept


def _statistics(
    extractor: Extractor, windows: int, seed: int, clips: list[int], padded: Tensor, lengths: Tensor
) -> Parts:
    runs, counts = extractor.runs(lengths)
    if runs is not None:
        drawn = _draw(len(clips) + starts_of(counts), counts, clips, windows, seed)
        rows = torch.cat([torch.arange(len(clips)), drawn])
        runs = Runs(runs.blocks, runs.first[rows], runs.size[rows])
    pairs = zip(extractor, extractor.align(padded, lengths, runs), strict=True)
    return [
        tuple(field.contiguous() for field in stream.observe(statistics) if field is not None)
        for stream, statistics in pairs
    ]
