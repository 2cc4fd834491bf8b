"""The sample rate that a set of labelled sounds needs, found from a sample of them."""

import math
from typing import NamedTuple

from ivtorch.config import USUAL_RATE
from ivtorch.data.audio import native_rate, read_audio
from ivtorch.data.bands import SECONDS, Band, of_most, sample_each
from ivtorch.data.entries import Entry
from ivtorch.data.folders import read_each
from ivtorch.data.manifest import Manifest
from ivtorch.runtime.errors import InputError

# At each of these, the default frames and hops are whole numbers of samples.
_RATES = (8000, 11000, 16000, 32000, 48000, 64000, 96000, 128000, 192000, 256000, 384000)
# The resampler keeps frequencies up to this share of a rate.
_PASSED = 0.47
# Seconds around an event, in which its background is heard alone.
_MARGIN = 0.5
# All labels give up their upper band only if this share of them lacks it.
_NARROW_SHARE = 0.25


class RateChoice(NamedTuple):
    rate: int
    reason: str = ""
    """Why it is not the usual one, as a clause."""


def choose_sample_rate(manifest: Manifest) -> RateChoice:
    """16 kHz, unless a label's sounds lie higher, or the recordings of many end lower.

    A model would tell a label that was recorded at 8 kHz by its empty upper band. It cannot if
    it hears that band of no label.
    """
    by_label: dict[str, list[Entry]] = {}
    for entry in manifest.entries:
        for label in entry.labels:
            by_label.setdefault(label, []).append(entry)
    samples = sample_each(by_label)
    chosen = list(dict.fromkeys(entry for entries in samples.values() for entry in entries))
    measured = dict(read_each(_measure, chosen, description="Choosing the sample rate"))
    bands = of_most({label: map(measured.get, some) for label, some in samples.items()})
    if not bands:
        return RateChoice(USUAL_RATE)
    needed, highest = max((_rate_for(band), label) for label, band in bands.items())
    if needed > USUAL_RATE:
        reach = bands[highest].sound / 1000
        return RateChoice(needed, f"the sounds of {highest!r} reach {reach:g} kHz")
    limits = sorted((band.limit, label) for label, band in bands.items())
    limit, narrow = limits[math.ceil(_NARROW_SHARE * len(limits)) - 1]
    shared = max((rate for rate in _RATES if rate <= 2 * limit), default=_RATES[0])
    if needed <= shared < USUAL_RATE:
        return RateChoice(shared, f"the recordings of {narrow!r} end at {limit / 1000:g} kHz")
    return RateChoice(USUAL_RATE)


def _rate_for(band: Band) -> int:
    least = min(band.sound / _PASSED, 2 * band.limit)
    return next((rate for rate in _RATES if rate >= least), _RATES[-1])


def _measure(entry: Entry) -> Band | None:
    """None for a file that `read_clips` will name as unusable."""
    margin = _MARGIN * entry.event
    start = max(0.0, (entry.start or 0) - margin)
    end = min(start + SECONDS, math.inf if entry.end is None else entry.end + margin)
    try:
        rate = native_rate(entry.audio)
        return Band.of(read_audio(entry.audio, rate, None, start, end).numpy(), rate)
    except InputError:
        return None
