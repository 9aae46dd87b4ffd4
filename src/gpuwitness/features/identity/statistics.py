"""The figures by which a biometric is judged."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

Array = NDArray[Any]
_PERMUTATIONS = 1999


def interval(hits: int, trials: int, tail: float = 0.025) -> tuple[float, float]:
    """Clopper and Pearson's, with this chance of missing on each side."""
    low = betaincinv(hits, trials - hits + 1, tail) if hits else 0
    high = betaincinv(hits + 1, trials - hits, 1 - tail) if hits < trials else 1
    return float(low), float(high)


def auc(genuine: Array, impostor: Array) -> float:
    """The chance that two readings of one card score above two of different cards. A tie counts half."""
    ordered = np.sort(impostor)
    below = np.searchsorted(ordered, genuine, "left") + np.searchsorted(ordered, genuine, "right")
    return float(below.mean() / 2 / len(impostor))


def equal_error_rate(genuine: Array, impostor: Array) -> float:
    """The least, over all thresholds, of the greater of the two error rates."""
    thresholds = np.concatenate([genuine, impostor])
    missed = np.searchsorted(np.sort(genuine), thresholds) / len(genuine)
    let_in = 1 - np.searchsorted(np.sort(impostor), thresholds) / len(impostor)
    return float(np.maximum(missed, let_in).min())


def nearest(scores: Array) -> Array:
    """For each row, the other row that it is most like."""
    rows: Array = np.where(np.eye(len(scores), dtype=bool), -np.inf, scores).argmax(1)
    return rows


def permutation_p(sets: Sequence[tuple[Array, Array]]) -> float:
    """How often shuffled labels agree with each nearest reading's as well as the true ones do.

    Each set is labels and the result of `nearest`. Labels are shuffled within their set.
    """
    chance = np.random.default_rng(0)
    shuffled, observed = np.zeros(_PERMUTATIONS), 0
    for labels, rows in sets:
        observed += (labels == labels[rows]).sum()
        drawn = chance.permuted(np.tile(labels, (_PERMUTATIONS, 1)), axis=1)
        shuffled += (drawn == drawn[:, rows]).sum(1)
    return float((1 + (shuffled >= observed).sum()) / (1 + _PERMUTATIONS))


def capacity_bits(one_a_card: Array) -> float | None:
    """Daugman's count of independent bits, from how the Hamming distance between two cards' signs varies."""
    residuals = one_a_card - one_a_card.mean(0)
    signs = np.where(residuals[:, residuals.any(0)] > 0, 1.0, -1.0)
    if not signs.size:
        return None
    distances = (1 - signs @ signs.T / signs.shape[1])[np.triu_indices(len(signs), 1)] / 2
    if not distances.var():
        return None
    return float(min(distances.mean() * (1 - distances.mean()) / distances.var(), signs.shape[1]))
