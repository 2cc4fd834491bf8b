"""Finishing a detector on its extractor as it stands: heads, fusion weights and thresholds."""

import copy
import math
from itertools import product

import torch
from torch import Tensor

from ivtorch.backends.head import View
from ivtorch.data.clips import Clips
from ivtorch.detector import Detector
from ivtorch.metrics import F1, Ranking
from ivtorch.runtime import ranks
from ivtorch.runtime.progress import track
from ivtorch.training.data import ClipDataModule
from ivtorch.training.heads import Examples, calibrate, fit_head

State = dict[str, Tensor]

LEAST_VALIDATION = 20
"""Fewer validation clips can neither show that tuning helps nor place a threshold."""


def finish(
    detector: Detector, data: ClipDataModule, l2: dict[View, float]
) -> tuple[State, list[Tensor]]:
    """Fit heads without the validation clips, calibrate and judge them, and fit them on all clips.

    A head that is not yet in `l2` has its penalty chosen and entered there. Ranks take a fit
    each. Returns the state of the first heads, and their scores of the validation clips.
    """
    config, views = data.config, [head.view for head in detector.each_head()]
    training_clips, validation_clips = _clips(detector, data)
    examples = Examples.join(*(_examples(detector, clips) for clips in training_clips))

    def fit(
        view: View, penalty: float, judge: Examples | None = None
    ) -> tuple[float, float, State]:
        head, merit = fit_head(detector, view, examples, config, penalty, data.seed), 0.0
        if judge:
            with torch.no_grad():
                margins = detector.margins(head(judge.embeddings))
            merit = _figures(detector, margins, judge.targets)["average_precision"]
        return merit, penalty, {name: x.cpu() for name, x in head.state_dict().items()}

    def fit_heads(judge: Examples | None, penalties: list[float]) -> None:
        trials = [
            x for view in views for x in product([view], [l2[view]] if view in l2 else penalties)
        ]
        results = ranks.shared_list(
            lambda mine: [fit(*trial, judge) for trial in track(mine, "Fitting back-ends")], trials
        )
        for view in views:
            own = (r for r, trial in zip(results, trials, strict=True) if trial[0] == view)
            _, l2[view], state = max(own, key=lambda result: result[:2])
            detector.heads[view].load_state_dict(state)

    scores = []
    if len(validation_clips):
        validation = _examples(detector, validation_clips)
        fit_heads(validation, config.l2)
        with torch.no_grad():
            scores = detector.head_scores(validation.embeddings)
        _judge(detector, scores, validation.targets)
        examples = Examples.join(examples, validation)
    unaware_heads = copy.deepcopy(detector.heads.state_dict())
    fit_heads(None, config.l2[:1])
    return unaware_heads, scores


def fuse_tracker(detector: Detector, data: ClipDataModule, head_scores: list[Tensor]) -> None:
    """Calibrate and judge again, with the finished tracker beside the scores that `finish` gave."""
    clips = _clips(detector, data)[1]
    if (tracker := detector.tracker) and len(clips):
        peaks = ranks.shared_rows(lambda x: tracker.peaks(tracker.track_each(x)), clips.waveforms)
        scores = [x.to(detector.fusion) for x in (*head_scores, peaks)]
        _judge(detector, scores, clips.targets.to(detector.fusion))


def _clips(detector: Detector, data: ClipDataModule) -> tuple[list[Clips], Clips]:
    hop = detector.config.window_hop if detector.config.window else math.inf
    return data.for_backends(data.config.backend_windows * hop)


def _judge(detector: Detector, scores: list[Tensor], targets: Tensor) -> None:
    def judged() -> tuple[Tensor, Tensor, dict[str, float]]:
        if len(targets) >= LEAST_VALIDATION:
            calibrate(detector, scores, targets)
        figures = _figures(detector, detector.fuse(scores) - detector.thresholds, targets)
        return detector.fusion.cpu(), detector.thresholds.cpu(), figures

    fusion, thresholds, detector.validation = ranks.from_first(judged)
    detector.fusion.copy_(fusion)
    detector.thresholds.copy_(thresholds)


def _examples(detector: Detector, clips: Clips) -> Examples:
    embeddings = detector.extractor.embed_shared(clips.waveforms)
    return Examples(embeddings, clips.targets.to(embeddings.clips))


def _figures(detector: Detector, scores: Tensor, targets: Tensor) -> dict[str, float]:
    decisions, targets = detector.decide(scores).cpu(), targets.cpu()
    counted = F1(scores.shape[1])(decisions, targets)
    ranked = Ranking(scores.shape[1])(scores.cpu(), targets)
    return {
        "clips": len(targets),
        "average_precision": float(ranked["mean_average_precision"]),
        "macro_f1": float(counted["macro_f1"]),
        "micro_f1": float(counted["micro_f1"]),
        "accuracy": float((decisions == targets).all(1).float().mean()),
    }
