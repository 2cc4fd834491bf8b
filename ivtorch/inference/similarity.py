"""How alike sounds are, and which of many candidates a few examples speak for."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

# Added to the diagonal of the nuisance covariance, in units of its mean.
_SHRINKAGE = 3.0
# The covariance of varied audio has more effective dimensions, `tr(C)² / tr(C²)`, than these. With
# fewer, they are those of the audio's few sounds, which must not be evened out: it is shrunk more.
_VARIED = 18
_COMPONENTS = 64
# Of a candidate in the graph, and of an example: at most so many, and one in so many candidates.
_NEIGHBOURS, _SEEDS, _CANDIDATES_A_NEIGHBOUR = 12, 20, 25
# The weight of a link that only one side chose, and the chance that a walk takes another step.
_ONE_SIDED, _ONWARD = 0.2, 0.985
# Neighbours count as having at least this share of their own neighbours in common.
_LEAST_SHARED = 0.01
# Salience is a stretch's gain and this much.
_LEAST_SALIENCE = 4.0
# Of the direct match: its ridge, its sharpness, the power of salience in it, and its weight.
_RIDGE, _SHARPNESS, _SALIENCE_POWER, _DIRECT_WEIGHT = 5.0, 1.5, 0.45, 0.07
# Fewer candidates make a graph that says little, and the direct match outweighs it.
_FEW = 50


class Metric:
    """Maps pooled vectors to unit vectors in which the background and the microphone count less.

    This is within-class covariance normalisation, each sound being a class of its own:
    `x ↦ L⁻¹ (x − centre)`, where `L Lᵀ` is the shrunk mean of three covariances of trace one.

    Args:
        variants: `(N, V, E)`: N sounds, each varied in V ways.
        backgrounds: `(M, E)`: stretches in which nothing stands out.
        windows: `(W, E)`: of the audio at large.
        centre: `(E,)`: the mean of the sounds that will be compared.
        parts: Sizes that add up to E. Each part is brought to length one first.
    """

    def __init__(
        self,
        variants: Tensor,
        backgrounds: Tensor,
        windows: Tensor,
        centre: Tensor,
        parts: Sequence[int],
    ) -> None:
        self.centre, self.parts = centre, list(parts)
        variants = self._balanced(variants)
        nuisances = (
            (variants - variants.mean(1, keepdim=True)).flatten(0, 1),
            self._balanced(backgrounds),
            windows - windows.mean(0),
        )
        covariance = torch.zeros(len(centre), len(centre))
        for rows in nuisances:
            covariance += rows.T @ rows / rows.square().sum().clamp(min=1e-9) / len(nuisances)
        plainness = max(1, _VARIED * float(covariance.square().sum()))
        covariance.diagonal().add_(_SHRINKAGE * plainness**4 / len(centre))
        self.factor = torch.linalg.cholesky(covariance)

    def __call__(self, vectors: Tensor) -> Tensor:
        """`(N, E)` → `(N, E)`."""
        balanced = self._balanced(vectors)
        return normalize(torch.linalg.solve_triangular(self.factor, balanced.T, upper=False).T)

    def _balanced(self, vectors: Tensor) -> Tensor:
        parts = (vectors - self.centre).split(self.parts, -1)
        return torch.cat([normalize(part, dim=-1) for part in parts], -1)


def relevance(candidates: Tensor, examples: Tensor, gains: Tensor, places: Tensor) -> Tensor:
    """The log of how much more the examples speak for each candidate than for the average one.

    It is `ln(diffused + weight · direct)`. Diffusion finds the unlike members of a common kind
    of sound through the like ones, but would lose a rare kind in the crowd.

    Args:
        candidates: `(N, E)`, at length one.
        examples: `(M, E)`, likewise.
        gains: `(N,)`: how far each candidate stands out from its background.
        places: `(N,)`: equal for candidates that share a background, and are alike by that alone.
    """
    if len(candidates) > _COMPONENTS:
        basis = torch.linalg.eigh(candidates.T @ candidates).eigenvectors[:, -_COMPONENTS:]
        candidates, examples = normalize(candidates @ basis), normalize(examples @ basis)
    salience, matches = gains + _LEAST_SALIENCE, examples @ candidates.T
    cosines, most = candidates @ candidates.T, 1 + len(candidates) // _CANDIDATES_A_NEIGHBOUR
    direct = _direct(cosines, matches.mean(0), salience)
    seeds = matches.topk(min(_SEEDS, most)).indices.flatten().bincount(minlength=len(candidates))
    cosines.masked_fill_(places[:, None] == places, 0)
    links = _links(cosines, min(_NEIGHBOURS, most), salience)
    weight = _DIRECT_WEIGHT + (_FEW / len(candidates)) ** 2
    total = diffused(links, seeds / seeds.float().mean()) + weight * direct
    return (total / total.mean()).clamp(min=1e-12).log()


def diffused(links: Tensor, seeds: Tensor) -> Tensor:
    """`u = (1 − α) (I − α D⁻¹ W)⁻¹ v`: the mean of the seeds `v` `(N,)` where a random walk ends.

    `W` `(N, N)` holds the links, and `D` the sums of its rows. A walk without links stays put.
    """
    links = links + torch.diag((links.sum(1) == 0).to(links))
    system = links.mul_(-_ONWARD / links.sum(1, keepdim=True))
    system.diagonal().add_(1)
    return torch.linalg.solve(system, (1 - _ONWARD) * seeds)


def _links(cosines: Tensor, neighbours: int, salience: Tensor) -> Tensor:
    """Between nearest neighbours, and strong where they have their other neighbours in common.

    A walk prefers clear sounds to shreds of the background.
    """
    values, nearest = cosines.topk(min(2 * neighbours, len(cosines)))
    circles = torch.eye(len(cosines), dtype=torch.bool).scatter_(1, nearest, True)
    shared = circles[nearest[:, :neighbours, None], nearest[:, None]].float().mean(2)
    weights = values[:, :neighbours].clamp(min=0).square() * (shared + _LEAST_SHARED)
    chosen = torch.zeros_like(cosines).scatter_(1, nearest[:, :neighbours], weights)
    links = chosen.minimum(chosen.T).add_(chosen, alpha=_ONE_SIDED).add_(chosen.T, alpha=_ONE_SIDED)
    return links.mul_(salience.sqrt())


def _direct(cosines: Tensor, matches: Tensor, salience: Tensor) -> Tensor:
    """A softmax, with mean one, of a ridge discriminant of the examples against all the rest."""
    scores = torch.linalg.solve(cosines + _RIDGE * torch.eye(len(cosines)), matches)
    standard = (scores - scores.mean()) / (scores.std(correction=0) + 1e-9)
    return len(scores) * (_SHARPNESS * standard + _SALIENCE_POWER * salience.log()).softmax(0)
