"""The log-mel spectrogram that the other features start from."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_exporting

from ivtorch.features.bases import melscale_fbanks
from ivtorch.functional.product import chunk_length, chunked, product
from ivtorch.functional.sequences import may_be_shorter, sliding_mean, trailing_mean
from ivtorch.runtime.errors import require

# The level of digital silence, 120 dB below full scale.
_SILENCE = 1e-12
# The width of a product's kernel on a CPU. Other narrow products run at half its rate or less.
_GROUP_BANDS = 16


class LogMel(nn.Module):
    """`ln(band power / local level + floor)`, which does not depend on the recording's gain.

    Args:
        sample_rate: The rate of the waveforms, in hertz.
        frame: The length of the Hann window, in seconds.
        hop: The step from one frame to the next, in seconds.
        bands: The number of mel filters.
        min_hz: The lower edge of the first filter.
        max_hz: The upper edge of the last filter. The default, and the most, is half the sample
            rate.
        floor_db: The power that is added to every band, in decibels relative to the level.
        span: The seconds around each frame over which the level is taken.
        ahead: If set, the span ends this many seconds after the frame, as live input needs.
    """

    window: Tensor
    filters: Tensor

    def __init__(
        self,
        sample_rate: int = 16000,
        frame: float = 0.025,
        hop: float = 0.01,
        bands: int = 40,
        min_hz: float = 20.0,
        max_hz: float | None = None,
        floor_db: float = -40.0,
        span: float = 5.0,
        ahead: float | None = None,
    ) -> None:
        super().__init__()
        max_hz = min(max_hz or sample_rate, sample_rate / 2)
        size, self.hop = round(frame * sample_rate), round(hop * sample_rate)
        require(size > 1 and self.hop > 0, f"frame {frame} s or hop {hop} s is too short")
        require(0 <= min_hz < max_hz, f"min_hz {min_hz} must lie between 0 and {max_hz}")
        require(bands > 0 and span >= hop, "bands must be positive, and span at least one hop")
        self.settings = (sample_rate, size, self.hop, bands, min_hz, max_hz, floor_db, span, ahead)
        self.bands = bands
        self.frame_rate = sample_rate / self.hop
        self.span = round(span * self.frame_rate)
        require(ahead is None or 0 <= ahead < span, "ahead must lie between 0 and span")
        self.ahead = None if ahead is None else round(ahead * self.frame_rate)
        self.floor = 10 ** (floor_db / 10)
        self.fft_size = 1 << (size - 1).bit_length()
        filters = melscale_fbanks(self.fft_size // 2 + 1, min_hz, max_hz, bands, sample_rate)
        window = torch.hann_window(size)
        self.register_buffer("window", window / window.norm(), persistent=False)
        filters = nn.functional.pad(filters, (0, -bands % _GROUP_BANDS))
        # One row each for a bin's real and imaginary part, so the product also adds their squares.
        self.register_buffer("filters", filters.repeat_interleave(2, 0), persistent=False)
        self._groups = _groups(self.filters)

    def forward(self, waveforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`(B, S)` → `(B, T, bands)`. A clip shorter than a frame is zero-padded to one."""
        size = len(self.window)
        waveforms = waveforms.to(self.window.dtype)
        if may_be_shorter(lengths, size):
            waveforms = nn.functional.pad(waveforms, (0, max(0, size - waveforms.shape[1])))
            samples = torch.arange(waveforms.shape[1], device=waveforms.device)
            waveforms = waveforms.where(samples < lengths.to(samples)[:, None], 0)
        lengths = (lengths - size).clamp(min=0) // self.hop + 1
        frames = waveforms.unfold(1, size, self.hop)
        step = chunk_length(self.fft_size, frames.device)
        parts = [
            part
            for clips in chunked(frames, max(1, step // frames.shape[1]))
            for part in chunked(clips, step, 1)
        ]
        power = torch.cat(list(self._band_powers(parts))).unflatten(0, frames.shape[:2])
        level = self.local_mean(power.mean(2, keepdim=True), lengths).clamp(min=_SILENCE)
        return (power / level).add_(self.floor).log_(), lengths

    def local_mean(self, values: Tensor, lengths: Tensor) -> Tensor:
        """Of `(B, T, D)`, over each frame's span."""
        if self.ahead is None:
            return sliding_mean(values, lengths, self.span)
        return trailing_mean(values, lengths, self.span, self.ahead)

    def _band_powers(self, parts: list[Tensor]) -> Iterator[Tensor]:
        """`(B, T, samples)` → `(B·T, bands)` for each part, the first being the largest."""
        reused = parts[0].new_zeros(*parts[0].shape[:2], self.fft_size)
        for frames in parts:
            if frames.requires_grad or is_exporting():
                windowed = frames * self.window
            else:
                windowed = reused[: len(frames), : frames.shape[1]]
                torch.mul(frames, self.window, out=windowed[..., : len(self.window)])
            spectrum = torch.view_as_real(torch.fft.rfft(windowed, self.fft_size))
            squares = spectrum.flatten(2).flatten(0, 1).square_()
            powers = [product(squares[:, x], self.filters[x, y]) for x, y in self._groups]
            yield torch.cat(powers, 1)[:, : self.bands]


def _groups(filters: Tensor) -> list[tuple[slice, slice]]:
    """The rows and columns of blocks outside which the filters are zero."""
    groups = []
    for first in range(0, filters.shape[1], _GROUP_BANDS):
        columns = slice(first, first + _GROUP_BANDS)
        rows = filters[:, columns].any(1).nonzero().flatten().tolist() or [0]
        groups.append((slice(rows[0], rows[-1] + 1), columns))
    return groups


class MelFeatures(nn.Module):
    """Features that are a function, `describe`, of a log-mel spectrogram.

    Args:
        sample_rate: The rate of the waveforms, in hertz.
        subtract_mean: Whether to subtract each band's local mean, and with it steady noise.
        **mel: Further arguments for `LogMel`.
    """

    def __init__(self, sample_rate: int = 16000, subtract_mean: bool = False, **mel: Any) -> None:
        super().__init__()
        self.mel = LogMel(sample_rate, **mel)
        self.subtract_mean = subtract_mean

    def forward(
        self, waveforms: Tensor, lengths: Tensor, shared: dict[object, Any] | None = None
    ) -> tuple[Tensor, Tensor]:
        """`(B, S)` → `(B, T, D)`. `shared` keeps this batch's spectrograms for other streams."""
        shared = {} if shared is None else shared
        plain, relative = (self.mel.settings, False), (self.mel.settings, True)
        if plain not in shared:
            shared[plain] = self.mel(waveforms, lengths)
        if self.subtract_mean and relative not in shared:
            spectrogram, counts = shared[plain]
            shared[relative] = spectrogram - self.mel.local_mean(spectrogram, counts), counts
        return self.describe(*shared[relative if self.subtract_mean else plain])

    def describe(self, spectrogram: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError


def compute_each(
    modules: Iterable[nn.Module], waveforms: Tensor, lengths: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Every module's features of one batch; equal spectrograms are computed once."""
    shared: dict[object, Any] = {}
    for module in modules:
        if type(module).forward is MelFeatures.forward:
            yield module(waveforms, lengths, shared)
        else:
            yield module(waveforms, lengths)
