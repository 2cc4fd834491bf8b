"""The detector: from waveforms to class scores and decisions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn

from ivtorch.backends.head import Head, View
from ivtorch.config import ModelConfig
from ivtorch.data.silence import is_silent, trimmed
from ivtorch.functional.batches import map_batches
from ivtorch.functional.decisions import competing_margins
from ivtorch.models.extractor import Embeddings, Extractor
from ivtorch.models.tracker import Tracker
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import Waveform

EVENT_PREFIX = "event_"
"""It begins the names of those validation metrics that are of events, and not of clips."""

# Features ignore the level, and would hear rounding noise as a sound. Its scores are held down.
_SILENT_SCORE = -10.0


class Judgement(NamedTuple):
    """What a detector made of one clip, on the CPU."""

    scores: Tensor
    """`(K,)`."""
    opinions: Tensor
    """`(parts, K)`."""
    windows: Tensor
    """`(W, K)`."""


class Detector(nn.Module):
    """An extractor with a head for whole clips and one for windows, and a tracker for events.

    A clip's score fuses both heads with the peak of the tracker's scores.

    Args:
        config: The model's config. If its `task` is left at `auto`, the detector is multi-label.
        labels: The K class names.
    """

    fusion: Tensor
    thresholds: Tensor
    span: Tensor
    """Seconds in a typical training clip: without a tracker, recordings are cut into such spans."""
    longest: Tensor
    """Seconds that few training clips exceed: a recording up to that long is scored whole."""

    def __init__(self, config: ModelConfig, labels: Sequence[str]) -> None:
        super().__init__()
        require(labels, "there are no labels to learn")
        config = replace(config.with_rate(), tracker=config.settled_tracker())
        self.config, self.labels = config, list(labels)
        self.validation: dict[str, float] = {}
        """The figures that training measured on its held-out clips."""
        self.single_label = config.task == "single-label"
        self.extractor = Extractor(config)
        views: list[View] = ["clip"] if config.window is None else ["clip", "window"]
        sizes = self.extractor.embedding_size, len(labels)
        self.heads = nn.ModuleDict({view: Head(view, config, *sizes) for view in views})
        self.tracker = (
            Tracker(config.tracker, config.sample_rate, labels) if config.tracker else None
        )
        self.register_buffer("fusion", self.even_fusion())
        self.register_buffer("thresholds", torch.zeros(len(labels)))
        self.register_buffer("span", torch.tensor(5.0))
        self.register_buffer("longest", torch.tensor(5.0))

    @property
    def event_thresholds(self) -> Tensor:
        """`(K,)`: those that `detect` applies."""
        return (self.tracker or self).thresholds

    def even_fusion(self) -> Tensor:
        """The weights of the heads, and then of the tracker, before any validation."""
        return torch.tensor([1 / len(self.heads)] * len(self.heads) + [0.5] * bool(self.tracker))

    def each_head(self) -> list[Head]:
        return cast(list[Head], list(self.heads.values()))

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Maps waveforms `(B, S)` to differentiable scores `(B, K)`. Positive means present."""
        return self.score(self.opinions(waveforms, lengths)[0])

    def opinions(
        self, waveforms: Tensor, lengths: Tensor | None = None, tracked: bool = True
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The one way from audio to scores, for training and for inference.

        Returns each head's scores and then the tracker's peaks, `(B, parts, K)`, and the scores
        `(W, K)` of each clip's windows.
        """
        embeddings = self.extractor.embed(waveforms, lengths)
        by_head = [head.score(head.inputs(embeddings)) for head in self.each_head()]
        parts = [scores for scores, _ in by_head]
        if self.tracker and tracked:
            parts.append(self.tracker.peaks(self.tracker(waveforms, lengths)))
        windows = by_head[-1][1][: len(embeddings.windows)]
        return torch.stack(parts, 1), windows.split(embeddings.window_counts.tolist())

    def score(self, opinions: Tensor) -> Tensor:
        """`(B, parts, K)` → `(B, K)`, on the same device: fused, and less the thresholds."""
        return self.fuse(opinions.unbind(1), self.fusion.to(opinions)) - self.thresholds.to(
            opinions
        )

    def judge_each(self, waveforms: Sequence[Waveform], tracked: bool = True) -> list[Judgement]:
        """Any number of clips of any lengths, without gradients. Silence has no label."""

        def judge(batch: Tensor, lengths: Tensor) -> Iterator[Judgement]:
            opinions, windows = self.opinions(batch, lengths, tracked)
            opinions, batch = opinions.float().cpu(), batch.cpu()
            for number, scores in enumerate(self.score(opinions)):
                silent = is_silent(batch[number, : lengths[number]].numpy(force=True))
                scores = scores.clamp(max=_SILENT_SCORE) if silent else scores
                yield Judgement(scores, opinions[number], windows[number].cpu())

        with self.extractor.unchanged():
            return map_batches(judge, waveforms, self.fusion.device, self)

    def score_each(self, waveforms: Sequence[Waveform]) -> Tensor:
        """The scores `(N, K)` that `tag` gives to clips, on the CPU."""
        if self.config.trim_padding:
            waveforms = trimmed(waveforms, self.config.sample_rate)
        rows = [judged.scores for judged in self.judge_each(waveforms)]
        return torch.stack(rows) if rows else torch.zeros(0, len(self.labels))

    def head_scores(self, embeddings: Embeddings) -> list[Tensor]:
        return [head(embeddings) for head in self.each_head()]

    def fuse(self, scores: Sequence[Tensor], weights: Tensor | None = None) -> Tensor:
        """The margins of a weighted sum, before thresholds. The tracker's scores may be missing."""
        weights = (self.fusion if weights is None else weights)[: len(scores)]
        return self.margins((torch.stack(list(scores), -1) * weights).sum(-1))

    def margins(self, scores: Tensor) -> Tensor:
        """`−d`, the measure that losses and decisions share.

        For a single-label task it is the log odds of a softmax over the classes and "no event".
        """
        if self.single_label:
            return competing_margins(scores, 1.0) - math.log(len(self.labels))
        return scores if self.config.eta is None else competing_margins(scores, self.config.eta)

    def decide(self, scores: Tensor) -> Tensor:
        """The labels `(B, K)` that scores give. A single-label task has the likeliest, or none."""
        if not self.single_label:
            return scores > 0
        chances = scores.sigmoid()
        best = nn.functional.one_hot(scores.argmax(-1), len(self.labels)).bool()
        return best & (chances > 1 - chances.sum(-1, keepdim=True))
