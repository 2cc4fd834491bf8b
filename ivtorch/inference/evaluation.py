"""How well a detector does on labelled audio: as a tagger of clips, and as a finder of events."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ivtorch.data.annotations.marks import Timing
from ivtorch.data.manifest import Manifest
from ivtorch.data.recordings import Audio, list_data, with_background
from ivtorch.data.tables import distinct_labels
from ivtorch.detector import EVENT_PREFIX, Detector
from ivtorch.inference import clip_evaluation, event_evaluation
from ivtorch.inference.clip_evaluation import ClipEvaluation, evaluate_clips
from ivtorch.inference.event_evaluation import EventEvaluation, evaluate_events, known_recordings
from ivtorch.inference.saving import require_free, save
from ivtorch.report.output import claim_folder
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import note


@dataclass(frozen=True)
class Evaluation(ClipEvaluation):
    """What `evaluate` measured: of the clips, and of the events where those are known."""

    events: EventEvaluation | None = None
    """Of the recordings that are timed or hold only background, if there are any."""

    def print(self) -> None:
        # Without any label, the clips' figures say nothing that the false events do not.
        if self.targets.any() or not self.events:
            super().print()
        if self.events:
            self.events.print()

    def write(self, folder: Path) -> None:
        super().write(folder)
        if self.events:
            self.events.write(folder)


@ranks.alone()
def evaluate(
    detector: Detector,
    data: Audio = None,
    out: str | Path | None = None,
    skip_bad: bool = False,
    root: Path | None = None,
    timing: Timing = "auto",
    *,
    background: Audio = (),
    save_model: str | Path | None = None,
    precision: float | None = None,
    false_rate: float | None = None,
    sample_rate: int | None = None,
    labels: Sequence[str] | None = None,
) -> Evaluation:
    """Score clips as `tag` would, and timed recordings and background as `detect` would.

    Args:
        detector: The detector to measure. It is not changed.
        data: Labelled audio, in any form that `train` takes.
        out: A folder for tables and plots.
        skip_bad: Whether files that cannot be read are left out, instead of stopping the job.
        root: The folder in which a manifest's paths start, if that is not its own.
        timing: Whether a manifest's times mark events or cut excerpts.
        background: Audio that holds none of the labels.
        save_model: A new folder for a copy of the model, whose event thresholds are set to meet
            `precision` or `false_rate`.
        precision: The share of each class's events that should be real, on this audio.
        false_rate: The false events an hour to allow, on this audio.
        sample_rate: The rate in hertz of waveforms that come without one.
        labels: The names of the classes, for labels in memory that are numbers or 0/1 rows.
    """
    dim = detector.config.frame_dim
    manifest = list_data(() if data is None else data, root, timing, sample_rate, labels, dim)
    manifest = with_background(manifest, background, root, sample_rate, dim)
    require(manifest.entries, "name labelled data, or audio as --background")
    _check_labels(detector, manifest)
    recordings = known_recordings(manifest)
    aims = (precision is not None) + (false_rate is not None)
    require(aims == bool(save_model), "--save-model goes with one of --precision and --false-rate")
    if save_model:
        require(precision is None or 0 < precision <= 1, "a precision lies above 0, and up to 1")
        require(false_rate is None or 0 <= false_rate < 1e9, "a false rate must not be negative")
        require(recordings, "thresholds for events need timed labels, or background audio")
        timed = any(recordings.values())
        require(precision is None or timed, "a precision can only be measured on timed labels")
        require(detector.tracker, "thresholds for events need a model with a tracker")
        require(not out or Path(out).resolve() != Path(save_model).resolve(), "name two folders")
        require_free(Path(save_model))
    outputs = clip_evaluation.OUTPUTS + event_evaluation.OUTPUTS * bool(recordings)
    folder = None if out is None else claim_folder(Path(out), outputs)

    clips = evaluate_clips(detector, manifest, skip_bad)
    evaluation = Evaluation(**vars(clips), events=evaluate_events(detector, recordings, skip_bad))
    if folder:
        evaluation.write(folder)
    if save_model:
        if evaluation.events is None:
            raise InputError("none of the timed or background recordings can be read")
        _save_with_thresholds(detector, evaluation.events, precision, false_rate, save_model)
    return evaluation


def _check_labels(detector: Detector, manifest: Manifest) -> None:
    listed = {label for entry in manifest.entries for label in entry.labels}
    distinct_labels([*listed, *detector.labels])
    unknown = sorted(listed - set(detector.labels))
    require(
        not listed or len(unknown) < len(listed),
        f"the data have none of the model's labels, {', '.join(map(repr, detector.labels))}",
    )
    if unknown:
        note(f"Counted as background, since the model lacks them: {', '.join(map(repr, unknown))}")


def _save_with_thresholds(
    detector: Detector,
    events: EventEvaluation,
    precision: float | None,
    false_rate: float | None,
    folder: str | Path,
) -> None:
    thresholds, changed = events.thresholds_for(precision, false_rate), copy.deepcopy(detector)
    changed.event_thresholds.copy_(thresholds)
    # The validation's event figures were those of the old thresholds.
    changed.validation = {
        k: x for k, x in detector.validation.items() if not k.startswith(EVENT_PREFIX)
    }
    save(changed, folder)
    figures = {name: float(x[1]) for name, x in events.timeline.figures(thresholds).items()}
    found = "precision {precision:.3f}, recall {recall:.3f} and " * events.has_events
    found += "{false_events_an_hour:.1f} false events an hour"
    note(f"Saved {folder}. On the audio that chose its thresholds it has {found.format(**figures)}")
