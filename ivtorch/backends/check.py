"""A quick examination of a new back-end."""

from typing import Any

import torch
from torch import Tensor, nn

from ivtorch.functional.randomness import seeded
from ivtorch.runtime.errors import InputError, require
from ivtorch.runtime.plugins import class_path, construct

_FEATURES, _CLASSES, _CLIPS = 12, 3, 48


def check_backend(backend: str | type, **arguments: Any) -> None:
    """Raise an `InputError` that names the first rule which the back-end breaks.

    Args:
        backend: The class, or its path.
        **arguments: Further arguments for its constructor, beside `in_features` and `num_classes`.
    """
    path = class_path(backend)
    with seeded(0), torch.enable_grad():
        sizes = {"in_features": _FEATURES, "num_classes": _CLASSES}
        module, fresh = (construct(path, **sizes, **arguments) for _ in range(2))
        try:
            require(isinstance(module, nn.Module), "it must be an nn.Module")
            vectors = torch.randn(_CLIPS, _FEATURES)
            with torch.no_grad():
                if hasattr(module, "initialise"):
                    module.initialise(vectors, torch.eye(_CLASSES).repeat(_CLIPS // _CLASSES, 1))
                # Weights that start at zero would hide the gradients behind them.
                for parameter in module.parameters():
                    parameter += 0.1 * torch.randn_like(parameter)
                _check_scores(module.eval(), fresh.eval(), vectors)
            _check_gradients(module, vectors[:4])
        except (InputError, RuntimeError) as error:
            raise InputError(f"{path}: {error}") from error


def _check_scores(module: nn.Module, fresh: nn.Module, vectors: Tensor) -> None:
    scores = module(vectors)
    for inputs in vectors, vectors[:1], vectors.unflatten(0, (4, -1)):
        found, shape = module(inputs), (*inputs.shape[:-1], _CLASSES)
        require(
            isinstance(found, Tensor) and found.shape == shape,
            f"inputs of shape {tuple(inputs.shape)} must give scores of shape {shape}",
        )
        require(found.isfinite().all(), "its scores hold NaN or infinite values")
        require(
            found.flatten().allclose(scores.flatten()[: found.numel()], atol=1e-4),
            "in evaluation mode, a vector's scores must depend on that vector alone",
        )
    fresh.load_state_dict(module.state_dict())
    require(
        fresh(vectors).allclose(scores, atol=1e-4),
        "its state_dict does not restore it: keep tensors in parameters or buffers",
    )


def _check_gradients(module: nn.Module, vectors: Tensor) -> None:
    module.double()
    inputs: dict[str, Tensor] = {
        name: p for name, p in module.named_parameters() if p.requires_grad
    }
    inputs["its input"] = vectors.double().requires_grad_()

    def score(*values: Tensor) -> Tensor:
        parameters = dict(zip(inputs, values[:-1], strict=False))
        return torch.func.functional_call(module, parameters, values[-1])

    scores, values = module(inputs["its input"]), tuple(inputs.values())
    require(scores.requires_grad, "its scores have no gradient")
    gradients = torch.autograd.grad(scores, values, torch.randn_like(scores), allow_unused=True)
    for name, gradient in zip(inputs, gradients, strict=True):
        require(gradient is not None, f"no gradient reaches {name}")
    require(
        torch.autograd.gradcheck(score, values, fast_mode=True, raise_exception=False),
        "its gradients differ from finite differences",
    )
