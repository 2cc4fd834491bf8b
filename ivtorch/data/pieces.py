"""Listed recordings, read piece by piece."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ivtorch.data.entries import Entry
from ivtorch.data.excerpts import stream_entry
from ivtorch.runtime.progress import bar


def stream_each(entries: Sequence[Entry], sample_rate: int) -> Iterator[Iterator[Tensor]]:
    """The pieces of each entry, with the seconds read so far on stderr."""

    def pieces(entry: Entry) -> Iterator[Tensor]:
        for piece in stream_entry(entry, sample_rate):
            progress.update(round(len(piece) / sample_rate))
            yield piece

    with bar("Seconds of audio") as progress:
        for number, entry in enumerate(entries, 1):
            progress.set_postfix_str(f"file {number} of {len(entries)}", refresh=False)
            yield pieces(entry)
