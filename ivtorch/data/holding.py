"""Decoded audio stays in memory while there is room, and is read again from disk after that."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ivtorch.data.audio import InMemory, RawFormat, Source, read_audio
from ivtorch.data.frames import Frames
from ivtorch.runtime import ranks
from ivtorch.runtime.fingerprints import fingerprint, signature
from ivtorch.runtime.waveforms import Deferred, Waveform
from ivtorch.workspace import Store, Workspace


class AudioHolder:
    """Keeps the clips that `read_clips` cuts.

    Ranks pool what they hold, so each takes its part of the workspace's limit.

    Args:
        sample_rate: Audio is converted to this rate, in hertz.
        workspace: Has the limit, and the folder for what does not fit.
    """

    def __init__(self, sample_rate: int, workspace: Workspace) -> None:
        self.sample_rate, self._store = sample_rate, Store(workspace, 1 / ranks.count())

    def hold(
        self,
        path: Source,
        recording: Tensor,
        stretches: Sequence[tuple[int, int]],
        raw: RawFormat | None = None,
        first: int = 0,
    ) -> list[Waveform]:
        """Stretches of a file, in samples. The recording is its contents from sample `first` on."""
        stretches = [(start - first, end - first) for start, end in stretches]
        if isinstance(path, Frames):
            stretches = [_whole_frames(*x, path.dim, len(recording)) for x in stretches]
        clips = [recording[start:end] for start, end in stretches]
        if self._store.has_room(sum(clip.nbytes for clip in clips)):
            return [clip.clone() if len(clip) < len(recording) else clip for clip in clips]
        times = first / self.sample_rate, (first + len(recording)) / self.sample_rate
        source = path.absolute() if isinstance(path, Path) else path
        read: Callable[[], Tensor] = partial(read_audio, source, self.sample_rate, raw, *times)
        # Decoding it anew for each clip would take quadratic time, and a Dataset may vary.
        if len(clips) > 1 or isinstance(path, InMemory | Frames):
            read = self._store.on_disk(fingerprint(recording), recording)
        return [
            Deferred(len(clip), partial(_stretch, read, *stretch), signature(clip))
            for clip, stretch in zip(clips, stretches, strict=True)
        ]


def _whole_frames(start: int, end: int, dim: int, length: int) -> tuple[int, int]:
    start = min(round(start / dim) * dim, length - dim)
    return start, min(max(round(end / dim) * dim, start + dim), length)


def _stretch(read: Callable[[], Tensor], start: int, end: int) -> Tensor:
    return torch.from_numpy(read()[start:end].numpy().copy())
