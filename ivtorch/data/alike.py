"""Which clips come from one recording, by their i-vectors."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ivtorch.data.clips import kinds_of

# Groups are joined if their clips are, on average, this many standard deviations more alike than
# unrelated clips. Less joins kinds of one sound, and more leaves recordings in parts.
_DEVIATIONS = 2.5
# Only exact copies take a class below this many sources.
_LEAST_SOURCES = 3
_COPY_DISTANCE = 0.02
_NEIGHBOURS, _PAIRS, _VALUES_AT_ONCE = 10, 10_000, 2**23


def merge_alike(vectors: Tensor, targets: Tensor, groups: Sequence[str] | None = None) -> list[str]:
    """Each clip's group, once those that are copies or share a recording are joined.

    What clips have in common beyond their labels is their room, microphone and sounding thing.
    So each class's mean is removed, and its groups are joined by average linkage.

    Args:
        vectors: `(N, E)`, from an extractor that has not been tuned on the labels.
        targets: `(N, K)`.
        groups: What is known already; no group is split. By default, each clip is its own.
    """
    numbers: dict[str, int] = {}
    given = map(str, range(len(vectors))) if groups is None else groups
    group = torch.tensor([numbers.setdefault(name, len(numbers)) for name in given])
    kinds = torch.from_numpy(kinds_of(targets.cpu())).float()
    vectors = normalize(vectors.detach().cpu().float())

    def summed(values: Tensor) -> Tensor:
        return values.new_zeros(len(numbers), values.shape[1]).index_add_(0, group, values)

    sizes, present = group.bincount(), summed(kinds) > 0
    copies = list(_copies(summed(vectors).div_(sizes[:, None].sqrt())))
    _remove_classes(vectors, kinds)
    # A group is compared with those of its rarest class.
    rarest = torch.where(present, present.sum(0).int(), len(numbers) + 1).argmin(1)
    least = _DEVIATIONS * _chance_deviation(vectors, rarest[group])
    sums = summed(vectors)
    del vectors
    pairs = _neighbours(sums, sizes, rarest, least)

    joined = _Groups(sums.numpy(), sizes.numpy(), present.numpy())
    for one, other in copies:
        joined.join(one, other)
    for one, other in pairs:
        joined.join_if_alike(one, other, least)
    names = list(numbers)
    return [names[joined.find(number)] for number in group.tolist()]


def _copies(points: Tensor) -> Iterator[list[int]]:
    """Copies lie on the same side of random planes, so sorting by sides makes them adjacent."""
    planes = np.random.default_rng(0).standard_normal((points.shape[1], 48), np.float32)
    order = torch.from_numpy(np.lexsort((points.numpy() @ planes > 0).T))
    for pairs in torch.stack([order[:-1], order[1:]], 1).split(_PAIRS):
        distances = (points[pairs[:, 0]] - points[pairs[:, 1]]).norm(dim=1)
        yield from pairs[distances < _COPY_DISTANCE].tolist()


def _remove_classes(vectors: Tensor, kinds: Tensor) -> None:
    """In place, leave at length one what a regression on the labels does not explain."""
    inverse = np.linalg.pinv((kinds.T @ kinds).double().numpy(), hermitian=True)
    vectors.addmm_(kinds, torch.from_numpy(inverse).float() @ (kinds.T @ vectors), alpha=-1)
    # Nothing but rounding is left of a class's only clip.
    normalize(vectors, eps=1e-3, out=vectors)


def _chance_deviation(vectors: Tensor, classes: Tensor) -> float:
    """Of the cosine between clips of different classes, or any two if there is one class."""
    first, second = torch.from_numpy(
        np.random.default_rng(0).integers(len(vectors), size=(2, _PAIRS))
    )
    unrelated = classes[first] != classes[second]
    unrelated = unrelated if unrelated.any() else first != second
    return float((vectors[first] * vectors[second]).sum(1)[unrelated].square().mean().sqrt())


def _neighbours(sums: Tensor, sizes: Tensor, classes: Tensor, least: float) -> Iterator[list[int]]:
    """Each group with its nearest few of the same class, the most alike pairs first."""
    pairs, cosines = [], []
    for members in classes.argsort(stable=True).split(classes.bincount().tolist()):
        means = sums[members].div_(sizes[members, None])
        for rows in torch.arange(len(members)).split(_VALUES_AT_ONCE // max(1, len(members))):
            nearest, columns = (means[rows] @ means.T).topk(min(_NEIGHBOURS + 1, len(members)))
            row, place = (nearest > least).nonzero().T
            pairs.append(members[torch.stack([rows[row], columns[row, place]], 1)])
            cosines.append(nearest[row, place])
    ordered = torch.cat(pairs)[torch.cat(cosines).argsort(descending=True, stable=True)]
    return (pair for some in ordered.split(_PAIRS) for pair in some.tolist())


class _Groups:
    """Disjoint sets, each with the sum of its clips' vectors, their number and their classes."""

    def __init__(self, sums: np.ndarray, sizes: np.ndarray, present: np.ndarray) -> None:
        self.sums, self.sizes, self.present = sums, sizes, present
        self.sources = present.sum(0)
        self.parents = list(range(len(sums)))

    def find(self, group: int) -> int:
        while (parent := self.parents[group]) != group:
            self.parents[group] = self.parents[parent]
            group = parent
        return group

    def join(self, one: int, other: int) -> None:
        kept, lost = sorted((self.find(one), self.find(other)))
        if kept != lost:
            self.parents[lost] = kept
            self.sources -= self.present[kept] & self.present[lost]
            for totals in self.sums, self.sizes, self.present:
                totals[kept] += totals[lost]

    def join_if_alike(self, one: int, other: int, least: float) -> None:
        one, other = self.find(one), self.find(other)
        if (
            one != other
            and self.sums[one] @ self.sums[other] > least * self.sizes[one] * self.sizes[other]
            and (self.sources[self.present[one] & self.present[other]] > _LEAST_SOURCES).all()
        ):
            self.join(one, other)
