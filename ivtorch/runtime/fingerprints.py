"""Telling whether a job's inputs have changed."""

import hashlib
import math
from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ivtorch.runtime.waveforms import Deferred, Signature, Waveform, loaded

_PROBES = np.random.default_rng(0).standard_normal((4093, 2))
_ROUNDING = 1e-4


def fingerprint(value: object) -> str:
    """A key that changes with any bit of tensors, configs, and nests of them."""
    digest = hashlib.sha256()
    if isinstance(value, Tensor):
        digest.update(value.contiguous().numpy(force=True).data)
    elif isinstance(value, Mapping | list | tuple):
        for item in value.items() if isinstance(value, Mapping) else value:
            digest.update(fingerprint(item).encode())
    else:
        digest.update(repr(value).encode())
    return digest.hexdigest()[:32]


def signature(values: Waveform) -> Signature:
    """The log length of a vector and two random projections of its direction.

    Rounding barely moves them, and any real change does.
    """
    if isinstance(values, Deferred) and values.signature:
        return values.signature
    flat = loaded(values).numpy(force=True).ravel()
    projections, power = np.zeros(2), 1e-30
    for turn, start in enumerate(range(0, len(flat), len(_PROBES))):
        part = flat[start : start + len(_PROBES)].astype(float)
        projections += part @ _PROBES[: len(part)] * (1.5 + math.sin(turn))
        power += part @ part
    return (*(projections / math.sqrt(power)).tolist(), math.log(power) / 2)


def same_signatures(known: Tensor, found: Tensor) -> bool:
    return known.allclose(found, rtol=0, atol=_ROUNDING, equal_nan=True)
