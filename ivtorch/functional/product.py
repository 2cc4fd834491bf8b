"""The matrix product that every stage uses: true float32, on the fastest kernel at hand."""

from contextlib import AbstractContextManager, ExitStack
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

# oneDNN's set-up per call outweighs its gain with fewer rows, or fewer multiplications a thread.
_ONEDNN_MIN_ROWS, _ONEDNN_MIN_WORK = 16, 2**21
_ONEDNN_MIN_COLUMNS_TO_COPY = 96


def full_precision(device: torch.device) -> AbstractContextManager[object]:
    """Switch off autocast, TF32 and bfloat16 products, and restore the user's choice afterwards.

    The expanded Gaussian density is a small difference of large terms, which they would ruin.
    """
    kind, stack = device.type, ExitStack()
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        stack.enter_context(torch.autocast(kind, enabled=False))
    matmul: Any = (torch.backends.cuda if kind == "cuda" else torch.backends.mkldnn).matmul
    if (chosen := matmul.fp32_precision) not in ("ieee", "none"):
        stack.callback(setattr, matmul, "fp32_precision", chosen)
        matmul.fp32_precision = "ieee"
    return stack


def widest_float(device: torch.device) -> torch.dtype:
    """float64 wherever the device has it."""
    return torch.float32 if device.type == "mps" else torch.float64


def as_float64(values: Tensor) -> Tensor:
    """The values in float64, on the CPU if their own device has no such type."""
    return (values if widest_float(values.device) == torch.float64 else values.cpu()).double()


def chunk_length(item_size: int, device: torch.device) -> int:
    """How many items of `item_size` floats to process at once: a cacheful, or a GPU's fill."""
    budget = 2**18 * torch.get_num_threads() if device.type == "cpu" else 2**27
    return max(1, budget // max(1, item_size))


def chunked(values: Tensor, length: int, dim: int = 0) -> tuple[Tensor, ...]:
    """`split`, but in one piece for an exported graph, which has no loop over a varying length."""
    return (values,) if is_exporting() else values.split(length, dim)


@cache
def _onednn_is_faster() -> bool:
    """MKL, behind torch's `@`, leaves AVX-512 unused on AMD processors; oneDNN does not."""
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return (
        "AMD" in capabilities.get("cpu_name", "")
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    )


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right` for code that is inside `full_precision` and brings its own gradient."""
    if not (
        left.is_cpu
        and not is_exporting()
        and left.dtype == torch.float32
        and left.shape[-2] >= _ONEDNN_MIN_ROWS
        and left.shape[-2:].numel() * right.shape[-1] >= _ONEDNN_MIN_WORK * torch.get_num_threads()
        # oneDNN reads the right factor in either order, but the left one only row by row.
        and (left.is_contiguous() or right.shape[-1] >= _ONEDNN_MIN_COLUMNS_TO_COPY)
        and _onednn_is_faster()
        and torch.backends.mkldnn.enabled
    ):
        return left @ right
    if left.ndim == 3:
        return torch.stack(list(map(multiply, left, right)))
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(left.contiguous(), weight, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return product(left, right)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = ctx.saved_tensors
        return (
            product(gradient, right.T) if ctx.needs_input_grad[0] else None,
            product(left.T, gradient) if ctx.needs_input_grad[1] else None,
        )


def product(left: Tensor, right: Tensor) -> Tensor:
    """Differentiable `(..., M) @ (M, N) → (..., N)`, in full precision in both directions."""
    if left.ndim != 2:
        return product(left.flatten(0, -2), right).unflatten(0, left.shape[:-1])
    if torch.is_grad_enabled() and (left.requires_grad or right.requires_grad):
        return _Product.apply(left, right)
    with full_precision(left.device):
        return multiply(left, right)
