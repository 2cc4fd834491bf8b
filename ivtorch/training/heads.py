"""Fitting heads on fixed embeddings, and the choices that validation clips make for them."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ivtorch.backends.head import Head, View
from ivtorch.config import TrainingConfig
from ivtorch.detector import Detector
from ivtorch.functional.decisions import fit_thresholds
from ivtorch.functional.randomness import seeded
from ivtorch.models.extractor import Embeddings
from ivtorch.runtime.errors import require
from ivtorch.runtime.plugins import construct, resolve

# A step takes fewer clips if they are long, to stay near this many windows.
_BATCH_SIZE, _LEAST_BATCH, _BATCH_WINDOWS = 128, 24, 4096


class Examples(NamedTuple):
    embeddings: Embeddings
    targets: Tensor

    @staticmethod
    def join(*parts: "Examples") -> "Examples":
        embeddings, targets = zip(*parts, strict=True)
        return Examples(Embeddings.join(embeddings), torch.cat(targets))


def cross_entropy(margins: Tensor, targets: Tensor) -> Tensor:
    """Summed over the classes, averaged over the clips."""
    total = nn.functional.binary_cross_entropy_with_logits(margins, targets, reduction="sum")
    return total / len(targets)


class Objective(nn.Module):
    """The configured loss, with a share of cross-entropy beside it."""

    def __init__(self, config: TrainingConfig) -> None:
        super().__init__()
        self.share = config.cross_entropy
        if isinstance(named := resolve(config.loss), type):
            self.loss = construct(config.loss, **config.loss_args)
        else:
            self.loss = partial(named, **config.loss_args)
        require(
            "eta" not in config.loss_args or config.loss != TrainingConfig.loss,
            "set eta in the model's config, so that its decisions use the loss's measure too",
        )

    def forward(self, margins: Tensor, targets: Tensor) -> Tensor:
        # A figure of merit is at most 1; this gives it the weight of a few classes' entropy.
        return 5 * self.loss(margins, targets) + self.share * cross_entropy(margins, targets)


def fit_head(
    detector: Detector, view: View, examples: Examples, config: TrainingConfig, l2: float, seed: int
) -> Head:
    """A new head: cross-entropy first, since soft F1 saturates from a cold start, then the loss."""
    with seeded(seed, examples.targets.device):
        head = detector.new_head(view).to(examples.embeddings.clips)
        objective = Objective(config).to(examples.targets.device)
        head.initialise(*examples)
        if not (parameters := [p for p in head.parameters() if p.requires_grad]):
            return head.eval()
        inputs = head.inputs(examples.embeddings)
        optimiser = torch.optim.Adam(parameters)
        steps = config.warm_steps + config.loss_steps
        windows = max(1, len(inputs.windows) // len(examples.targets))
        size = max(_LEAST_BATCH, min(_BATCH_SIZE, _BATCH_WINDOWS // windows))
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = config.backend_rate * (1 - step / steps)
            chosen = torch.randperm(len(examples.targets))[:size]
            scores, targets = head.score(inputs.select(chosen))[0], examples.targets[chosen]
            measure = cross_entropy if step < config.warm_steps else objective
            loss = measure(detector.margins(scores), targets) + l2 * head.penalty()
            if detector.single_label:
                # Classes that tie far above "no event" look unlikely, each alone, and would stay.
                loss += (nn.functional.softplus(scores.logsumexp(1)) * ~targets.any(1)).mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
    optimiser.zero_grad()
    require(
        all(p.isfinite().all() for p in parameters), "the back-end diverged: lower backend_rate"
    )
    return head.eval()


def calibrate(detector: Detector, scores: Sequence[Tensor], targets: Tensor) -> None:
    """Set the fusion weights by cross-entropy, then a multi-label task's thresholds by F1.

    `scores` are the validation clips' by each head, and then by the tracker if it is to count.
    """
    even = detector.even_fusion()[: len(scores)].to(targets)
    if len(scores) > 1:
        log_gains = torch.zeros_like(even, requires_grad=True)
        optimiser = torch.optim.Adam([log_gains], 0.1)
        for _ in range(60):
            optimiser.zero_grad()
            misfit = cross_entropy(detector.fuse(scores, even * log_gains.exp()), targets)
            # The prior keeps the weights near even when few clips, or only easy ones, speak.
            (misfit + log_gains.square().sum() / len(targets)).backward()
            optimiser.step()
        detector.fusion[: len(scores)] = even * log_gains.detach().exp()
    if not detector.single_label:
        detector.thresholds.copy_(fit_thresholds(detector.fuse(scores), targets))
