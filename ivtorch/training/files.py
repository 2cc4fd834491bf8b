"""From labelled audio to a saved detector."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ivtorch.config import DetectorConfig, Resources
from ivtorch.data.annotations.marks import Timing
from ivtorch.data.clips import Clips
from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import Manifest
from ivtorch.data.recordings import Audio, list_audio, list_data, with_background
from ivtorch.data.sample_rate import choose_sample_rate
from ivtorch.data.segments import read_clips, read_unlabelled
from ivtorch.detector import Detector
from ivtorch.inference.saving import require_free, save
from ivtorch.models.extractor import Extractor
from ivtorch.report.labels import describe_labels
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.parsing import parse_config
from ivtorch.runtime.progress import note
from ivtorch.training.fit import check_config, fit_detector, with_task
from ivtorch.training.launch import launched
from ivtorch.workspace import Workspace


def train(
    data: Audio,
    out: str | Path | None = None,
    config: DetectorConfig | str | Path | None = None,
    seed: int = 0,
    *,
    backend: str | type | None = None,
    frame_head: str | type | None = None,
    background: Audio = (),
    unlabelled: Audio = (),
    extractor: Extractor | None = None,
    skip_bad: bool = False,
    root: Path | None = None,
    timing: Timing = "auto",
    resources: Resources | None = None,
    sample_rate: int | None = None,
    labels: Sequence[str] | None = None,
) -> Detector:
    """Run EM, tune, and set thresholds. The validation metrics are in `detector.validation`.

    Args:
        data: Class folders, tables or annotated recordings; or several. Or `Clips`, or a list or
            `Dataset` of `(waveform, labels)` or `(waveform, rate, labels)`.
        out: A new folder to save the model in.
        config: Or a YAML file of it, or a name such as `huang`. By default, `multistream`.
        seed: Of everything random.
        backend: A class, or its path, in place of the config's back-end.
        frame_head: Likewise for the frame head.
        background: Recordings of the site, or any other sounds that hold none of the labels.
        unlabelled: More audio for the UBMs and the matrices.
        extractor: A trained one to start from, in place of the config's streams and of EM.
        skip_bad: Leave out files that cannot be read, instead of stopping.
        root: Where a manifest's paths start, if not beside it.
        timing: Whether a manifest's times mark events or cut excerpts.
        resources: Devices, memory and the work folder. With `out` or a work folder, the same
            call takes up a job that was killed.
        sample_rate: Of waveforms that come without their rate. The model chooses its own.
        labels: The names of the classes, for labels in memory that are numbers or 0/1 rows.
    """
    if isinstance(config, str | Path):
        config = parse_config(DetectorConfig, [f"--config={config}"])[0]
    config = (config or DetectorConfig()).with_backend(backend).with_frame_head(frame_head)
    extra = list_audio(unlabelled, None, sample_rate, "unlabelled")
    if extractor is not None:
        require(not extra, "unlabelled audio is for EM, which a reused extractor skips")
        streams, rate = extractor.config.streams, extractor.config.sample_rate
        config = replace(config, model=replace(config.model, streams=streams, sample_rate=rate))
    resources = resources or Resources()
    require(0 <= seed < 2**32, "the seed must be 0 to 4,294,967,295")
    if out is not None:
        require_free(Path(out))
        require(
            not (
                resources.work
                and Path(resources.work).resolve().is_relative_to(Path(out).resolve())
            ),
            f"the work folder must lie outside {out}, where only the model may be",
        )
    manifest = list_data(data, root, timing, sample_rate, labels)
    manifest = with_background(manifest, background, root, sample_rate)
    require(any(entry.labels for entry in manifest.entries), "no clip has a label")
    check_config(config)

    unfinished = None if out is None else Path(f"{Path(out).resolve()}.unfinished")
    workspace = Workspace(resources.work or unfinished, resources.memory_gb)
    options = resources.trainer_arguments()
    with launched(options), workspace.job():
        holder = AudioHolder(config.model.sample_rate or _chosen_rate(manifest), workspace)
        clips, _ = read_clips(manifest, holder, skip_bad)
        require(clips.labels, "no clip that can be read has a label")
        more = read_unlabelled(list(dict.fromkeys(e.audio for e in extra)), holder, skip_bad)
        model = with_task(config.model, clips)
        _describe(manifest, clips, model.task)
        detector = fit_detector(
            clips,
            model,
            config.training,
            seed,
            extractor,
            more,
            options,
            workspace,
            merge_alike=True,
        )
        if out is not None:
            ranks.from_first(lambda: save(detector, out))
    Workspace(unfinished).clear()
    return detector


def _chosen_rate(manifest: Manifest) -> int:
    rate, reason = choose_sample_rate(manifest)
    note(f"Sample rate: {rate} Hz" + f", since {reason}" * bool(reason))
    return rate


def _describe(manifest: Manifest, clips: Clips, task: str) -> None:
    if any(entry.event for entry in manifest.entries):
        note("The times mark events: the rest of each recording is background")
    if any(entry.timed and not entry.event for entry in manifest.entries):
        note("The times cut excerpts: audio outside them is not used")
    sources = len(set(clips.groups or ()))
    note(f"{len(clips)} clips from {sources} sources, {len(clips.labels)} labels: {task}")
    note(describe_labels(clips))
