"""A tracker's training: its start, its scenes and their loss, and its validation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from ivtorch.config import TrainingConfig
from ivtorch.data.clips import Clips, Event
from ivtorch.data.layers import is_sparse
from ivtorch.data.scenes import Scene, Scenes, block_targets
from ivtorch.models.fitting import fit_extractor
from ivtorch.models.tracker import Tracker
from ivtorch.runtime import ranks
from ivtorch.runtime.progress import track
from ivtorch.runtime.waveforms import Waveform
from ivtorch.training.calibration import Tracked, calibrate_tracker
from ivtorch.training.locating import Located, Locator
from ivtorch.workspace import Workspace

# EM sees a scene for every so many steps, within limits, and this many windows of each.
_STEPS_A_SCENE, _EM_SCENES, _EM_WINDOWS = 6, (8, 256), 12
_STANDARDISING_SCENES = 32
# The most backgrounds that the locating head hears beside the clips.
_MOST_OTHERS = 64
# Validation has so many scenes for each source without times, within limits, and at most so many
# seconds of clips as they were recorded.
_SCENES_A_SOURCE, _VALIDATION_SCENES, _RECORDED_SECONDS = 2, (12, 256), 3600
# Blocks within this many seconds of an edge weigh so much more.
_EDGE_SECONDS, _EDGE_WEIGHT = 0.4, 4.0
# Soft F1 saturates from a cold start, so it is phased in over this share of the steps.
_WARM_SHARE = 0.2


class TrackerTraining:
    """All that trains one tracker on one split. Every rank makes the same calls."""

    def __init__(
        self,
        tracker: Tracker,
        training: Clips,
        validation: Clips,
        config: TrainingConfig,
        seed: int,
    ) -> None:
        self.tracker, self.config, self.seed = tracker, config, seed
        self.training, self.validation = training, validation

    def start(
        self, unlabelled: Sequence[Waveform] = (), workspace: Workspace | None = None
    ) -> None:
        """Fit the streams by EM, and find the sounds in the clips."""
        tracker, config, seed = self.tracker.eval(), self.config, self.seed
        locator = Locator(self.training, self.validation)
        self.use(locator.by_loudness())
        count = int(np.clip(config.scenes.steps // _STEPS_A_SCENE, *_EM_SCENES))
        scenes = ranks.shared_map(lambda n: self.scenes.make([0, n]).waveform, range(count))
        more = [unlabelled[n] for n in np.random.default_rng(seed).permutation(len(unlabelled))]
        em = replace(config.em, windows_per_clip=_EM_WINDOWS)
        fit_extractor(tracker.extractor, [*scenes, *more[:count]], em, seed, None, workspace)
        with torch.no_grad():
            sample = torch.stack(scenes[:_STANDARDISING_SCENES]).to(tracker.centre.device)
            tracker.standardise(torch.cat(tracker.vectors(sample)))
        count = min(_MOST_OTHERS, len(self.training) // 8 + 4)
        others = [self.scenes.background([1, n]) for n in range(count)]
        steps = config.scenes.locating_steps
        self.use(locator.by_small_head(tracker, self.training, others, steps, seed))

    def use(self, located: Located) -> None:
        """Make scenes from the sounds at these times: the training clips', then the others'."""
        self.located, seconds = located, self.config.scenes.seconds
        self.scenes = Scenes(_timed(self.training, located), seconds, [self.seed, 0])

    def step_scenes(self, step: int) -> list[Callable[[], Scene]]:
        """What makes this rank's scenes of a step. They depend on the seed and the step alone."""
        places = ranks.share(range(self.config.scenes.batch_size))
        return [partial(self.scenes.make, [2, step, place]) for place in places]

    def loss(
        self, scenes: Sequence[Scene], step: int, merit: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Cross-entropy, and the figure of merit over the blocks of all ranks' scenes."""
        tracker, config = self.tracker, self.config.scenes
        # A rank without scenes scores a stand-in, so that it too has gradients to average.
        mine = scenes or [Scene(torch.zeros(self.scenes.size), [])]
        waveforms = torch.stack([scene.waveform for scene in mine]).to(tracker.centre.device)
        scores = tracker.score(self._dropped(torch.stack(tracker.vectors(waveforms)), step))
        targets = torch.stack(
            [block_targets(x.events, tracker.labels, scores.shape[1], tracker.block) for x in mine]
        )
        scores, targets = (
            ranks.gather_with_gradient(x[: len(scenes)].to(scores), config.batch_size)
            for x in (scores, targets)
        )
        with ranks.alone():
            shortfall = merit(scores.flatten(0, 1), targets.flatten(0, 1).round())
        phased = min(1, step / (_WARM_SHARE * config.steps))
        return _entropy(scores, targets, tracker.block) + phased * config.loss_weight * shortfall

    def _dropped(self, vectors: Tensor, step: int) -> Tensor:
        """Without some dimensions. A scene loses the same ones on whichever rank it is."""
        config = self.config.scenes
        rng = np.random.default_rng([self.seed, step, 7])
        kept = rng.random((config.batch_size, 1, vectors.shape[2])) >= config.dropout
        mine = ranks.share(range(config.batch_size)) or [0]
        return vectors * torch.from_numpy(kept[mine]).to(vectors) / (1 - config.dropout)

    def finish(self) -> dict[str, float]:
        """Set the thresholds on sources and backgrounds that training never heard.

        Returns the figures there; none if no labelled source was held out.
        """
        self.tracker.eval()
        clips = _timed(self.validation, self.located[len(self.training) :])
        if not clips.targets.any():
            return {}
        groups, present = np.array(clips.groups or range(len(clips))), clips.targets.numpy() > 0
        timed = np.array([x is not None for x in self.validation.events or [None] * len(clips)])
        count = _SCENES_A_SOURCE * len(set(groups[~timed & present.any(1)]))
        # A brief training is not worth a long validation.
        count = min(int(np.clip(count, *_VALIDATION_SCENES)), self.config.scenes.steps // 2 + 1)
        # A clip that is nearly all sound shows neither a background nor an edge.
        sparse = [is_sparse(*clip) for clip in zip(clips.timed_events, clips.seconds, strict=True)]
        recordings = [
            *self._track_scenes(clips, count),
            *self._track_clips(clips.subset(np.flatnonzero(timed | sparse))),
        ]
        sources = [len(set(groups[some])) for some in present.T]
        return calibrate_tracker(self.tracker, recordings, sources)

    def _track_scenes(self, clips: Clips, count: int) -> list[Tracked]:
        scenes = Scenes(clips, self.config.scenes.seconds, [self.seed, 1])

        def tracked(number: int) -> Tracked:
            waveform, events = scenes.recording([3, number])
            (tracks,) = self.tracker.track_each([waveform])
            return Tracked(tracks.numpy(), events, len(waveform) / clips.sample_rate)

        return ranks.shared_list(lambda x: list(map(tracked, track(x, "Validating"))), range(count))

    def _track_clips(self, clips: Clips) -> list[Tracked]:
        clips = clips.at_most(_RECORDED_SECONDS, self.seed)
        tracks = (x.numpy() for x in ranks.shared_list(self.tracker.track_each, clips.waveforms))
        return list(map(Tracked, tracks, clips.timed_events, clips.seconds))


def _timed(clips: Clips, located: Located) -> Clips:
    return replace(clips, events=[[Event(*x) for x in clip] for clip in located[: len(clips)]])


def _entropy(scores: Tensor, targets: Tensor, block: float) -> Tensor:
    """Of `(B, T, K)`: summed over the classes, and averaged over the blocks."""
    reach = round(_EDGE_SECONDS / block)
    changes = targets.diff(dim=1, prepend=targets[:, :1]).abs()
    near_edges = nn.functional.max_pool1d(changes.mT, 2 * reach + 1, 1, reach).mT
    entropies = nn.functional.binary_cross_entropy_with_logits(scores, targets, reduction="none")
    return (entropies * (1 + _EDGE_WEIGHT * near_edges)).sum(2).mean()
