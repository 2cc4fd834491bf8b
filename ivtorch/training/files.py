"""From labelled audio to a saved detector."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ivtorch.config import Resources
from ivtorch.data.annotations.marks import Timing
from ivtorch.data.clips import Clips
from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import Manifest
from ivtorch.data.recordings import Audio, list_audio, list_data, with_background
from ivtorch.data.segments import read_clips, read_unlabelled
from ivtorch.detector import Detector
from ivtorch.inference.saving import save
from ivtorch.models.extractor import Extractor
from ivtorch.report.labels import describe_labels
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import note
from ivtorch.training.fit import check_config, fit_detector, with_task
from ivtorch.training.jobs import (
    AnyConfig,
    check_job,
    for_input,
    job,
    settled_config,
    with_chosen_rate,
)


def train(
    data: Audio,
    out: str | Path | None = None,
    config: AnyConfig = None,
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
    frame_rate: int | None = None,
) -> Detector:
    """Run EM, tune, and set thresholds. The validation metrics are in `detector.validation`.

    Args:
        data: One or more folders of class folders, tables or annotated recordings. It may also be
            `Clips`, or a list or `Dataset` of `(waveform, labels)` or `(waveform, rate, labels)`.
        out: A new folder to save the model in.
        config: A `DetectorConfig`, a YAML file of one, or the name of a shipped one such as
            `huang`. The default is `multistream`.
        seed: The seed of every random choice.
        backend: A class, or its path, in place of the config's back-end.
        frame_head: A class, or its path, in place of the config's frame head.
        background: Recordings of the site, or any other sounds that hold none of the labels.
        unlabelled: More audio for the UBMs and the matrices.
        extractor: A fitted extractor to start from. It takes the place of the config's streams and
            of their EM.
        skip_bad: Whether files that cannot be read are left out, instead of stopping the job.
        root: The folder in which a manifest's paths start, if that is not its own.
        timing: Whether a manifest's times mark events or cut excerpts.
        resources: The devices, the memory limit and the work folder. With `out` or a work folder,
            the same call takes up a job that was killed.
        sample_rate: The rate in hertz of waveforms that come without one. The model chooses its own
            rate.
        labels: The names of the classes, for labels in memory that are numbers or 0/1 rows.
        frame_rate: The number of frames in a second, if the data are precomputed frames. The
            default is 100.
    """
    config = settled_config(config).with_backend(backend).with_frame_head(frame_head)
    model, resources = config.model, resources or Resources()
    if extractor is not None:
        streams, rate = extractor.config.streams, extractor.config.sample_rate
        model = replace(model, streams=streams, sample_rate=rate)
    check_job(out, seed, resources)
    listed = list_data(data, root, timing, sample_rate, labels, model.frame_dim)
    if extractor is None or model.frame_dim:
        model = for_input(model, listed.entries, frame_rate)
    manifest = Manifest([entry.for_frames(model.frame_dim) for entry in listed.entries])
    manifest = with_background(manifest, background, root, sample_rate, model.frame_dim)
    require(any(entry.labels for entry in manifest.entries), "no clip has a label")
    extra = list_audio(unlabelled, None, sample_rate, "unlabelled", model.frame_dim)
    require(
        extractor is None or not extra, "unlabelled audio is for EM, which a reused extractor skips"
    )
    check_config(replace(config, model=model))

    with job(out, resources) as (workspace, _):
        holder = AudioHolder(with_chosen_rate(model, manifest).sample_rate, workspace)
        clips, _ = read_clips(manifest, holder, skip_bad)
        require(clips.labels, "no clip that can be read has a label")
        more = read_unlabelled(list(dict.fromkeys(e.audio for e in extra)), holder, skip_bad)
        model = with_task(model, clips)
        _describe(manifest, clips, model.task)
        detector = fit_detector(
            clips,
            model,
            config.training,
            seed,
            extractor,
            more,
            resources.trainer_arguments(),
            workspace,
            merge_alike=True,
        )
        if out is not None:
            ranks.from_first(lambda: save(detector, out))
    return detector


def _describe(manifest: Manifest, clips: Clips, task: str) -> None:
    if any(entry.event for entry in manifest.entries):
        note("The times mark events: the rest of each recording is background")
    if any(entry.timed and not entry.event for entry in manifest.entries):
        note("The times cut excerpts: audio outside them is not used")
    sources = len(set(clips.groups or ()))
    note(f"{len(clips)} clips from {sources} sources, {len(clips.labels)} labels: {task}")
    note(describe_labels(clips))
