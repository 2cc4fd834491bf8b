"""Decoded audio stays in memory while there is room, and is read again from disk after that."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from threading import Lock

import torch
from torch import Tensor

from ivtorch.data.audio import RawFormat, read_audio
from ivtorch.runtime import ranks
from ivtorch.runtime.fingerprints import fingerprint, signature
from ivtorch.runtime.waveforms import Deferred, Waveform
from ivtorch.workspace import Workspace, read_tensors, write_tensors


class AudioHolder:
    """Ranks pool what they hold, so each takes its part of the workspace's limit."""

    def __init__(self, sample_rate: int, workspace: Workspace) -> None:
        self.sample_rate, self.workspace = sample_rate, workspace
        self._room, self._lock = workspace.memory / ranks.count(), Lock()

    def hold(
        self,
        path: Path,
        recording: Tensor,
        stretches: Sequence[tuple[int, int]],
        raw: RawFormat | None = None,
        first: int = 0,
    ) -> list[Waveform]:
        """Stretches of a file, in samples. The recording is its contents from sample `first` on."""
        stretches = [(start - first, end - first) for start, end in stretches]
        clips = [recording[start:end] for start, end in stretches]
        with self._lock:
            self._room -= sum(clip.nbytes for clip in clips)
            fits = self._room >= 0
        if fits:
            return [clip.clone() if len(clip) < len(recording) else clip for clip in clips]
        times = first / self.sample_rate, (first + len(recording)) / self.sample_rate
        read = partial(read_audio, path.absolute(), self.sample_rate, raw, *times)
        if len(clips) > 1:
            # Decoding it anew for each of its clips would take quadratic time.
            if not (decoded := self.workspace.path(fingerprint(recording))).exists():
                write_tensors(decoded, recording)
            read = partial(read_tensors, decoded)
        return [
            Deferred(len(clip), partial(_stretch, read, *stretch), signature(clip))
            for clip, stretch in zip(clips, stretches, strict=True)
        ]


def _stretch(read: partial[Tensor], start: int, end: int) -> Tensor:
    return torch.from_numpy(read()[start:end].numpy().copy())
