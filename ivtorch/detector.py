"""The detector: from waveforms to class scores and decisions."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor, nn

from ivtorch.backends.head import Head, View
from ivtorch.config import ModelConfig
from ivtorch.functional.batches import map_batches
from ivtorch.functional.decisions import competing_margins
from ivtorch.models.extractor import Embeddings, Extractor
from ivtorch.models.tracker import Tracker
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import Waveform

EVENT_PREFIX = "event_"
"""It begins the names of those validation metrics that are of events, and not of clips."""


class Detector(nn.Module):
    """An extractor with a head for whole clips and one for windows, and a tracker for events.

    A clip's score fuses both heads with the peak of the tracker's scores.

    Args:
        config: With `task` left at `auto`, the detector is multi-label.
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
        config = replace(config, tracker=config.settled_tracker())
        self.config, self.labels = config, list(labels)
        self.validation: dict[str, float] = {}
        """The figures that training measured on its held-out clips."""
        self.single_label = config.task == "single-label"
        self.extractor = Extractor(config)
        views: list[View] = ["clip"] if config.window is None else ["clip", "window"]
        sizes = self.extractor.embedding_size, len(labels)
        self.heads = nn.ModuleDict({view: Head(view, config, *sizes) for view in views})
        self.tracker = config.tracker and Tracker(config.tracker, config.sample_rate, labels)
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
        """`(B, S)` → `(B, K)` scores, positive meaning present; differentiable throughout."""
        return self.fuse(self.opinions(waveforms, lengths).unbind(1)) - self.thresholds

    def opinions(
        self, waveforms: Tensor, lengths: Tensor | None = None, tracked: bool = True
    ) -> Tensor:
        """What `forward` fuses, `(B, parts, K)`: each head's scores, then the tracker's peaks."""
        scores = self.head_scores(self.extractor.embed(waveforms, lengths))
        if self.tracker and tracked:
            scores.append(self.tracker.peaks(self.tracker(waveforms, lengths)))
        return torch.stack(scores, 1)

    def score_each(self, waveforms: Sequence[Waveform]) -> Tensor:
        """The scores, on the CPU, of any number of clips of any lengths."""
        with self.extractor.unchanged():
            rows = map_batches(lambda *batch: self(*batch).cpu(), waveforms, self.extractor.device)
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
        """`(B, K)` booleans. A single-label task takes the likeliest class, or else "no event"."""
        if not self.single_label:
            return scores > 0
        chances = scores.sigmoid()
        best = nn.functional.one_hot(scores.argmax(-1), len(self.labels)).bool()
        return best & (chances > 1 - chances.sum(-1, keepdim=True))
