"""From audio without labels to a saved extractor."""

import math
from pathlib import Path

import numpy as np

from ivtorch.config import Resources
from ivtorch.data.holding import AudioHolder
from ivtorch.data.manifest import Manifest
from ivtorch.data.recordings import Audio, list_audio
from ivtorch.data.segments import read_clips
from ivtorch.data.silence import trim_padding
from ivtorch.functional.randomness import seeded
from ivtorch.inference.saving import save
from ivtorch.models import fitting
from ivtorch.models.extractor import Extractor
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import note
from ivtorch.training.jobs import (
    AnyConfig,
    check_job,
    for_input,
    job,
    settled_config,
    with_chosen_rate,
)


def fit_extractor(
    audio: Audio,
    out: str | Path | None = None,
    config: AnyConfig = None,
    seed: int = 0,
    *,
    skip_bad: bool = False,
    root: Path | None = None,
    resources: Resources | None = None,
    sample_rate: int | None = None,
    frame_rate: int | None = None,
) -> Extractor:
    """Fit every stream's UBM and matrix by EM, which needs no labels.

    Args:
        audio: Audio in any form that `tag` takes, or precomputed frames. A long recording is cut
            into clips.
        out: A new folder to save the extractor in.
        config: The config, in any form that `train` takes. Only its `model` and `training.em` are
            used.
        seed: The seed of every random choice.
        skip_bad: Whether files that cannot be read are left out, instead of stopping the job.
        root: The folder in which a manifest's paths start, if that is not its own.
        resources: The devices, the memory limit and the work folder.
        sample_rate: The rate in hertz of waveforms that come without one. The model chooses its own
            rate.
        frame_rate: The number of precomputed frames in a second. The default is 100.
    """
    config, resources = settled_config(config), resources or Resources()
    check_job(out, seed, resources)
    listed = list_audio(audio, root, sample_rate, frame_dim=config.model.frame_dim)
    require(listed, "there is no audio to fit an extractor to")
    model, em = for_input(config.model, listed, frame_rate), config.training.em
    # Files that EM would not see need not be read, and long ones need not be kept whole.
    most = em.clips and math.ceil(2 * em.clips / len(listed))
    drawn = np.sort(np.random.default_rng(seed).permutation(len(listed))[: em.clips])
    entries = [listed[n].for_frames(model.frame_dim)._replace(labels=()) for n in drawn]
    with job(out, resources) as (workspace, device):
        as_one_sound = Manifest([entry._replace(labels=("the audio",)) for entry in entries])
        model = with_chosen_rate(model, as_one_sound)
        with seeded(seed):
            extractor = Extractor(model).to(device).eval()
        holder = AudioHolder(model.sample_rate, workspace)
        clips, _ = read_clips(Manifest(entries), holder, skip_bad, most)
        require(len(clips) > 1, "a matrix models how clips differ, so it needs more than one")
        clips = trim_padding(clips) if model.trim_padding else clips
        seen = min(len(clips), em.clips or len(clips))
        note(f"Fitting to {seen} clips, of {clips.seconds.mean():.1f} s on average")
        if seen < max(len(listed), len(clips)):
            note("They are a sample; `--training.em.clips null` takes all")
        fitting.fit_extractor(extractor, clips.waveforms, em, seed, workspace=workspace)
        extractor = extractor.cpu()
        if out is not None:
            ranks.from_first(lambda: save(extractor, out))
    return extractor
