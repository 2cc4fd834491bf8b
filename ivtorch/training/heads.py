"""Fitting the heads for clips on the cached vectors of a frozen extractor."""

import copy
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ivtorch.data.augmentation import background_clips
from ivtorch.data.clips import Clips
from ivtorch.data.counterexamples import counterexamples
from ivtorch.detector import Detector
from ivtorch.functional.randomness import seeded
from ivtorch.functional.transfer import sent
from ivtorch.models.extraction import embed_clips
from ivtorch.models.extractor import Embeddings
from ivtorch.training.data import Split
from ivtorch.training.objective import Objective
from ivtorch.training.phases import Phase, Phases
from ivtorch.training.validation import average_precision

# A step takes fewer clips if they are long, to stay near this many windows.
_BATCH_SIZE, _LEAST_BATCH, _BATCH_WINDOWS = 128, 24, 4096


class Examples(NamedTuple):
    """Cached vectors of clips, and their targets `(N, K)`."""

    embeddings: Embeddings
    targets: Tensor

    def plus(self, other: "Examples | None") -> "Examples":
        if other is None:
            return self
        embeddings = Embeddings.join([self.embeddings, other.embeddings])
        return Examples(embeddings, torch.cat([self.targets, other.targets]))


class Cached(NamedTuple):
    """The vectors of an extractor as it stands."""

    training: Examples
    validation: Examples | None
    validation_clips: Clips


class HeadTraining:
    """Starts the heads afresh as often as asked, without ever building another."""

    def __init__(self, detector: Detector, objective: Objective, seed: int) -> None:
        self.detector, self.objective, self.seed = detector, objective, seed
        self.config = objective.config
        self.steps = self.config.warm_steps + self.config.loss_steps
        self.l2 = {head.view: self.config.l2[0] for head in detector.each_head()}
        """Each head's penalty."""
        self._blank = copy.deepcopy(detector.heads.state_dict())

    def cache(self, split: Split) -> Cached:
        """Of a bounded sample of the clips, and of the background clips that go with them."""
        model, config = self.detector.config, self.config
        seconds = config.backend_windows * (model.window_hop if model.window else math.inf)
        training = split.training.at_most(seconds, self.seed)
        validation = split.validation.at_most(seconds / 4, self.seed)
        background = None if model.frame_dim else self._made_up(training, split.span, seconds / 4)
        held_out = self._embed(validation) if len(validation) else None
        return Cached(self._embed(training).plus(background), held_out, validation)

    def _made_up(self, training: Clips, span: float, seconds: float) -> Examples | None:
        """Steady noise, and other sounds if some label is on every clip."""
        noise = self.config.background and background_clips(training, span, self.seed)
        background = self._embed(noise.at_most(seconds, self.seed)) if noise else None
        if training.targets.all(0).any():
            return self._embed(counterexamples(training, self.seed)).plus(background)
        return background

    def _embed(self, clips: Clips) -> Examples:
        embeddings = embed_clips(self.detector.extractor.eval(), clips.waveforms)
        return Examples(embeddings, clips.targets.to(embeddings.clips))

    def penalties(self, split: Split) -> list[float]:
        """Those that `search` tries: validation clips are needed to choose."""
        return self.config.l2 if len(split.validation) else self.config.l2[:1]

    def search(self, cached: Cached, penalties: Sequence[float]) -> Phases:
        """Fit the heads with each penalty. Each keeps what ranks the validation clips best."""
        heads, start = self.detector.each_head(), self._initialise(cached.training)
        trials = []
        for penalty in penalties:
            self.detector.heads.load_state_dict(start)
            self.l2 = dict.fromkeys(self.l2, penalty)
            yield self._phase("heads", cached.training)
            merits = [0.0] * len(heads)
            if held_out := cached.validation:
                margins = map(self.detector.margins, self.opinions(held_out).unbind(1))
                merits = [average_precision(x, held_out.targets) for x in margins]
            states = [copy.deepcopy(head.state_dict()) for head in heads]
            trials.append([(m, penalty, x) for m, x in zip(merits, states, strict=True)])
        for head, own in zip(heads, zip(*trials, strict=True), strict=True):
            _, self.l2[head.view], state = max(own, key=lambda trial: trial[:2])
            head.load_state_dict(state)

    def fit(self, name: str, examples: Examples) -> Phase:
        """With the penalties that were chosen."""
        self._initialise(examples)
        return self._phase(name, examples)

    @torch.no_grad()
    def opinions(self, examples: Examples) -> Tensor:
        """`(N, heads, K)`, on the CPU."""
        self.detector.heads.eval()
        return torch.stack(self.detector.head_scores(examples.embeddings), 1).cpu()

    def loss(self, opinions: Tensor, targets: Tensor, warmth: float = 1.0) -> Tensor:
        """Each head answers for the labels alone, or windows would not learn where events are."""
        losses = [
            self.objective.of_head(self.detector, scores, targets, warmth)
            + self.l2[head.view] * head.penalty()
            for head, scores in zip(self.detector.each_head(), opinions.unbind(1), strict=True)
        ]
        return torch.stack(losses).mean()

    def _initialise(self, examples: Examples) -> dict[str, Tensor]:
        self.detector.heads.load_state_dict(self._blank)
        with seeded(self.seed, examples.targets.device):
            for head in self.detector.each_head():
                head.initialise(*examples)
        return copy.deepcopy(self.detector.heads.state_dict())

    def _phase(self, name: str, examples: Examples) -> Phase:
        config, heads = self.config, self.detector.each_head()
        with torch.no_grad():
            inputs = [head.inputs(examples.embeddings) for head in heads]
        clips = len(examples.targets)
        windows = max(1, max(len(x.windows) for x in inputs) // clips)
        size = min(clips, max(_LEAST_BATCH, min(_BATCH_SIZE, _BATCH_WINDOWS // windows)))

        def loss(step: int) -> Tensor:
            rng = np.random.default_rng([self.seed, step, 8])
            chosen = torch.from_numpy(rng.choice(clips, size, replace=False))
            scores = [h.score(x.select(chosen))[0] for h, x in zip(heads, inputs, strict=True)]
            warmth = min(1, (step + 1) / (config.warm_steps + 1))
            targets = examples.targets[sent(chosen, examples.targets.device)]
            return self.loss(torch.stack(scores, 1), targets, warmth)

        part = nn.ModuleList([self.detector.heads, self.objective])
        return Phase(name, self.steps, part, loss, lambda done: config.backend_rate * (1 - done))
