"""Moving values from the host to the device that works on them."""

import torch
from torch import Tensor


def sent(values: Tensor, device: torch.device | None) -> Tensor:
    """On the device. A plain `to` would make the host wait for all work that a card has queued."""
    queued = device is not None and device.type == "cuda" and values.is_cpu
    # Page-locked memory is read later, by when its owner may have changed it.
    return values.to(device, non_blocking=queued and not values.is_pinned())
