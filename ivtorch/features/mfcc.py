"""Mel-frequency cepstral coefficients."""

from typing import Any

import torch
from torch import Tensor

from ivtorch.features.bases import create_dct
from ivtorch.features.mel import MelFeatures
from ivtorch.functional.product import product
from ivtorch.functional.sequences import deltas
from ivtorch.functional.warping import drop_repeats, warp
from ivtorch.runtime.errors import require


class MFCC(MelFeatures):
    """Cepstra from C0 upwards, followed by their deltas: `D = cepstra · (1 + deltas)`.

    Args:
        sample_rate: The rate of the waveforms, in hertz.
        cepstra: The number of DCT coefficients to keep.
        deltas: How many orders of slope are appended. With 2, they are Δ and ΔΔ.
        drop_repeats: Whether only the first of a run of identical frames is kept.
        warp: The seconds over which each value is warped to a Gaussian. With None, nothing is
            warped.
        **mel: Further arguments for `MelFeatures` and `LogMel`.
    """

    dct: Tensor

    def __init__(
        self,
        sample_rate: int = 16000,
        cepstra: int = 13,
        deltas: int = 2,
        drop_repeats: bool = False,
        warp: float | None = None,
        **mel: Any,
    ) -> None:
        super().__init__(sample_rate, **mel)
        require(0 < cepstra <= self.mel.bands, f"cepstra must be 1 to {self.mel.bands} (bands)")
        require(warp is None or 0 < warp <= 60, "warp must be 0 to 60 seconds")
        self.deltas, self.drop_repeats, self.warp = deltas, drop_repeats, warp
        self.register_buffer("dct", create_dct(cepstra, self.mel.bands, "ortho"), persistent=False)

    def describe(self, spectrogram: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`(B, T, bands)` → `(B, T, D)`, and the numbers of frames."""
        orders = [product(spectrogram, self.dct)]
        for _ in range(self.deltas):
            orders.append(deltas(orders[-1], lengths))
        features = torch.cat(orders, -1)
        if self.drop_repeats:
            features, lengths = drop_repeats(features, lengths)
        if self.warp:
            features = warp(features, lengths, round(self.warp * self.mel.frame_rate / 2))
        return features, lengths
