"""The detector: from waveforms to class scores and decisions."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from ivtorch.backends.head import Head, View
from ivtorch.config import ModelConfig
from ivtorch.functional.batches import map_batches
from ivtorch.functional.decisions import competing_margins
from ivtorch.models.extractor import Embeddings, Extractor
from ivtorch.runtime.errors import require
from ivtorch.runtime.waveforms import Waveform


class Detector(nn.Module):
    """An extractor, a head for whole clips, one for windows, and the weights that fuse them.

    Args:
        config: With `task` left at `auto`, the detector is multi-label.
        labels: The K class names.
    """

    fusion: Tensor
    thresholds: Tensor
    span: Tensor
    """Seconds in a typical training clip: long recordings are scored in such spans."""
    longest: Tensor
    """Seconds that few training clips exceed: a recording up to that long is scored whole."""

    def __init__(self, config: ModelConfig, labels: Sequence[str]) -> None:
        super().__init__()
        require(labels, "there are no labels to learn")
        self.config, self.labels = config, list(labels)
        self.validation: dict[str, float] = {}
        """The figures that training measured on its held-out clips."""
        self.single_label = config.task == "single-label"
        self.extractor = Extractor(config)
        views: list[View] = ["clip"] if config.window is None else ["clip", "window"]
        self.heads = nn.ModuleDict({view: self.new_head(view) for view in views})
        self.register_buffer("fusion", torch.full((len(views),), 1 / len(views)))
        self.register_buffer("thresholds", torch.zeros(len(labels)))
        self.register_buffer("span", torch.tensor(5.0))
        self.register_buffer("longest", torch.tensor(5.0))

    def new_head(self, view: View) -> Head:
        return Head(view, self.config, self.extractor.embedding_size, len(self.labels))

    def each_head(self) -> list[Head]:
        return cast(list[Head], list(self.heads.values()))

    def forward(self, waveforms: Tensor, lengths: Tensor | None = None) -> Tensor:
        """`(B, S)` → `(B, K)` scores, positive meaning present; differentiable throughout."""
        return self.score(self.extractor.embed(waveforms, lengths))

    def score_each(self, waveforms: Sequence[Waveform]) -> Tensor:
        """The scores, on the CPU, of any number of clips of any lengths."""
        with self.extractor.unchanged():
            rows = map_batches(lambda *batch: self(*batch).cpu(), waveforms, self.extractor.device)
        return torch.stack(rows) if rows else torch.zeros(0, len(self.labels))

    def score(self, embeddings: Embeddings) -> Tensor:
        return self.fuse([head(embeddings) for head in self.each_head()]) - self.thresholds

    def fuse(self, head_scores: Sequence[Tensor], weights: Tensor | None = None) -> Tensor:
        """The margins of the heads' weighted sum, before thresholds."""
        weights = self.fusion if weights is None else weights
        return self.margins((torch.stack(list(head_scores), -1) * weights).sum(-1))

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
