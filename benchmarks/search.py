"""`search` beside YAMNet's embeddings: five examples of a class, and the soundscapes to search.

    python benchmarks/search.py [--yamnet FILE] [--draws N] [--whole N] [the recipe's options]

The examples are clips of the training side. Of as many top rows as there are true events, `held`
is the share of those events that a row touches, and `timed` the share where half of each lies in
the other. A row counts for one event at most.

Only `search` starts from nothing for every draw. To afford more draws, the other systems fit and
scan once, with one example of each class, and then rank for each draw. `yamnet` takes the peaks of
the cosine with the examples' mean, and `yamnet_pipeline` goes through all that the i-vectors do.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter1d
from scipy.signal import find_peaks, peak_widths
from torch import Tensor
from torch.nn.functional import normalize
from trackers import CONFIGS, YAMNet

from ivtorch.data.clips import Clips
from ivtorch.data.entries import Entry
from ivtorch.data.examples import sample_audio
from ivtorch.data.recordings import list_audio
from ivtorch.experiments.detection import Recording
from ivtorch.experiments.run import recipe_config
from ivtorch.experiments.soundscape_test import SoundscapesConfig, SoundscapeTest
from ivtorch.inference.search import prepare, search
from ivtorch.inference.searcher import CANDIDATES, Occurrence, Searcher
from ivtorch.metrics.matching import Pairs, overlap_matches
from ivtorch.report.text import print_table
from ivtorch.runtime.errors import clean_exit
from ivtorch.runtime.progress import note, track
from ivtorch.runtime.waveforms import loaded

EXAMPLES, EMBEDDING = 5, 1024
# The blocks that YAMNet's cosines are smoothed over, and the share of its height by which a peak
# must stand out. They were chosen on soundscapes of the training side.
SMOOTHING, PROMINENCE = 4, 0.5

System = Callable[[Sequence[Tensor]], Sequence[Occurrence]]


class Embeddings(YAMNet):
    """Standardised, as a tracker's block vectors are."""

    def __init__(self, clips: Clips, file: Path) -> None:
        super().__init__(clips, file)
        self.centre, self.scale = torch.zeros(EMBEDDING), torch.ones(EMBEDDING)

    def describe(self, waveform: Tensor, blocks: int) -> Tensor:
        return (super().describe(waveform, blocks) - self.centre) / self.scale


def ranking(searcher: Searcher, entries: Sequence[Entry]) -> System:
    found = searcher.scan(entries, None)
    return lambda sounds: searcher.rank(found, searcher.describe(sounds), "")


def cosine_peaks(searcher: Searcher, entries: Sequence[Entry], audio: Sequence[Tensor]) -> System:
    """The embeddings are centred on the audio, and the examples are laid into it."""
    recordings, block = list(map(normalize, searcher.vectors(audio))), searcher.tracker.block

    def find(sounds: Sequence[Tensor]) -> list[Occurrence]:
        query, rows = normalize(searcher.in_scenes(sounds)).mean(0), []
        for entry, vectors in zip(entries, recordings, strict=True):
            cosines = gaussian_filter1d((vectors @ query).numpy(), SMOOTHING)
            cosines = np.pad(cosines, 1, constant_values=cosines.min())
            peaks, _ = find_peaks(cosines, prominence=PROMINENCE * (cosines - cosines.min()))
            for peak, *edges in zip(peaks, *peak_widths(cosines, peaks)[2:], strict=True):
                onset, offset = (np.array(edges) - 0.5) * block
                rows.append(Occurrence(entry.name, onset, offset, "", cosines[peak]))
        return sorted(rows, key=lambda row: -row.score)

    return find


def shares(rows: Sequence[Occurrence], recordings: Sequence[Recording], label: str) -> list[float]:
    """Of the true events: those held, and those timed."""
    starts = {f"audio[{number}]": 1000 * number for number in range(len(recordings))}
    true = np.array(
        [
            (start + event.onset, start + event.offset)
            for start, recording in zip(starts.values(), recordings, strict=True)
            for event in recording.events
            if event.label == label
        ]
    )
    found = np.array([np.add(row[1:3], starts[row.path]) for row in rows[: len(true)]])
    matches = Pairs.within(found, true).one_to_one(), overlap_matches(found, true)
    return [len(pairs.found) / len(true) for pairs in matches]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--yamnet", type=Path, help="as for trackers.py")
    parser.add_argument("--draws", type=int, default=10, help="of examples, for each class")
    parser.add_argument("--whole", type=int, default=1, help="how many of them `search` is given")
    options, sys.argv[1:] = parser.parse_known_args()
    config = recipe_config(SoundscapesConfig, CONFIGS / "soundscapes.yaml", None)[0]
    test, rng = SoundscapeTest(config), np.random.default_rng([config.seed, 8])
    clips, rate, seed = test.conditions["clips"], test.sample_rate, config.seed
    members = [np.flatnonzero(column) for column in clips.targets.T]
    draws = [
        [[loaded(clips.waveforms[n]) for n in rng.permutation(own)[:EXAMPLES]] for own in members]
        for _ in range(options.draws)
    ]
    audio = [loaded(recording.waveform) for recording in test.recordings]
    entries = list_audio(audio, None, rate)
    table: list[list[str | float]] = []
    seconds, events = sum(map(len, audio)) / rate, sum(len(x.events) for x in test.recordings)
    note(f"{events} events in {seconds / 60:.0f} minutes")

    def measure(name: str, system: System, count: int) -> None:
        start = time.process_time()
        figures = np.array(
            [
                shares(system(sounds), test.recordings, label)
                for draw in track(draws[:count], name)
                for label, sounds in zip(test.labels, draw, strict=True)
            ]
        ).reshape(-1, len(test.labels), 2)
        cost, held = (time.process_time() - start) / figures[..., 0].size, figures[..., 0]
        note(f"{name}: {cost:.1f} CPU seconds each; held by draw {held.mean(1).round(3)}")
        table.append([name, len(held), *figures.mean((0, 1)).tolist(), *held.mean(0).tolist()])

    mixed = [sounds[0] for sounds in draws[0]]
    measure("search_fitted_once", ranking(prepare(mixed, entries, rate, seed), entries), len(draws))
    if options.yamnet:
        network, sample = Embeddings(clips, options.yamnet), sample_audio(entries, rate, rng)
        searcher = Searcher(network, [EMBEDDING], mixed, sample, rng)
        measure("yamnet", cosine_peaks(searcher, entries, audio), len(draws))
        measure("yamnet_pipeline", ranking(searcher, entries), len(draws))
    if options.whole:
        whole = partial(search, audio=audio, top=CANDIDATES, sample_rate=rate, seed=seed)
        measure("search", whole, options.whole)
    columns = ["system", "draws", "held", "timed", *test.labels]
    print_table(f"{test.title}, seed {seed}", columns, table)


if __name__ == "__main__":
    with clean_exit():
        main()
