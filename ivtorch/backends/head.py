"""A head: a back-end with what goes around it, from embeddings to one score a clip and class."""

from typing import Literal

import torch
from torch import Tensor, nn

from ivtorch.backends.pooling import Attention, LogSumExp, Mean, clip_means
from ivtorch.backends.words import Words
from ivtorch.config import ModelConfig
from ivtorch.functional.transfer import sent
from ivtorch.models.extractor import Embeddings
from ivtorch.runtime.errors import require
from ivtorch.runtime.plugins import construct

View = Literal["clip", "window"]

# The root-mean-square length of a back-end's inputs, so that one rate and one L2 suit any model.
_INPUT_LENGTH = 10.0


class Head(nn.Module):
    """Scores either the whole clip's vector or bag of words, or each window and pools them."""

    centre: Tensor
    scale: Tensor

    def __init__(self, view: View, config: ModelConfig, in_features: int, num_classes: int) -> None:
        super().__init__()
        self.view, self.contrast, self.num_classes = view, config.contrast, num_classes
        self.words = Words(in_features, config.words) if view == "clip" and config.words else None
        in_features = config.words if self.words else in_features
        sizes = {"in_features": in_features, "num_classes": num_classes}
        self.backend = construct(config.backend, **sizes, **config.backend_args)
        require(isinstance(self.backend, nn.Module), f"{config.backend} is not an nn.Module")
        self.pooling: nn.Module | None = None
        if view == "window" and config.pooling == "attention":
            self.pooling = Attention(**sizes)
        elif view == "window":
            self.pooling = Mean() if config.pooling == "mean" else LogSumExp()
        self.register_buffer("centre", torch.zeros(in_features))
        self.register_buffer("scale", torch.ones(()))

    @torch.no_grad()
    def initialise(self, embeddings: Embeddings, targets: Tensor) -> None:
        """Standardise, and let the back-end start from the data; a window has its clip's labels."""
        if self.words:
            self.words.initialise(self._windows(embeddings), _owners(embeddings), len(targets))
        vectors = self._raw(embeddings)
        self.centre.copy_(vectors.mean(0))
        self.scale.copy_(_INPUT_LENGTH / (vectors.var(0, correction=0).sum() + 1e-6).sqrt())
        if hasattr(self.backend, "initialise"):
            labelled = targets if self.view == "clip" else targets[_owners(embeddings)]
            self.backend.initialise((vectors - self.centre) * self.scale, labelled)

    def _raw(self, embeddings: Embeddings) -> Tensor:
        if self.words:
            return self.words(self._windows(embeddings), _owners(embeddings), len(embeddings.clips))
        return embeddings.clips if self.view == "clip" else self._windows(embeddings)

    def _windows(self, embeddings: Embeddings) -> Tensor:
        owners = _owners(embeddings)
        means = clip_means(embeddings.windows, owners, len(embeddings.clips))
        return embeddings.windows.sub(means.index_select(0, owners), alpha=self.contrast)

    def inputs(self, embeddings: Embeddings) -> Embeddings:
        """What the back-end is given, in place of this head's view; the other view is emptied."""
        vectors = (self._raw(embeddings) - self.centre) * self.scale
        if self.view == "clip":
            return Embeddings(vectors, vectors[:0], torch.zeros_like(embeddings.window_counts))
        return Embeddings(embeddings.clips[:, :0], vectors, embeddings.window_counts)

    def score(self, inputs: Embeddings) -> tuple[Tensor, Tensor]:
        """The clips' scores `(B, K)`, and the scores that they were pooled from."""
        vectors = inputs.clips if self.view == "clip" else inputs.windows
        scores = self.backend(vectors).to(vectors.dtype)
        require(
            scores.shape == (len(vectors), self.num_classes),
            f"{type(self.backend).__name__} must give one score a class, not {tuple(scores.shape)}",
        )
        if self.pooling is None:
            return scores, scores
        return self.pooling(scores, vectors, _owners(inputs), len(inputs.clips)), scores

    def forward(self, embeddings: Embeddings) -> Tensor:
        return self.score(self.inputs(embeddings))[0]

    def penalty(self) -> Tensor:
        """The sum of squares of all weight matrices."""
        return sum((p.square().sum() for p in self.parameters() if p.ndim > 1), 0 * self.scale)


def _owners(embeddings: Embeddings) -> Tensor:
    return sent(torch.repeat_interleave(embeddings.window_counts), embeddings.windows.device)
