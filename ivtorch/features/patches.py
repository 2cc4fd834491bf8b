"""Spectro-temporal patches: the local shape of the spectrogram, wherever it occurs."""

from typing import Any

import torch
from torch import Tensor

from ivtorch.features.bases import create_dct
from ivtorch.features.mel import MelFeatures
from ivtorch.functional.product import product
from ivtorch.functional.sequences import hold_edges, may_be_shorter
from ivtorch.runtime.errors import require


class Patches(MelFeatures):
    """The low 2-D DCT coefficients of each patch, with its band position in place of the constant.

    Every patch is a "frame" of `D = band_terms · time_terms` values; they come in order of time.

    Args:
        sample_rate: The rate of the waveforms, in hertz.
        height: The number of mel bands in a patch.
        band_step: The number of bands from one patch to the next.
        duration: The length of a patch, in seconds.
        time_step: The seconds from one patch to the next.
        band_terms: The number of DCT coefficients that are kept along frequency.
        time_terms: The number of DCT coefficients that are kept along time.
        **mel: Further arguments for `MelFeatures` and `LogMel`.
    """

    basis: Tensor
    positions: Tensor

    def __init__(
        self,
        sample_rate: int = 16000,
        height: int = 4,
        band_step: int = 4,
        duration: float = 0.16,
        time_step: float = 0.04,
        band_terms: int = 2,
        time_terms: int = 9,
        **mel: Any,
    ) -> None:
        super().__init__(sample_rate, **mel)
        self.height, self.band_step = height, band_step
        self.width = round(duration * self.mel.frame_rate)
        self.time_step = round(time_step * self.mel.frame_rate)
        require(0 < band_terms <= height <= self.mel.bands, "need band_terms ≤ height ≤ bands")
        require(0 < time_terms <= self.width, f"time_terms must be 1 to {self.width} (frames)")
        require(band_step > 0 and self.time_step > 0, "a step must be at least a band or a hop")
        along_time = create_dct(time_terms, self.width, "ortho")
        along_bands = create_dct(band_terms, height, "ortho")
        terms = torch.einsum("ti,bj->ijtb", along_time, along_bands).flatten(0, 1)
        basis = _flattened(terms).T.contiguous()
        basis[:, 0] = 0
        positions = torch.zeros((self.mel.bands - height) // band_step + 1, basis.shape[1])
        positions[:, 0] = torch.arange(len(positions))
        self.register_buffer("basis", basis, persistent=False)
        self.register_buffer("positions", positions, persistent=False)

    def describe(self, spectrogram: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`(B, T, bands)` → `(B, patches, D)`, and the numbers of patches."""
        if may_be_shorter(lengths, self.width):
            missing = max(0, self.width - spectrogram.shape[1])
            spectrogram = hold_edges(spectrogram, lengths, 0, missing)
        patches = spectrogram.unfold(1, self.width, self.time_step)
        patches = patches.unfold(2, self.height, self.band_step)
        features = product(_flattened(patches), self.basis) + self.positions
        steps = (lengths - self.width).clamp(min=0) // self.time_step + 1
        return features.flatten(1, 2), steps * len(self.positions)


def _flattened(patches: Tensor) -> Tensor:
    """`(..., frames, bands)` as rows, with the longer side innermost, which copies faster."""
    return (patches.mT if patches.shape[-2] > patches.shape[-1] else patches).flatten(-2)
