"""What a search starts from: its examples, a sample of its audio, and the two mixed."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ivtorch.config import USUAL_RATE
from ivtorch.data.activity import STEP, Habits, loudness
from ivtorch.data.annotations import SUFFIXES
from ivtorch.data.clips import Clips, Event
from ivtorch.data.entries import Entry
from ivtorch.data.excerpts import stream_entry
from ivtorch.data.layers import Layers, shifted
from ivtorch.data.manifest import Manifest, read_manifest
from ivtorch.data.memory import names_files
from ivtorch.data.pieces import stream_each
from ivtorch.data.recordings import Audio, list_audio
from ivtorch.data.sample_rate import RateChoice, choose_sample_rate
from ivtorch.data.scenes import Scene
from ivtorch.data.silence import is_silent
from ivtorch.data.textures import at_level
from ivtorch.models.streaming import Span, scan_with
from ivtorch.runtime.errors import require

_MOST_EXAMPLES, _EXAMPLE_SECONDS = 100, 60
# The sample has so many pieces of these seconds, and at a high rate fewer.
_PIECES, _PIECE_SECONDS, _SAMPLES = 80, 16, 2**26
# A scene's seconds, the most that its sound is cut to, and the least that stay free at each end.
_SCENE_SECONDS, _SOUND_SECONDS, _MARGIN = 4.48, 3.0, 0.25
_DECIBELS = 0, 15


def list_examples(
    examples: Audio, label: str | None, root: Path | None, sample_rate: int | None
) -> list[Entry]:
    """As `list_audio`, but a table's timed events are examples, and its background is none.

    Of a table with several labels, `label` chooses one.
    """
    examples = list(examples) if isinstance(examples, Iterator) else examples
    if not names_files(examples):
        entries = list_audio(examples, root, sample_rate, "examples")
    else:
        entries = []
        for given in [examples] if isinstance(examples, str | Path) else examples:
            table = Path(given).suffix.lower() in SUFFIXES and Path(given).is_file()
            entries += _rows(Path(given), label, root) if table else list_audio(given, root)
    require(entries, "a search needs at least one example")
    require(
        len(entries) <= _MOST_EXAMPLES,
        f"{len(entries)} examples are too many: choose up to {_MOST_EXAMPLES}, or use `train`",
    )
    return entries


def _rows(table: Path, label: str | None, root: Path | None) -> list[Entry]:
    rows = read_manifest(table, root).entries
    labels = sorted({name for row in rows for name in row.labels})
    require(
        len(labels) < 2 or label in labels,
        f"{table}: has the labels {', '.join(labels)}; name the one to search for as the label",
    )
    wanted = label if labels[1:] else "".join(labels)
    return [row for row in rows if not labels or wanted in row.labels]


def rate_for(examples: Sequence[Entry], audio: Sequence[Entry]) -> RateChoice:
    """The rate that the examples need, lowered where the audio lacks their upper band."""
    ours = [entry._replace(labels=("examples",)) for entry in examples]
    own = choose_sample_rate(Manifest(ours))
    if own.rate != USUAL_RATE:
        return own
    theirs = [entry._replace(labels=("audio",)) for entry in audio]
    return min(own, choose_sample_rate(Manifest(ours + theirs)))


def read_examples(entries: Sequence[Entry], rate: int) -> list[Tensor]:
    """A bad example stops the search, which would otherwise look for something else."""

    def read(entry: Entry) -> Tensor:
        pieces, size = [], 0
        for piece in stream_entry(entry, rate):
            pieces.append(piece)
            require(
                (size := size + len(piece)) <= _EXAMPLE_SECONDS * rate,
                f"{entry.title}: lasts over {_EXAMPLE_SECONDS} s; cut an example to its sound",
            )
        require(not is_silent((sound := torch.cat(pieces)).numpy()), f"{entry.title}: is silent")
        return sound

    return list(map(read, entries))


def sample_audio(entries: Sequence[Entry], rate: int, rng: np.random.Generator) -> list[Tensor]:
    """A bounded number of pieces, drawn evenly from some files. Bad ones are passed over."""
    reservoir = _Reservoir(rate, rng)
    shuffled = [entries[number] for number in rng.permutation(len(entries))]
    for number, _ in enumerate(scan_with(reservoir, stream_each(shuffled, rate)), 1):
        if min(number, reservoir.seen) >= 2 * reservoir.count:
            break
    return reservoir.pieces


class _Reservoir:
    def __init__(self, rate: int, rng: np.random.Generator) -> None:
        self.sample_rate, self.rng, self.seen = rate, rng, 0
        self.size = self.stride = self.whole = _PIECE_SECONDS * rate
        self.count = min(_PIECES, _SAMPLES // self.size)
        self.pieces: list[Tensor] = []

    def score(self, spans: Sequence[Span]) -> list[None]:
        for samples, _ in spans:
            start = self.rng.integers(max(0, len(samples) - self.size) + 1)
            if not is_silent((piece := samples[start : start + self.size]).numpy()):
                self.seen += 1
                place = self.seen - 1 if self.seen <= self.count else self.rng.integers(self.seen)
                if place < self.count:
                    self.pieces[place : place + 1] = [piece.clone()]
        return [None] * len(spans)

    def assemble(self, scored: Sequence[None], samples: int) -> None:
        return None


def laid_into(
    sounds: Sequence[Tensor],
    backgrounds: Sequence[Tensor],
    times: int,
    rate: int,
    rng: np.random.Generator,
) -> Iterator[Scene]:
    """So many scenes of each sound in turn: without its silence, varied, and over a background."""
    levels = [loudness(sound.numpy(), rate) for sound in sounds]
    # Bursts stay together, as they do in the stretches that they will be compared with.
    habits, names = Habits.of(levels)._replace(uncut=False), list(map(str, range(len(sounds))))
    events = [
        [Event(first * STEP, end * STEP, name) for first, end in habits.sounds(level).tolist()]
        for level, name in zip(levels, names, strict=True)
    ]
    layers = Layers(Clips(sounds, torch.eye(len(sounds)), names, rate, None, events))
    size, margin = round(_SCENE_SECONDS * rate), round(_MARGIN * rate)
    for name in np.repeat(names, times).tolist():
        layer = layers.excerpt(*layers.draw(rng, name), _SOUND_SECONDS, rng)
        samples = layer.samples[: size - 2 * margin]
        onset = rng.integers(margin, size - margin - len(samples) + 1)
        mixture = _background(backgrounds[int(rng.integers(len(backgrounds)))].numpy(), size, rng)
        mixture[onset:][: len(samples)] += samples * 10 ** (rng.uniform(*_DECIBELS) / 20)
        timed = shifted(layer.events, onset / rate, _SCENE_SECONDS)
        yield Scene(torch.from_numpy(at_level(mixture, -26)), timed)


def _background(piece: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """With a median power of about one, so that its own events do not set the level."""
    samples = np.resize(piece[rng.integers(max(0, len(piece) - size) + 1) :][:size], size)
    powers = [np.square(part).mean() for part in np.array_split(samples, 14)]
    return samples / np.float32(max(np.median(powers), 0.01 * np.mean(powers), 1e-18) ** 0.5)
