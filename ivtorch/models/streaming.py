"""One i-vector for each of many recordings of any length, in bounded memory."""

from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain

import torch
from torch import Tensor

from ivtorch.functional.batches import pad
from ivtorch.models.extractor import Extractor
from ivtorch.models.gmm import Statistics
from ivtorch.runtime.errors import InputError

# A longer recording is aligned in parts, whose statistics add up.
_PART_SECONDS = 200
# Shorter ones are extracted together, once there are this many and they fill a part.
_WAITING_CLIPS = 8


def extract_streamed(
    extractor: Extractor, recordings: Iterable[Iterable[Tensor]]
) -> Iterator[Tensor | InputError]:
    """For each recording, given in pieces: its i-vector, or the error that reading it raised."""
    size = _PART_SECONDS * extractor.config.sample_rate
    short: list[Tensor] = []
    for pieces in recordings:
        parts = _parts(pieces, size)
        try:
            first, second = next(parts), next(parts, None)
            result = None if second is None else _long(extractor, chain([first, second], parts))
        except InputError as error:
            yield from _short(extractor, short)
            yield error
            continue
        if result is None:
            short.append(first)
        if result is not None or (len(short) >= _WAITING_CLIPS and sum(map(len, short)) >= size):
            yield from _short(extractor, short)
        if result is not None:
            yield result
    yield from _short(extractor, short)


def _parts(pieces: Iterable[Tensor], size: int) -> Iterator[Tensor]:
    """Parts of `size` samples; the last takes the remainder too."""
    pending: list[Tensor] = []
    for piece in pieces:
        pending.append(piece)
        while sum(map(len, pending)) >= 2 * size:
            joined = torch.cat(pending)
            yield joined[:size]
            pending = [joined[size:]]
    yield torch.cat(pending) if pending[1:] else pending[0]


def _short(extractor: Extractor, waiting: list[Tensor]) -> list[Tensor]:
    """The i-vectors of the waiting clips, which then wait no longer."""
    ivectors = list(extractor.extract_each(waiting)) if waiting else []
    waiting.clear()
    return ivectors


@torch.no_grad()
def _long(extractor: Extractor, parts: Iterable[Tensor]) -> Tensor:
    aligned = (list(extractor.align(*pad([part], extractor.device), None)) for part in parts)
    total = reduce(lambda left, right: list(map(Statistics.plus, left, right)), aligned)
    return extractor.vectors(total)[0].cpu()
