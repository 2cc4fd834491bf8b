"""Mel-frequency cepstral coefficients."""

from typing import Any

import torch
from torch import Tensor
from torchaudio.functional import create_dct

from ivtorch.errors import require
from ivtorch.features.mel import MelFeatures
from ivtorch.functional.product import product
from ivtorch.functional.sequences import deltas


class MFCC(MelFeatures):
    """Cepstra from C0 upwards, followed by their deltas: `D = cepstra · (1 + deltas)`.

    Args:
        sample_rate: Of the waveforms, in hertz.
        cepstra: Number of DCT coefficients to keep.
        deltas: Orders of slope to append; 2 gives Δ and ΔΔ.
        **mel: Passed to `MelFeatures` and `LogMel`.
    """

    dct: Tensor

    def __init__(
        self, sample_rate: int = 16000, cepstra: int = 13, deltas: int = 2, **mel: Any
    ) -> None:
        super().__init__(sample_rate, **mel)
        require(0 < cepstra <= self.mel.bands, f"cepstra must be 1 to {self.mel.bands} (bands)")
        self.deltas = deltas
        self.register_buffer("dct", create_dct(cepstra, self.mel.bands, "ortho"), persistent=False)

    def describe(self, spectrogram: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`(B, T, bands)` → `(B, T, D)`, and the numbers of frames."""
        orders = [product(spectrogram, self.dct)]
        for _ in range(self.deltas):
            orders.append(deltas(orders[-1], lengths))
        return torch.cat(orders, -1), lengths
