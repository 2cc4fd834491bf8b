"""An extractor applied to any number of clips or recordings, without gradients."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import compress, islice

import torch
from torch import Tensor

from ivtorch.functional.batches import map_batches
from ivtorch.models.extractor import Embeddings, Extractor
from ivtorch.models.gmm import Statistics
from ivtorch.models.streaming import Recordings, Span, raising, scan_with
from ivtorch.models.vad import active_parts, part_level
from ivtorch.runtime import ranks
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.progress import track
from ivtorch.runtime.waveforms import Waveform, load_ahead

# A longer recording is aligned in parts, whose statistics add up.
_PART_SECONDS = 200
# Each solve reads the whole matrix, so many recordings wait for one.
_SOLVED_TOGETHER = 64


def embed_clips(extractor: Extractor, waveforms: Sequence[Waveform]) -> Embeddings:
    """What back-ends score. Ranks that call this together share the work."""

    def each(padded: Tensor, lengths: Tensor) -> list[Embeddings]:
        return extractor.embed(padded, lengths).to("cpu").each()

    def embed(mine: Sequence[Waveform]) -> Embeddings:
        return Embeddings.join(map_batches(each, mine, extractor.device, extractor))

    with extractor.unchanged():
        parts, places = ranks.in_shares(embed, waveforms)
    return (Embeddings.join(parts).select(places) if parts[1:] else parts[0]).to(extractor.device)


def clip_ivectors(extractor: Extractor, waveforms: Sequence[Waveform]) -> Tensor:
    """`(N, out_features)`, on the CPU."""
    recordings = load_ahead([waveform] for waveform in track(waveforms, "I-vectors"))
    with extractor.unchanged():
        return torch.stack(list(raising(recording_ivectors(extractor, recordings))))


def recording_ivectors(
    extractor: Extractor, recordings: Recordings
) -> Iterator[Tensor | InputError]:
    """For each recording: its i-vector on the CPU, or the error that reading it raised."""
    results = scan_with(_Aligner(extractor), recordings, extractor)
    while some := list(islice(results, _SOLVED_TOGETHER)):
        read = [x for x in some if not isinstance(x, InputError)]
        with torch.no_grad():
            joined = map(Statistics.join, zip(*read, strict=True))
            rows = iter(extractor.vectors(joined).cpu() if read else ())
        yield from (x if isinstance(x, InputError) else next(rows) for x in some)


def window_ivectors(
    extractor: Extractor, recordings: Recordings, window: float, hop: float
) -> Iterator[list[tuple[float, float, Tensor]] | InputError]:
    """For each recording: its windows' starts, ends and i-vectors, or the error of reading it."""
    require(0.01 <= window <= _PART_SECONDS, f"a window must last 0.01 to {_PART_SECONDS} seconds")
    require(0.01 <= hop <= window, "a hop must last from 0.01 seconds to a window")
    return scan_with(_Windows(extractor, window, hop), recordings, extractor)


class _Windows:
    """Each is embedded by itself, so that its level and mean owe nothing to its neighbours."""

    def __init__(self, extractor: Extractor, window: float, hop: float) -> None:
        self.extractor, self.sample_rate = extractor, extractor.config.sample_rate
        unit = extractor.config.frame_dim or 1
        self.size, self.stride = (
            unit * max(1, round(x * self.sample_rate / unit)) for x in (window, hop)
        )
        self.whole = self.size

    @torch.no_grad()
    def score(self, spans: Sequence[Span]) -> list[Tensor]:
        extractor, clips = self.extractor, [span.samples for span in spans]
        return map_batches(lambda *batch: extractor(*batch).cpu(), clips, extractor.device)

    def assemble(self, scored: Sequence[Tensor], samples: int) -> list[tuple[float, float, Tensor]]:
        starts, rate = [n * self.stride for n in range(len(scored))], self.sample_rate
        ends = [start + self.size for start in starts[:-1]] + [samples]
        return [(a / rate, b / rate, x) for a, b, x in zip(starts, ends, scored, strict=True)]


class _Aligner:
    """Gives each stream's statistics of a recording."""

    def __init__(self, extractor: Extractor) -> None:
        self.extractor, self.sample_rate = extractor, extractor.config.sample_rate
        self.size = self.stride = self.whole = _PART_SECONDS * self.sample_rate

    @torch.no_grad()
    def score(self, spans: Sequence[Span]) -> list[tuple[list[Statistics], Tensor]]:
        def each(waveforms: Tensor, lengths: Tensor) -> list[list[Statistics]]:
            aligned = list(self.extractor.align(waveforms, lengths, None))
            return [[x.row(number) for x in aligned] for number in range(len(lengths))]

        clips, vad = [x.samples for x in spans], any(x.config.vad for x in self.extractor)
        levels = [part_level(x, self.sample_rate) if vad else torch.empty(0) for x in clips]
        return list(zip(map_batches(each, clips, self.extractor.device), levels, strict=True))

    def assemble(
        self, scored: Sequence[tuple[list[Statistics], Tensor]], samples: int
    ) -> list[Statistics]:
        """By itself, a part that holds only the noise floor would count as active throughout."""
        aligned, levels = zip(*scored, strict=True)
        totals = []
        for stream, parts in zip(self.extractor, zip(*aligned, strict=True), strict=True):
            if stream.config.vad:
                active = active_parts(torch.stack(levels), stream.config.vad_db)
                parts = tuple(compress(parts, active)) or parts
            totals.append(reduce(Statistics.plus, parts))
        return totals
