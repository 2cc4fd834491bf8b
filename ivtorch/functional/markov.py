"""The forward-backward algorithm, batched, in base-2 logarithms. S is the number of states."""

import torch
from torch import Tensor

from ivtorch.functional.gaussians import exponentiate_
from ivtorch.functional.sequences import valid_mask


def _sweep(emissions: Tensor, first: Tensor, transitions: Tensor) -> Tensor:
    """`m_0 = first`, `m_{t+1}(j) = log Σ_i 2^(m_t(i) + e_t(i) + A(i, j))`, for `(T, S, B)`."""
    messages = [first]
    for emission in emissions[:-1]:
        messages.append(exponentiate_((messages[-1] + emission)[:, None] + transitions, 0)[1][0])
    return torch.stack(messages)


def _likelihood(forward: Tensor, lengths: Tensor) -> Tensor:
    last = forward[lengths.to(forward.device) - 1, :, torch.arange(len(lengths))]
    return exponentiate_(last, 1)[1][:, 0]


def log_likelihood(
    emissions: Tensor, lengths: Tensor, start: Tensor, transitions: Tensor
) -> Tensor:
    """`log₂ p(x)` `(B,)` from log emissions `(B, T, S)`, start `(S,)` and transitions `(S, S)`."""
    emissions = emissions.permute(1, 2, 0).contiguous()
    first = start[:, None].expand_as(emissions[0])
    return _likelihood(emissions + _sweep(emissions, first, transitions[..., None]), lengths)


def forward_backward(
    emissions: Tensor, lengths: Tensor, start: Tensor, transitions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """State posteriors `(B, T, S)`, expected transition counts `(S, S)` and `log₂ p(x)` `(B,)`."""
    clips = len(emissions)
    valid = valid_mask(emissions, lengths)
    # Padding emits with probability one and the rows of A sum to one, so β is one at a clip's end.
    emissions = emissions.where(valid[..., None], 0).permute(1, 2, 0).contiguous()
    # The backward recursion is the forward one on reversed time and transposed A: run both at once.
    first = start[:, None].expand(-1, clips)
    matrix = transitions[..., None].expand(-1, -1, clips)
    messages = _sweep(
        torch.cat([emissions, emissions.flip(0)], -1),
        torch.cat([first, torch.zeros_like(first)], -1),
        torch.cat([matrix, matrix.transpose(0, 1)], -1),
    )
    forward, backward = messages[..., :clips] + emissions, messages[..., clips:].flip(0)
    likelihood = _likelihood(forward, lengths)
    backward -= likelihood.where(valid.T, torch.inf)[:, None]
    pairs = (forward[:-1, :, None] + matrix).add_((emissions + backward)[1:, None])
    posteriors = (forward + backward).clamp_(min=-60).exp2_().permute(2, 0, 1)
    return posteriors * valid[..., None], pairs.clamp_(min=-200).exp2_().sum((0, 3)), likelihood
