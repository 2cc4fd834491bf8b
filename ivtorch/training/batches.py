"""The batches of any loader, as clips."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ivtorch.config import ModelConfig
from ivtorch.data.clips import Clips
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.fingerprints import fingerprint
from ivtorch.runtime.progress import track
from ivtorch.runtime.waveforms import Deferred, Waveform


@dataclass(frozen=True)
class Batch:
    """This rank's clips. It is no tuple, or DDP would move held audio onto the GPU."""

    waveforms: Sequence[Waveform]
    targets: Tensor | None
    """`(B, K)`."""

    @staticmethod
    def of(batch: Any, classes: int, frame_dim: int = 0) -> "Batch":
        """From `waveforms`, `(waveforms, targets)` or `(waveforms, targets, lengths)`.

        Waveforms are a list of clips, or a tensor `(B, S)` or `(B, 1, S)` in which, without
        lengths, trailing zeros are padding. Targets are 0/1 rows `(B, K)` or class numbers `(B,)`.
        Precomputed frames of `frame_dim` values stay whole.
        """
        fields = [batch] if isinstance(batch, Tensor) else batch
        require(
            isinstance(fields, Sequence) and 1 <= len(fields) <= 3,
            "a batch must be (waveforms, targets) or (waveforms, targets, lengths)",
        )
        waveforms: Any = fields[0]
        targets, lengths = [*fields[1:], None, None][:2]
        padded = isinstance(waveforms, Tensor)
        clips = [x if isinstance(x, Deferred) else _mono(x) for x in waveforms]
        if padded or lengths is not None:
            if lengths is None:
                lengths = [_unpadded_length(clip, frame_dim or 1) for clip in clips]
            clips = [x[:n] for x, n in zip(clips, lengths, strict=True)]  # type: ignore[index]
        return Batch(clips, None if targets is None else _rows(targets, len(clips), classes))

    def labelled(self) -> Tensor:
        require(
            self.targets is not None, "a batch must be (waveforms, targets), but has no targets"
        )
        return self.targets  # type: ignore[return-value]


def _mono(waveform: Any) -> Tensor:
    samples = torch.as_tensor(waveform)
    require(
        samples.is_floating_point() and samples.numel() and samples.shape[:-1] in ((), (1,)),
        "a batch must be (waveforms, targets), each waveform being mono floats (samples,); "
        f"one is {samples.dtype} {tuple(samples.shape)}",
    )
    return samples.flatten().float().cpu()


def _unpadded_length(clip: Any, unit: int) -> int:
    length = len(np.trim_zeros(clip.numpy(force=True), "b")) or len(clip)
    return length + -length % unit


def _rows(targets: Any, clips: int, classes: int) -> Tensor:
    rows = torch.as_tensor(targets).cpu()
    if rows.ndim == 1 and classes == 1:
        rows = rows[:, None]
    elif rows.ndim == 1 and not rows.is_floating_point():
        require(((rows >= 0) & (rows < classes)).all(), f"class numbers must be 0 to {classes - 1}")
        rows = torch.nn.functional.one_hot(rows.long(), classes)
    require(
        rows.shape == (clips, classes),
        f"targets must be {(clips, classes)} or class numbers, not {tuple(rows.shape)}",
    )
    return rows.float()


def read_loader(
    batches: Iterable[Any], labels: Sequence[str], model: ModelConfig, memory: float
) -> tuple[Clips, int]:
    """One pass over every rank's loader: its clips, and how many batches it has.

    Clips are chosen and ordered by their hashes. So they are the same however they were shuffled
    or sharded, a sampler's repeats count once, and those within `memory` bytes are a fair sample.
    """
    kept: dict[str, tuple[Tensor, Tensor]] = {}
    keys: list[str] = []
    room, count = memory / ranks.count(), 0
    for given in track(batches, "Reading the loader"):
        batch, count = Batch.of(given, len(labels), model.frame_dim), count + 1
        for waveform, targets in zip(batch.waveforms, batch.labelled(), strict=True):
            samples = _mono(waveform).detach().clone()
            require(samples.isfinite().all(), "the loader gives NaN or infinite samples")
            if (key := fingerprint([samples, targets])) not in kept:
                kept[key], room = (samples, targets.clone()), room - samples.nbytes
                heapq.heappush(keys, key)
            while room < 0 and len(keys) > 2:
                room += kept.pop(heapq.heappop(keys))[0].nbytes
    shares, counts = zip(*ranks.gather((kept, count)), strict=True)
    everyone = {key: clip for share in shares for key, clip in share.items()}
    clips = [everyone[key] for key in sorted(everyone)]
    targets = torch.cat([torch.zeros(0, len(labels)), *(rows[None] for _, rows in clips)])
    waveforms = [samples for samples, _ in clips]
    return Clips(waveforms, targets, labels, model.sample_rate), min(counts)
