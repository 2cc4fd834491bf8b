"""The tracker: from waveforms, through block i-vectors and a frame head, to score tracks."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from ivtorch.config import ModelConfig, TrackerConfig
from ivtorch.functional.batches import map_batches
from ivtorch.models.extractor import Extractor, checked_lengths
from ivtorch.runtime.errors import require
from ivtorch.runtime.modes import evaluating
from ivtorch.runtime.plugins import construct
from ivtorch.runtime.waveforms import Waveform

# Seconds in the windows that EM fits the matrices to: a block alone says too little.
_EM_WINDOW = 0.32
_PEAK_SECONDS = 0.5
# Where validation usually puts a threshold. It serves when nothing can be held out.
_USUAL_THRESHOLD = 2.5


class Tracker(nn.Module):
    """Gives every class a score in every block. Classes do not compete, so sounds may overlap.

    Args:
        config: With its streams named, as `ModelConfig.settled_tracker` gives it.
        sample_rate: The rate of the waveforms, in hertz.
        labels: The K class names.
    """

    centre: Tensor
    scale: Tensor
    thresholds: Tensor
    """`(K,)`: the score that an event must exceed to be reported."""
    pauses: Tensor
    """`(K,)`: the seconds of pause that end a brief event."""

    def __init__(self, config: TrackerConfig, sample_rate: int, labels: Sequence[str]) -> None:
        super().__init__()
        self.config, self.sample_rate, self.labels = config, sample_rate, list(labels)
        self.block_size = round(config.block * sample_rate)
        self.extractor = Extractor(
            ModelConfig(sample_rate, config.streams or [], window=_EM_WINDOW, window_hop=_EM_WINDOW)
        )
        size = self.extractor.embedding_size
        sizes = {"in_features": size, "num_classes": len(labels)}
        self.head = construct(config.head, **sizes, **config.head_args)
        require(isinstance(self.head, nn.Module), f"{config.head} is not an nn.Module")
        self._lost = self._lost_frames()
        self.register_buffer("centre", torch.zeros(size))
        self.register_buffer("scale", torch.ones(size))
        self.register_buffer("thresholds", torch.full((len(labels),), _USUAL_THRESHOLD))
        self.register_buffer("pauses", torch.full((len(labels),), 0.3))

    @property
    def block(self) -> float:
        """Seconds from one score to the next."""
        return self.block_size / self.sample_rate

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> list[Tensor]:
        """`(B, S)` → each clip's log odds `(T, K)`; differentiable throughout."""
        vectors = self.vectors(waveforms, lengths)
        if len(vectors) == 1 or len({len(clip) for clip in vectors}) == 1:
            return list(self.score(torch.stack(vectors)))
        # A head is not told the lengths, so it must never hear padding.
        return [self.score(clip[None])[0] for clip in vectors]

    @torch.no_grad()
    def track_each(self, waveforms: Sequence[Waveform]) -> list[Tensor]:
        """`forward` for any number of clips of any lengths, on the CPU."""
        return [track.cpu() for track in map_batches(self, waveforms, self.centre.device, self)]

    def peaks(self, tracks: Sequence[Tensor]) -> Tensor:
        """Each clip's best mean score over a short stretch: `(B, K)`."""
        width = max(1, round(_PEAK_SECONDS / self.block))
        return torch.stack([x.unfold(0, min(width, len(x)), 1).mean(2).amax(0) for x in tracks])

    def vectors(self, waveforms: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, ...]:
        """What the head is given: each clip's standardised block vectors `(T, E)`."""
        lengths = checked_lengths(waveforms, lengths)
        blocks = (lengths // self.block_size).clamp(min=1)
        lengths = lengths.minimum(blocks * self.block_size)
        features = self.extractor.features(self.fitted(waveforms, lengths), lengths)
        streams = zip(self.extractor, features, self._lost, strict=True)
        vectors = torch.cat([s.block_vectors(*x, blocks, lost) for s, x, lost in streams], 1)
        return ((vectors - self.centre) / self.scale).split(blocks.tolist())

    def fitted(self, waveforms: Tensor, lengths: Tensor) -> Tensor:
        """Without needless padding; but with a second more of it in an exported graph.

        Tracing takes no size to be zero or one, and the padding makes that true of short audio.
        """
        if is_exporting():
            return nn.functional.pad(waveforms, (0, self.sample_rate))
        return waveforms[:, : int(lengths.max())]

    def score(self, vectors: Tensor) -> Tensor:
        """`(B, T, E)` → `(B, T, K)`."""
        tracks = self.head(vectors)
        shape = (*vectors.shape[:2], len(self.labels))
        require(
            isinstance(tracks, Tensor) and tracks.shape == shape,
            f"{type(self.head).__name__} must give a score for each block and class, {shape}",
        )
        return tracks.to(vectors.dtype)

    @torch.no_grad()
    def standardise(self, vectors: Tensor) -> None:
        """Centre and scale by these vectors `(N, E)`. Rare dimensions are raised only so far."""
        raw = vectors.to(self.centre) * self.scale + self.centre
        spread = raw.std(0, correction=0)
        self.centre.copy_(raw.mean(0))
        self.scale.copy_((spread + spread.mean()) / 2 + 1e-6)

    @torch.no_grad()
    def _lost_frames(self) -> list[int]:
        """For each stream, how many frames a recording lacks because a frame has a length."""
        size = self.block_size * round(2 / self.config.block)
        probe = torch.zeros(2, 2 * size), torch.tensor([size, 2 * size])
        with evaluating(self.extractor):
            return [max(0, int(n[1] - 2 * n[0])) for _, n in self.extractor.features(*probe)]
