"""The extractor: every stream's vectors, joined, for whole clips and for their windows."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from ivtorch.config import ModelConfig
from ivtorch.features.mel import compute_each
from ivtorch.functional.blocks import Runs, ragged_range, starts_of
from ivtorch.functional.transfer import sent
from ivtorch.models.gmm import Statistics
from ivtorch.models.stream import Stream, occupancy
from ivtorch.runtime.errors import require
from ivtorch.runtime.memory import keep_freed_memory
from ivtorch.runtime.threads import stop_spinning


class Embeddings(NamedTuple):
    """What back-ends score. E is the extractor's `embedding_size`."""

    clips: Tensor
    """`(B, E)`."""
    windows: Tensor
    """`(M, E)`: those of all clips, end to end."""
    window_counts: Tensor
    """`(B,)`, on the CPU."""

    def select(self, indices: Tensor) -> "Embeddings":
        counts = self.window_counts[indices]
        clip, place = ragged_range(counts)
        rows = starts_of(self.window_counts)[indices][clip] + place
        windows = self.windows.index_select(0, sent(rows, self.windows.device))
        return Embeddings(self.clips[sent(indices, self.clips.device)], windows, counts)

    def to(self, device: torch.device | str) -> "Embeddings":
        return Embeddings(self.clips.to(device), self.windows.to(device), self.window_counts)

    def each(self) -> list["Embeddings"]:
        """One for each clip."""
        windows = self.windows.split(self.window_counts.tolist())
        return list(map(Embeddings, self.clips.split(1), windows, self.window_counts.split(1)))

    @staticmethod
    def join(parts: Sequence["Embeddings"]) -> "Embeddings":
        return Embeddings(*map(torch.cat, zip(*parts, strict=True)))


class Extractor(nn.Module):
    """An ordinary layer from waveforms to i-vectors, once `fit_extractor` has run."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        # Every job begins with an extractor, and even building one is slow while threads spin.
        stop_spinning()
        keep_freed_memory()
        self.config = config = config.with_rate()
        self.streams = nn.ModuleList(Stream(s, config.sample_rate) for s in config.streams)
        self.out_features = sum(stream.rank for stream in config.streams)
        components = sum(stream.components for stream in config.streams)
        self.embedding_size = self.out_features + components * config.occupancy

    def __iter__(self) -> Iterator[Stream]:
        return cast(Iterator[Stream], iter(self.streams))

    @property
    def device(self) -> torch.device:
        return next(iter(self)).device

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Each stream's i-vector at length one, joined: `(B, S)` → `(B, out_features)`."""
        lengths = checked_lengths(waveforms, lengths)
        return self.vectors(self.align(waveforms, lengths, None))

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """A block without gradients or changes of parameters, in which many calls are cheaper."""
        with torch.no_grad(), ExitStack() as stack:
            for stream in self:
                stack.enter_context(stream.variability.unchanged())
            yield

    def embed(self, waveforms: Tensor, lengths: Tensor | None = None) -> Embeddings:
        """The i-vectors and occupancies of each clip and of its windows."""
        lengths = checked_lengths(waveforms, lengths)
        runs, window_counts = self.runs(lengths)
        vectors = self.vectors(self.align(waveforms, lengths, runs), self.config.occupancy)
        return Embeddings(vectors[: len(lengths)], vectors[len(lengths) :], window_counts)

    def runs(self, lengths: Tensor) -> tuple[Runs | None, Tensor]:
        """The whole clips followed by their windows, and how many windows each has."""
        if self.config.window is None:
            return None, torch.zeros_like(lengths)
        hop = self.config.window_hop
        blocks = (lengths / (hop * self.config.sample_rate)).round().long().clamp(min=1)
        return Runs.whole(blocks).with_windows(round(self.config.window / hop))

    def features(self, waveforms: Tensor, lengths: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        return compute_each([stream.features for stream in self], waveforms, lengths)

    def align(self, waveforms: Tensor, lengths: Tensor, runs: Runs | None) -> Iterator[Statistics]:
        for stream, features in zip(self, self.features(waveforms, lengths), strict=True):
            yield stream.statistics(waveforms, lengths, runs, features)

    def vectors(self, aligned: Iterable[Statistics], with_occupancy: bool = False) -> Tensor:
        """From every stream's statistics."""
        ivectors, occupancies = [], []
        for stream, statistics in zip(self, aligned, strict=True):
            ivector = stream.variability(stream.observe(statistics))
            ivectors.append(nn.functional.normalize(ivector, eps=1e-6))
            if with_occupancy:
                occupancies.append(occupancy(statistics.counts))
        return torch.cat(ivectors + occupancies, 1)


def checked_lengths(waveforms: Tensor, lengths: Tensor | None) -> Tensor:
    """The clips' lengths on the CPU, where indexing is worked out; by default, the full ones."""
    require(
        waveforms.ndim == 2, f"waveforms must be (clips, samples), not {tuple(waveforms.shape)}"
    )
    clips, samples = waveforms.shape
    lengths = torch.full((clips,), samples) if lengths is None else lengths.cpu()
    if is_exporting():
        return lengths
    require(
        lengths.shape == (clips,) and clips and lengths.min() > 0 and lengths.max() <= samples,
        f"each of the {clips} clips needs a length of 1 to {samples} samples",
    )
    return lengths
