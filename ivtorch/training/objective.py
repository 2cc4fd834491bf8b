"""The one objective of all gradient descent: cross-entropy, and the configured loss beside it."""

from functools import partial

from torch import Tensor, nn

from ivtorch.config import TrainingConfig
from ivtorch.detector import Detector
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.plugins import construct, resolve

# Blocks within this many seconds of an edge weigh so much more.
_EDGE_SECONDS, _EDGE_WEIGHT = 0.4, 4.0


def cross_entropy(margins: Tensor, targets: Tensor) -> Tensor:
    """Of `(B, K)`: summed over the classes, and averaged over the clips."""
    total = nn.functional.binary_cross_entropy_with_logits(margins, targets, reduction="sum")
    return total / len(targets)


class Objective(nn.Module):
    """Soft F1 does not add up over clips, so every method is given the rows of all ranks.

    Soft F1 also saturates from a cold start, so `warmth` brings it in, from 0 to 1.
    """

    def __init__(self, config: TrainingConfig) -> None:
        super().__init__()
        self.config = config
        if isinstance(named := resolve(config.loss), type):
            self.loss = construct(config.loss, **config.loss_args)
        else:
            self.loss = partial(named, **config.loss_args)
        require(
            "eta" not in config.loss_args or config.loss != TrainingConfig.loss,
            "set eta in the model's config, so that its decisions use the loss's measure too",
        )

    def forward(self, margins: Tensor, targets: Tensor, warmth: float = 1.0) -> Tensor:
        """Of clips, `(B, K)`: `w (a · loss + b · entropy) + (1 − w) entropy` at warmth w."""
        share = warmth * self.config.cross_entropy + 1 - warmth
        weight = warmth * self.config.loss_weight
        return weight * self._loss(margins, targets) + share * cross_entropy(margins, targets)

    def of_head(
        self, detector: Detector, scores: Tensor, targets: Tensor, warmth: float = 1.0
    ) -> Tensor:
        """Of one head's own scores, `(B, K)`."""
        loss = self(detector.margins(scores), targets, warmth)
        if not detector.single_label:
            return loss
        # Classes that tie far above "no event" look unlikely, each alone, and would stay there.
        return loss + (nn.functional.softplus(scores.logsumexp(1)) * ~targets.any(1)).mean()

    def of_tracks(
        self, tracks: Tensor, targets: Tensor, block: float, warmth: float = 1.0
    ) -> Tensor:
        """Of blocks, `(B, T, K)`: `entropy + w · a · loss`, with more weight near the edges."""
        reach = round(_EDGE_SECONDS / block)
        changes = targets.diff(dim=1, prepend=targets[:, :1]).abs()
        near_edges = nn.functional.max_pool1d(changes.mT, 2 * reach + 1, 1, reach).mT
        entropies = nn.functional.binary_cross_entropy_with_logits(
            tracks, targets, reduction="none"
        )
        entropy = (entropies * (1 + _EDGE_WEIGHT * near_edges)).sum(2).mean()
        loss = self._loss(tracks.flatten(0, 1), targets.flatten(0, 1).round())
        return entropy + warmth * self.config.scenes.loss_weight * loss

    def _loss(self, margins: Tensor, targets: Tensor) -> Tensor:
        with ranks.alone():
            return self.loss(margins, targets)
