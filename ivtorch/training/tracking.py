"""A tracker's training: its start, its scenes and their loss, and its validation."""

from collections.abc import Callable, Sequence
from dataclasses import replace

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
_STEPS_A_SCENE, _EM_SCENES, _EM_WINDOWS = 6, (16, 256), 12
_STANDARDISING_SCENES = 32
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
        others = [
            self.scenes.background([1, n]) for n in range(min(64, len(self.training) // 8 + 4))
        ]
        steps = config.scenes.locating_steps
        self.use(locator.by_small_head(tracker, self.training, others, steps, seed))

    def use(self, located: Located) -> None:
        """Make scenes from the sounds at these times: the training clips', then the others'."""
        self.located, seconds = located, self.config.scenes.seconds
        self.scenes = Scenes(self._timed(self.training, located), seconds, [self.seed, 0])

    def step_scenes(self, step: int) -> list[Callable[[], Scene]]:
        """What makes this rank's scenes of a step. They depend on the seed and the step alone."""
        places = ranks.share(range(self.config.scenes.batch_size))
        return [lambda place=place: self.scenes.make([2, step, place]) for place in places]  # type: ignore[misc]

    def loss(
        self, scenes: Sequence[Scene], step: int, merit: Callable[[Tensor, Tensor], Tensor]
    ) -> Tensor:
        """Cross-entropy, and the figure of merit over the blocks of all ranks' scenes."""
        tracker, config = self.tracker, self.config.scenes
        # A rank without scenes scores a stand-in, so that it too has gradients to average.
        mine = scenes or [Scene(torch.zeros(self.scenes.size), [])]
        waveforms = torch.stack([scene.waveform for scene in mine]).to(tracker.centre.device)
        vectors = torch.stack(tracker.vectors(waveforms))
        draws = np.random.default_rng([self.seed, step, 7]).random(
            (config.batch_size, vectors.shape[2])
        )
        kept = torch.from_numpy(draws[ranks.rank() :: ranks.count()] if scenes else draws[:1])
        scores = tracker.score(
            vectors * (kept >= config.dropout).to(vectors)[:, None] / (1 - config.dropout)
        )
        targets = torch.stack(
            [block_targets(x.events, tracker.labels, scores.shape[1], tracker.block) for x in mine]
        )
        scores, targets = (
            ranks.gather_with_gradient(x[: len(scenes)].to(scores), config.batch_size)
            for x in (scores, targets)
        )
        reach = round(_EDGE_SECONDS / tracker.block)
        changes = targets.diff(dim=1, prepend=targets[:, :1]).abs()
        weights = (
            1 + _EDGE_WEIGHT * nn.functional.max_pool1d(changes.mT, 2 * reach + 1, 1, reach).mT
        )
        entropy = nn.functional.binary_cross_entropy_with_logits(
            scores, targets, weights, reduction="sum"
        )
        with ranks.alone():
            shortfall = merit(scores.flatten(0, 1), targets.flatten(0, 1).round())
        phased = min(1, step / (_WARM_SHARE * config.steps))
        return entropy / targets.shape[:2].numel() + phased * config.loss_weight * shortfall

    def finish(self) -> dict[str, float]:
        """Set the thresholds on sources and backgrounds that training never heard.

        Returns the figures there; none if no labelled source was held out.
        """
        tracker, clips = (
            self.tracker.eval(),
            self._timed(self.validation, self.located[len(self.training) :]),
        )
        if not clips.targets.any():
            return {}
        groups = np.array(clips.groups or range(len(clips)))
        untimed = [events is None for events in self.validation.events or [None] * len(clips)]
        count = len(set(groups[np.array(untimed) & clips.targets.any(1).numpy()]))
        scenes = Scenes(clips, self.config.scenes.seconds, [self.seed, 1])

        def mixed(number: int) -> Tracked:
            waveform, events = scenes.recording([3, number])
            return Tracked(
                tracker.track_each([waveform])[0].numpy(), events, len(waveform) / clips.sample_rate
            )

        numbers = range(int(np.clip(_SCENES_A_SOURCE * count, *_VALIDATION_SCENES)))
        recordings = ranks.shared_list(
            lambda mine: list(map(mixed, track(mine, "Validating"))), numbers
        )
        # A clip that is nearly all sound shows neither a background nor an edge.
        sparse = map(is_sparse, (events or () for events in clips.events or ()), clips.seconds)
        natural = np.flatnonzero(np.array(list(sparse)) | ~np.array(untimed))
        recorded = clips.subset(natural).at_most(_RECORDED_SECONDS, self.seed)
        tracks = ranks.shared_list(tracker.track_each, recorded.waveforms)
        triples = zip(tracks, recorded.events or (), recorded.seconds, strict=True)
        recordings += [Tracked(x.numpy(), events or (), seconds) for x, events, seconds in triples]
        sources = [len(set(groups[present])) for present in clips.targets.T.numpy() > 0]
        return calibrate_tracker(tracker, recordings, sources)

    @staticmethod
    def _timed(clips: Clips, located: Located) -> Clips:
        return replace(clips, events=[[Event(*x) for x in clip] for clip in located[: len(clips)]])
