"""A tracker's training: its start, its scenes and their loss, and its validation."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from ivtorch.data.clips import Clips, Event
from ivtorch.data.layers import is_sparse
from ivtorch.data.scenes import Scene, Scenes, block_targets
from ivtorch.functional.transfer import sent
from ivtorch.models.fitting import Report, fit_extractor
from ivtorch.models.tracker import Tracker
from ivtorch.runtime import ranks
from ivtorch.runtime.progress import track
from ivtorch.runtime.threads import side_by_side
from ivtorch.training.branches import in_branches
from ivtorch.training.calibration import Tracked, calibrate_tracker
from ivtorch.training.data import Split
from ivtorch.training.locating import Located, Locator, locating_phase
from ivtorch.training.objective import Objective
from ivtorch.training.phases import Phases
from ivtorch.workspace import Workspace

# EM sees a scene for every so many steps, within limits, and this many windows of each.
_STEPS_A_SCENE, _EM_SCENES, _EM_WINDOWS = 6, (8, 256), 12
_STANDARDISING_SCENES = 32
# The most backgrounds that the locating head hears beside the clips.
_MOST_OTHERS = 64
# Validation has so many scenes for each source without times, within limits, and at most so many
# seconds of clips as they were recorded.
_SCENES_A_SOURCE, _VALIDATION_SCENES, _RECORDED_SECONDS = 2, (12, 256), 3600
# Soft F1 saturates from a cold start, so it is phased in over this share of the steps.
_WARM_SHARE = 0.2


class TrackerTraining:
    """All that trains one tracker on one split. Every rank makes the same calls."""

    def __init__(self, tracker: Tracker, split: Split, objective: Objective, seed: int) -> None:
        self.tracker, self.objective, self.seed = tracker, objective, seed
        self.config, self.unlabelled = objective.config, split.unlabelled
        self.training, self.validation = split.training, split.validation

    def start(
        self,
        workspace: Workspace | None = None,
        report: Report = lambda *_: None,
        trained: bool = False,
    ) -> None:
        """Find the sounds in the clips by their loudness, and fit a new tracker's streams by EM."""
        tracker, config, seed = self.tracker.eval(), self.config, self.seed
        self._locator = Locator(self.training, self.validation)
        self.locating_steps = config.scenes.locating_steps * bool(self._locator.untimed)
        self.use(self._locator.by_loudness())
        if trained:
            return
        count = int(np.clip(config.scenes.steps // _STEPS_A_SCENE, *_EM_SCENES))
        scenes = ranks.shared_map(lambda n: self.scenes.make([0, n]).waveform, range(count))
        order = np.random.default_rng(seed).permutation(len(self.unlabelled))[:count]
        waveforms = [*scenes, *(self.unlabelled[n] for n in order)]
        em = replace(config.em, windows_per_clip=_EM_WINDOWS)
        fit_extractor(tracker.extractor, waveforms, em, seed, None, workspace, report)
        with torch.no_grad():
            sample = torch.stack(scenes[:_STANDARDISING_SCENES]).to(tracker.centre.device)
            tracker.standardise(torch.cat(tracker.vectors(sample)))

    def locate(self, head: nn.Module) -> Phases:
        """Train the locating head, if any clip lacks times, and take its times from then on."""
        if self.locating_steps:
            count = min(_MOST_OTHERS, len(self.training) // 8 + 4)
            others = [self.scenes.background([1, n]) for n in range(count)]
            tracker, steps = self.tracker, self.locating_steps
            yield locating_phase(tracker, head, self.training, others, steps, self.seed)
            self.use(self._locator.by_head(tracker, head))

    def use(self, located: Located) -> None:
        """Make scenes from the sounds at these times: the training clips', then the others'."""
        self.located, seconds = located, self.config.scenes.seconds
        self.scenes = Scenes(_timed(self.training, located), seconds, [self.seed, 0])

    def batches(self) -> "_SceneBatches":
        return _SceneBatches(self.scenes, ranks.share(range(self.config.scenes.batch_size)))

    def loss(self, scenes: Sequence[Scene], step: int) -> Tensor:
        """Over the blocks of all ranks' scenes."""
        tracker, config = self.tracker, self.config.scenes
        # A rank without scenes scores a stand-in, so that it too has gradients to average.
        mine = scenes or [Scene(torch.zeros(self.scenes.size), [])]

        def vectors(some: Sequence[Scene]) -> Tensor:
            waveforms = sent(torch.stack([scene.waveform for scene in some]), tracker.centre.device)
            return torch.stack(tracker.vectors(waveforms))

        scores = tracker.score(self._dropped(in_branches(vectors, mine, tracker.extractor), step))
        targets = torch.stack(
            [block_targets(x.events, tracker.labels, scores.shape[1], tracker.block) for x in mine]
        )
        rows = (x[: len(scenes)] for x in (scores, sent(targets, scores.device).to(scores)))
        scores, targets = ranks.gather_with_gradient(*rows)
        warmth = min(1, step / (_WARM_SHARE * config.steps))
        return self.objective.of_tracks(scores, targets, tracker.block, warmth)

    def _dropped(self, vectors: Tensor, step: int) -> Tensor:
        """Without some dimensions. A scene loses the same ones on whichever rank it is."""
        config = self.config.scenes
        rng = np.random.default_rng([self.seed, step, 7])
        kept = rng.random((config.batch_size, 1, vectors.shape[2])) >= config.dropout
        mine = ranks.share(range(config.batch_size)) or [0]
        return vectors * sent(torch.from_numpy(kept[mine]), vectors.device) / (1 - config.dropout)

    def calibrate(self) -> tuple[dict[str, float], float]:
        """Set the thresholds on sources and backgrounds that training never heard.

        Returns the metrics there and the objective; nothing if no labelled source was held out.
        """
        clips = _timed(self.validation, self.located[len(self.training) :])
        if not clips.targets.any():
            return {}, 0.0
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
        return calibrate_tracker(self.tracker, recordings, sources), self._objective(recordings)

    @torch.no_grad()
    def _objective(self, recordings: Sequence[Tracked]) -> float:
        labels, block, device = self.tracker.labels, self.tracker.block, self.tracker.centre.device
        tracks = torch.from_numpy(np.concatenate([x.tracks for x in recordings])).to(device)
        targets = torch.cat(
            [block_targets(x.events, labels, len(x.tracks), block) for x in recordings]
        )
        return float(self.objective.of_tracks(tracks[None], targets[None].to(tracks), block))

    def _track_scenes(self, clips: Clips, count: int) -> list[Tracked]:
        scenes = Scenes(clips, self.config.scenes.seconds, [self.seed, 1])

        def tracked(number: int) -> Tracked:
            waveform, events = scenes.recording([3, number])
            (tracks,) = self.tracker.track_each([waveform])
            return Tracked(tracks.numpy(), events, len(waveform) / clips.sample_rate)

        def share(numbers: list[int]) -> list[Tracked]:
            return list(side_by_side(tracked, track(numbers, "Validating"), self.tracker))

        return ranks.shared_list(share, range(count))

    def _track_clips(self, clips: Clips) -> list[Tracked]:
        clips = clips.at_most(_RECORDED_SECONDS, self.seed)
        tracks = (x.numpy() for x in ranks.shared_list(self.tracker.track_each, clips.waveforms))
        return list(map(Tracked, tracks, clips.timed_events, clips.seconds))


def _timed(clips: Clips, located: Located) -> Clips:
    return replace(clips, events=[[Event(*x) for x in clip] for clip in located[: len(clips)]])


class _SceneBatches(Dataset):
    """This rank's scenes of any step. They depend on the seed and the step alone."""

    def __init__(self, scenes: Scenes, places: Sequence[int]) -> None:
        self.scenes, self.places = scenes, places

    def __getitem__(self, step: int) -> list[Scene]:
        return [self.scenes.make([2, step, place]) for place in self.places]
