"""EM for a whole extractor, from waveforms: first the UBMs, then the matrices."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ivtorch.config import EMConfig
from ivtorch.em import EMModel, fit_em
from ivtorch.features.pretrained import keeping_frames
from ivtorch.functional.batches import batch_indices, pad
from ivtorch.functional.blocks import Runs, starts_of
from ivtorch.models.extractor import Extractor
from ivtorch.models.gmm import Statistics
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.fingerprints import fingerprint
from ivtorch.runtime.modes import evaluating
from ivtorch.runtime.progress import track
from ivtorch.runtime.threads import side_by_side
from ivtorch.runtime.waveforms import Waveform, load_ahead
from ivtorch.workspace import Store, Workspace

# An E-step has costs of its own, so small batches are joined up to this many values.
_JOINED_FRAMES, _JOINED_STATISTICS = 2**20, 2**23


Parts = Sequence[tuple[Tensor, ...]]
"""What each stream makes of one batch of clips."""
Report = Callable[[str, list[float]], None]
"""Is given a model's name, such as `ubm_0`, and the objective of each of its iterations."""


@torch.no_grad()
def fit_extractor(
    extractor: Extractor,
    waveforms: Sequence[Waveform],
    config: EMConfig | None = None,
    seed: int = 0,
    ubm_waveforms: Sequence[Waveform] | None = None,
    workspace: Workspace | None = None,
    report: Report = lambda name, objectives: None,
) -> None:
    """Fit whatever EM has not yet fitted. The UBMs use `ubm_waveforms` if there are any.

    Under `torch.distributed` every rank makes the same call, and they share the work.
    """
    config, workspace = config or EMConfig(), workspace or Workspace()
    require(len(waveforms), "there are no clips to train on")
    for_ubms, for_matrices = (
        _sample(x, config, seed) for x in (ubm_waveforms or waveforms, waveforms)
    )

    objectives: dict[str, list[float]] = {}

    def fit(
        name: str,
        models: Sequence[EMModel],
        iterations: int,
        key: str,
        measure: Callable[[], "_Batches"],
    ) -> None:
        keys = [f"{key}-{name}-{number}-of-{iterations}" for number in range(len(models))]
        for model, own in zip(models, keys, strict=True):
            if state := workspace.load(own):
                model.load_state_dict(state)
        if min(int(model.em_iterations) for model in models) < iterations:
            batches = measure()

            def one(n: int) -> list[float]:
                own, keep = replace(batches, stream=n), partial(workspace.save, keys[n])
                return fit_em(models[n], own, iterations, seed + n, keep)

            # Ranks have to exchange their sums in one order.
            runs = side_by_side(one, range(len(models)), None if ranks.together() else extractor)
            for number, more in enumerate(track(runs, f"Fitting each {name}", len(models))):
                objectives.setdefault(f"{name}_{number}", []).extend(more)

    def key(setting: object, clips: Sequence[Waveform]) -> str:
        model = extractor.config
        settings = [model.streams, model.sample_rate, model.window, model.window_hop, setting, seed]
        state = [x.flatten().cpu() for x in extractor.state_dict().values()]
        return workspace.key(settings, [*_probe(extractor), *state, *clips])

    most = config.ubm_frames and math.ceil(config.ubm_frames / len(for_ubms))

    def frames() -> _Batches:
        measure = partial(_frames, extractor, most, seed)
        held = _hold(workspace, ubm_key, extractor, for_ubms, measure, "Features")
        return _Batches(held, extractor.device, lambda values: values, _JOINED_FRAMES)

    def statistics(key: str) -> _Batches:
        measure = partial(_statistics, extractor, config.windows_per_clip, seed)
        held = _hold(workspace, key, extractor, for_matrices, measure, "Statistics")
        return _Batches(held, extractor.device, Statistics, _JOINED_STATISTICS)

    matrices, last = [stream.variability for stream in extractor], config.matrix_iterations
    done, every = min(int(x.em_iterations) for x in matrices), config.realign_every or last
    with evaluating(extractor), keeping_frames(extractor, workspace):
        ubm_key = key(["frames", most], for_ubms)
        fit("ubm", [s.ubm for s in extractor], config.ubm_iterations, ubm_key, frames)
        for end in (x for x in (*range(every, last, every), last) if x > done):
            alignment = key(
                ["statistics", config.windows_per_clip, (end - 1) // every], for_matrices
            )
            aligned = cache(partial(statistics, alignment))
            fit("matrix", matrices, end, alignment, aligned)
            if end < last:
                _realign(extractor, aligned, workspace, alignment, end)
    for name, values in objectives.items():
        report(name, values)


def _realign(
    extractor: Extractor,
    aligned: Callable[[], "_Batches"],
    workspace: Workspace,
    key: str,
    iteration: int,
) -> None:
    """Move each UBM's means to its matrix's origin, which outdates the statistics of this key."""
    own = f"{key}-origins-at-{iteration}"
    if (origins := workspace.load(own)) is None:
        streams = enumerate(extractor)
        origins = [s.variability.origin(replace(aligned(), stream=n)) for n, s in streams]
        workspace.save(own, origins)
    for stream, origin in zip(extractor, origins, strict=True):
        stream.ubm.mixture.shift(origin[: stream.dim].to(stream.device))
    ranks.wait()
    spilled = workspace.path(f"{key}-{'[0-9a-f]' * 32}")
    for path in spilled.parent.glob(spilled.name):
        # Windows keeps a file that is still mapped.
        with suppress(OSError):
            path.unlink()


def _sample(waveforms: Sequence[Waveform], config: EMConfig, seed: int) -> list[Waveform]:
    chosen = np.random.default_rng(seed).permutation(len(waveforms))[: config.clips]
    return [waveforms[index] for index in sorted(chosen)]


def _probe(extractor: Extractor) -> list[Tensor]:
    """The features and posteriors of a fixed sound, which show a change in a user's own code."""
    sound = torch.randn(extractor.config.sample_rate, generator=torch.Generator().manual_seed(0))
    audio = pad([sound], extractor.device)
    aligned = (stream.aligner(*audio) for stream in extractor if stream.aligner is not None)
    return [x.flatten().cpu() for x, _ in (*extractor.features(*audio), *aligned)]


def _hold(
    workspace: Workspace,
    key: str,
    extractor: Extractor,
    waveforms: Sequence[Waveform],
    measure: Callable[[list[int], Tensor, Tensor], Parts],
    description: str,
) -> list[Callable[[], Parts]]:
    """The measures of this rank's clips, batch by batch.

    Clips are shared out before they are batched, since a GPU's batches are too few to go round.
    """
    mine = ranks.share(sorted(range(len(waveforms)), key=lambda clip: -len(waveforms[clip])))
    places = batch_indices([waveforms[clip] for clip in mine], extractor.device)
    batches = [[mine[place] for place in batch] for batch in places]
    store, keys = Store(workspace), [f"{key}-{fingerprint(clips)}" for clips in batches]
    held = {
        n: found for n, own in enumerate(keys) if workspace.folder and (found := store.find(own))
    }
    missing = [n for n in range(len(batches)) if n not in held]
    audio = load_ahead([waveforms[clip] for clip in batches[n]] for n in missing)
    inputs = zip((batches[n] for n in missing), audio, strict=True)
    measured = side_by_side(
        lambda x: measure(x[0], *pad(x[1], extractor.device)), inputs, extractor
    )
    for n, parts in zip(track(missing, description), measured, strict=True):
        fits = store.has_room(sum(x.nbytes for part in parts for x in part))
        held[n] = partial(list, parts) if fits else store.on_disk(keys[n], parts)
    return [held[n] for n in range(len(batches))]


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
    pairs = zip(extractor, extractor.features(padded, lengths), strict=True)
    for stream, (features, counts) in pairs:
        if (mask := stream.mask(padded, lengths, features, counts)) is None:
            rows = _draw(torch.arange(len(clips)) * features.shape[1], counts, clips, most, seed)
        else:
            active, sizes = mask.flatten().nonzero()[:, 0], mask.sum(1)
            rows = active[_draw(starts_of(sizes), sizes, clips, most, seed)]
        if (posteriors := stream.posteriors(padded, lengths, features, counts)) is not None:
            features = torch.cat([features, posteriors], 2)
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
