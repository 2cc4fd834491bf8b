"""The products `x_i x_j` of a frame's values, each once, which halves the work on `x xᵀ`.

They are listed by distance round a circle: `x_i x_(i+k) mod D` for k = 0 to D // 2. Unlike the
rows of a triangle, those are one vectorised product. The squares come first, and for an even D
the last distance lists its pairs twice.
"""

import torch
from torch import Tensor


def pair_count(dim: int) -> int:
    return dim * (dim // 2 + 1)


def pair_products(values: Tensor, out: Tensor | None = None) -> Tensor:
    """`(..., D)` → `(..., pairs)`. Writing them to `out` gives no gradient."""
    dim = values.shape[-1]
    turned = torch.cat([values, values[..., : dim // 2]], -1).unfold(-1, dim, 1)
    out = out if out is None else out.view(turned.shape)
    return torch.mul(turned, values[..., None, :], out=out).flatten(-2)


def _places(dim: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """i and j of each pair."""
    pairs = torch.arange(pair_count(dim), device=device)
    return pairs % dim, (pairs + pairs // dim) % dim


def multiplicities(like: Tensor) -> Tensor:
    """m with `(a·x)² = Σ m · pair_products(a) · pair_products(x)`: `(..., D)` → `(pairs,)`."""
    dim = like.shape[-1]
    distances = torch.arange(pair_count(dim), device=like.device) // dim
    return 1 + (2 * distances % dim > 0).to(like.dtype)


def pair_coefficients(symmetric: Tensor) -> Tensor:
    """q with `xᵀ A x = q · pair_products(x)`: `(..., D, D)` → `(..., pairs)`."""
    dim = symmetric.shape[-1]
    rows, columns = _places(dim, symmetric.device)
    return symmetric.flatten(-2).index_select(-1, rows * dim + columns) * multiplicities(symmetric)


def unpacked(products: Tensor, dim: int) -> Tensor:
    """`Σ x xᵀ` from `Σ pair_products(x)`: `(..., pairs)` → `(..., D, D)`."""
    rows, columns = _places(dim, products.device)
    square = products.new_empty(*products.shape[:-1], dim, dim)
    square[..., rows, columns] = products
    square[..., columns, rows] = products
    return square
