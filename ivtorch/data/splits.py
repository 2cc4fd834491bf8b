"""Splits that keep each source whole and each class spread evenly."""

import numpy as np


def deal(amounts: np.ndarray, parts: int, rng: np.random.Generator) -> np.ndarray:
    """Assign G sources to `parts` parts, given how much of each class they hold, `(G, K)`.

    Rare classes are served first. Each source goes to the part that has the least of the class,
    and among those to the smallest.
    """
    shares = amounts / np.maximum(amounts.sum(0), 1e-12)
    assigned = np.full(len(shares), -1)
    held = np.zeros((parts, shares.shape[1]))
    shuffled = rng.permutation(len(shares))
    for label in np.argsort((shares > 0).sum(0), kind="stable"):
        for source in shuffled[(shares[shuffled, label] > 0) & (assigned[shuffled] < 0)]:
            assigned[source] = np.lexsort((held.sum(1), held[:, label]))[0]
            held[assigned[source]] += shares[source]
    return assigned
