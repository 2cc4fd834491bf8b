"""Feature modules: `(waveforms (B, S), lengths)` → `(features (B, T, D), lengths)`."""

from ivtorch.features.mel import LogMel, MelFeatures
from ivtorch.features.mfcc import MFCC
from ivtorch.features.patches import Patches
from ivtorch.features.precomputed import Precomputed
from ivtorch.features.pretrained import Pretrained

__all__ = ["MFCC", "LogMel", "MelFeatures", "Patches", "Precomputed", "Pretrained"]
