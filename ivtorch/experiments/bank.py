"""A sound bank: the events and noises that mixtures are made from."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ivtorch.data.audio import RawFormat, native_rate, read_audio
from ivtorch.data.folders import ClassFile, read_each
from ivtorch.runtime.errors import require


@dataclass(frozen=True, eq=False)
class Sound:
    """One file: `label` is its class or noise type, `source` the recording that it is from."""

    waveform: Tensor
    label: str
    source: str


@dataclass(frozen=True)
class Bank:
    events: Sequence[Sound]
    noises: Sequence[Sound]
    sample_rate: int

    @property
    def labels(self) -> list[str]:
        return sorted({sound.label for sound in self.events})


def read_bank(
    events: Sequence[ClassFile],
    noises: Sequence[ClassFile],
    highest_rate: int = 16000,
    raw: RawFormat | None = None,
    skip_bad: bool = False,
) -> Bank:
    """Decode at the highest rate that every noise fills, or the top band would be free of noise."""
    rates = read_each(lambda file: native_rate(file.path, raw), noises, skip_bad)
    rate = min([highest_rate, *(rate for _, rate in rates)])

    def read(file: ClassFile) -> Sound:
        waveform = read_audio(file.path, rate, raw)
        # An offset, common in 8-bit files, would count as power without being heard.
        waveform = waveform - waveform.mean()
        require(waveform.abs().max() > 1e-6, f"{file.path}: is silent")
        return Sound(waveform, file.label, file.source)

    sounds = dict(read_each(read, [*events, *noises], skip_bad))
    return Bank(
        [sounds[file] for file in events if file in sounds],
        [sounds[file] for file in noises if file in sounds],
        rate,
    )
