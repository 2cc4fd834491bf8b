"""Parts of a batch side by side on the CPU, in the backward pass too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ivtorch.runtime.threads import side_by_side, workers_for

# With fewer clips in a part, the interpreter takes longer than the arithmetic.
_LEAST_CLIPS = 4


def in_branches[Item](
    function: Callable[[Sequence[Item]], Tensor], clips: Sequence[Item], module: nn.Module
) -> Tensor:
    """`function(clips)`, which has a row for each clip and depends on the module's parameters."""
    parameters = [x for x in module.parameters() if x.requires_grad]
    count = min(workers_for(module), len(clips) // _LEAST_CLIPS)
    if count < 2 or not (parameters and torch.is_grad_enabled()):
        return function(clips)
    parts = [clips[n * len(clips) // count : (n + 1) * len(clips) // count] for n in range(count)]
    return _Branches.apply(function, parts, module, *parameters)


class _Branches(torch.autograd.Function):
    """Autograd has one thread for the CPU, so each part keeps a graph of its own."""

    @staticmethod
    def forward(
        ctx: Any, function: Any, parts: list[Any], module: nn.Module, *parameters: Tensor
    ) -> Tensor:
        with torch.enable_grad():
            ctx.rows = list(side_by_side(function, parts, module))
        ctx.module, ctx.parameters = module, parameters
        return torch.cat(ctx.rows)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        def back(pair: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
            return torch.autograd.grad(pair[0], ctx.parameters, pair[1], allow_unused=True)

        pairs = zip(ctx.rows, gradient.split([len(x) for x in ctx.rows]), strict=True)
        by_parameter = zip(*side_by_side(back, pairs, ctx.module), strict=True)
        used = ([x for x in some if x is not None] for some in by_parameter)
        return None, None, None, *(sum(some[1:], some[0]) if some else None for some in used)
