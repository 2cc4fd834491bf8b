"""Listed recordings, read piece by piece."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from torch import Tensor

from ivtorch.data.audio import read_audio, stream_audio
from ivtorch.data.manifest import Entry
from ivtorch.data.segments import stretch
from ivtorch.runtime.progress import bar


def stream_each(entries: Sequence[Entry], sample_rate: int) -> Iterator[Iterator[Tensor]]:
    """The pieces of each entry, with the seconds read so far on stderr."""
    read_once = lru_cache(1)(read_audio)

    def pieces(entry: Entry) -> Iterator[Tensor]:
        source: Iterable[Tensor] = stream_audio(entry.path, sample_rate)
        if entry.timed:
            recording = read_once(entry.path, sample_rate)
            source = [recording[slice(*stretch(entry, recording, sample_rate))]]
        for piece in source:
            progress.update(round(len(piece) / sample_rate))
            yield piece

    with bar("Seconds of audio") as progress:
        for number, entry in enumerate(entries, 1):
            progress.set_postfix_str(f"file {number} of {len(entries)}", refresh=False)
            yield pieces(entry)
