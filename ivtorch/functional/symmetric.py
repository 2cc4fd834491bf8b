"""Batches of symmetric matrices, kept as bands of rows from the diagonal rightwards.

That nearly halves the work on them, as packing a triangle would, but unpacking is a few plain
copies. A band is `(N, rows, R − first row)`.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

Bands = Sequence[Tensor]

_LEAST_ROWS, _MOST_BANDS = 16, 8


def _rows(size: int) -> list[slice]:
    height = max(_LEAST_ROWS, -(-size // _MOST_BANDS))
    return [slice(first, first + height) for first in range(0, size, height)]


def gram_bands(factors: Tensor) -> Iterator[Tensor]:
    """Those of `AᵀA`, one at a time, from A `(N, M, R)`."""
    for rows in _rows(factors.shape[-1]):
        yield factors[..., rows].mT @ factors[..., rows.start :]


def bands_of(symmetric: Tensor) -> Bands:
    """Views of `(N, R, R)`."""
    return [symmetric[:, rows, rows.start :] for rows in _rows(symmetric.shape[-1])]


def cholesky(bands: Bands, ridge: Tensor | float = 0.0) -> Tensor:
    """The lower factors `(N, R, R)` of `A + ridge·I`."""
    count, _, size = bands[0].shape
    square = bands[0].new_empty(count, size, size)
    for place, band in zip(bands_of(square), bands, strict=True):
        place.copy_(band)
    square.diagonal(0, 1, 2).add_(ridge)
    # Transposed, this is a lower triangle in LAPACK's column order, so nothing is copied again.
    lower, faults = square.mT, square.new_empty(count, dtype=torch.int32)
    return torch.linalg.cholesky_ex(lower, out=(lower, faults))[0]


def solve(lower: Tensor, columns: Tensor) -> Tensor:
    """`(K Kᵀ)⁻¹ B`: `(N, R, R)`, `(N, R, M)` → `(N, R, M)`."""
    halfway = torch.linalg.solve_triangular(lower, columns, upper=False)
    return torch.linalg.solve_triangular(lower.mT, halfway, upper=True)


def inverse(lower: Tensor) -> Tensor:
    """`(K Kᵀ)⁻¹`. LAPACK's own inverse is the quicker, but would make a GPU wait for its check."""
    if lower.is_cpu:
        return torch.cholesky_inverse(lower).mT
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device)
    return solve(lower, identity.expand_as(lower))
