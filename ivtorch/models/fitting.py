"""EM for a whole extractor, from waveforms: first the UBMs, then the matrices."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ivtorch.config import EMConfig
from ivtorch.em import fit_em
from ivtorch.errors import require
from ivtorch.functional.batches import batch_indices, pad
from ivtorch.functional.blocks import Runs, starts_of
from ivtorch.models.extractor import Extractor
from ivtorch.models.gmm import Statistics
from ivtorch.progress import track

# An E-step has costs of its own, so this many batches of waveforms make one of statistics.
_BATCHES_JOINED = 16


@torch.no_grad()
def fit_extractor(
    extractor: Extractor,
    waveforms: Sequence[Tensor],
    config: EMConfig | None = None,
    seed: int = 0,
    ubm_waveforms: Sequence[Tensor] | None = None,
) -> None:
    """Fit whatever EM has not yet fitted. The UBMs use `ubm_waveforms` if there are any."""
    config = config or EMConfig()
    require(len(waveforms), "there are no clips to train on")
    if any(stream.ubm.em_iterations < config.ubm_iterations for stream in extractor):
        frames = _frames(extractor, _sample(ubm_waveforms or waveforms, config, seed), config, seed)
        for number, stream in enumerate(track(list(extractor), "Fitting UBMs")):
            fit_em(stream.ubm, _joined(frames.pop(0)), config.ubm_iterations, seed + number)
    if any(stream.variability.em_iterations < config.matrix_iterations for stream in extractor):
        statistics = _statistics(extractor, _sample(waveforms, config, seed), config, seed)
        for number, stream in enumerate(track(list(extractor), "Fitting matrices")):
            counts, sums, squares = zip(*statistics.pop(0), strict=True)
            fields = [_joined(field) for field in (counts, sums, squares) if field[0] is not None]
            batches = list(map(Statistics, *fields))
            fit_em(stream.variability, batches, config.matrix_iterations, seed + number)


def _sample(waveforms: Sequence[Tensor], config: EMConfig, seed: int) -> list[Tensor]:
    chosen = np.random.default_rng(seed).permutation(len(waveforms))[: config.clips]
    return [waveforms[index] for index in sorted(chosen)]


def _joined(parts: Sequence[Tensor]) -> list[Tensor]:
    starts = range(0, len(parts), _BATCHES_JOINED)
    return [torch.cat(list(parts[start : start + _BATCHES_JOINED])) for start in starts]


def _batches(
    extractor: Extractor, waveforms: Sequence[Tensor], description: str
) -> Iterator[tuple[list[int], Tensor, Tensor]]:
    for clips in track(batch_indices(waveforms), description):
        yield clips, *pad([waveforms[clip] for clip in clips], extractor.device)


def _draw(starts: Tensor, sizes: Tensor, clips: list[int], most: int | None, seed: int) -> Tensor:
    """Up to `most` of each clip's rows. The draw is keyed by the clip, whatever batch it is in."""
    return torch.cat(
        [
            start + torch.from_numpy(np.random.default_rng([seed, clip]).permutation(size)[:most])
            for start, size, clip in zip(starts.tolist(), sizes.tolist(), clips, strict=True)
        ]
    )


def _frames(
    extractor: Extractor, waveforms: Sequence[Tensor], config: EMConfig, seed: int
) -> list[list[Tensor]]:
    most = config.ubm_frames and math.ceil(config.ubm_frames / len(waveforms))
    kept: list[list[Tensor]] = [[] for _ in extractor]
    for clips, *batch in _batches(extractor, waveforms, "Features"):
        for frames, (features, lengths) in zip(kept, extractor.features(*batch), strict=True):
            starts = torch.arange(len(clips)) * features.shape[1]
            frames.append(features.flatten(0, 1)[_draw(starts, lengths, clips, most, seed)])
    return kept


def _statistics(
    extractor: Extractor, waveforms: Sequence[Tensor], config: EMConfig, seed: int
) -> list[list[Statistics]]:
    kept: list[list[Statistics]] = [[] for _ in extractor]
    for clips, padded, lengths in _batches(extractor, waveforms, "Statistics"):
        runs, counts = extractor.runs(lengths)
        if runs is not None:
            windows = _draw(
                len(clips) + starts_of(counts), counts, clips, config.windows_per_clip, seed
            )
            rows = torch.cat([torch.arange(len(clips)), windows])
            runs = Runs(runs.blocks, runs.first[rows], runs.size[rows])
        aligned = extractor.align(padded, lengths, runs)
        for statistics, stream, batch in zip(kept, extractor, aligned, strict=True):
            statistics.append(stream.observe(batch))
    return kept
