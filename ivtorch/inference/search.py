"""Finding more of a sound from a few examples."""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path

import numpy as np
from torch import Tensor

from ivtorch.config import EMConfig, ModelConfig, TrackerConfig
from ivtorch.data.entries import Entry
from ivtorch.data.examples import laid_into, list_examples, rate_for, read_examples, sample_audio
from ivtorch.data.recordings import Audio, list_audio
from ivtorch.detector import Detector
from ivtorch.inference.files import OnError
from ivtorch.inference.searcher import CANDIDATES, Occurrence, Searcher
from ivtorch.models.extractor import Extractor
from ivtorch.models.fitting import fit_extractor
from ivtorch.models.tracker import Tracker
from ivtorch.runtime.errors import require
from ivtorch.runtime.progress import note

_EM = EMConfig(ubm_iterations=6, matrix_iterations=3, ubm_frames=40_000, windows_per_clip=16)
# EM hears so many seconds of each piece of the sample, and about so many scenes of the examples.
_EM_SECONDS, _EM_SCENES = 5, 10


def search(
    examples: Audio,
    audio: Audio,
    top: int = 100,
    model: Detector | Extractor | None = None,
    label: str | None = None,
    on_error: OnError = None,
    root: Path | None = None,
    sample_rate: int | None = None,
    seed: int = 0,
) -> list[Occurrence]:
    """The occurrences in `audio` that are most like the examples, best first.

    A score compares an occurrence with the rest of this audio, where zero is ordinary.

    Args:
        examples: Examples of one kind of sound, of which one to ten are enough. They are given as
            `audio` is, and each event in a table counts as one.
        audio: Files, folders or manifests, or audio in memory, as for `tag`.
        top: The most occurrences to return.
        model: A model whose extractor is used, whatever its labels are. By default, an extractor is
            fitted to the audio.
        label: The label of the results. The default is that of the examples' table, or else
            `match`. It also chooses the examples from a table with several labels.
        on_error: A function that is given the error of each unusable file in `audio`, after which
            the rest go on. Without it, the first error is raised. An unusable example always
            raises.
        root: The folder in which a manifest's paths start, if that is not its own.
        sample_rate: The rate in hertz of waveforms that come without one.
        seed: The seed of every random choice.
    """
    require(
        isinstance(top, Integral) and 0 < top <= CANDIDATES,
        f"top must be 1 to {CANDIDATES}, not {top}",
    )
    require(seed >= 0, f"the seed must not be negative, not {seed}")
    given = list_examples(examples, label, root, sample_rate)
    require(entries := list_audio(audio, root, sample_rate), "there is no audio to search")
    extractor = model.extractor if isinstance(model, Detector) else model
    require(
        not (extractor and extractor.config.frame_dim),
        "a search mixes its examples as audio, so its model cannot take precomputed frames",
    )
    rate, reason = (extractor.config.sample_rate, "") if extractor else rate_for(given, entries)
    if reason:
        note(f"Searching at {rate / 1000:g} kHz, since {reason}")
    searcher = prepare(read_examples(given, rate), entries, extractor or rate, seed)
    label = label or next((entry.labels[0] for entry in given if entry.labels), "match")
    return searcher.rank(searcher.scan(entries, on_error), searcher.examples, label)[:top]


def prepare(
    sounds: Sequence[Tensor], entries: Sequence[Entry], model: Extractor | int, seed: int
) -> Searcher:
    """With the given extractor, or with a new one at the given sample rate."""
    extractor = model if isinstance(model, Extractor) else Extractor(ModelConfig(model))
    rate, streams = extractor.config.sample_rate, extractor.config.streams
    rng = np.random.default_rng(seed)
    # Audio that is all silent or unreadable gives no sample, and its faults are still to be told.
    sample = sample_audio(entries, rate, rng) or sounds
    if extractor is not model:
        # The sample may hold nothing like the examples.
        scenes = laid_into(sounds, sample, max(1, _EM_SCENES // len(sounds)), rate, rng)
        clips = [*(x[: _EM_SECONDS * rate] for x in sample), *(x.waveform for x in scenes)]
        fit_extractor(extractor, clips, _EM, seed)
    tracker = Tracker(TrackerConfig(streams, head="torch.nn.Identity"), rate, [])
    tracker.extractor.load_state_dict(extractor.state_dict())
    parts = [size for stream in streams for size in (stream.rank, stream.components)]
    return Searcher(tracker.to(extractor.device).eval(), parts, sounds, sample, rng)
