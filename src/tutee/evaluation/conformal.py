"""A bound that new cases exceed no more often than promised (conformal prediction; Vovk et al. 2005)."""

import math
from typing import NamedTuple

import numpy as np


class Bound(NamedTuple):
    """A value, and the share of new cases that are expected above it at most."""

    value: float
    rate: float


def groups_needed(rate: float) -> int:
    return math.ceil(1 / rate - 1 - 1e-9)


def upper_bound(scores: np.ndarray, groups: np.ndarray, rate: float) -> Bound:
    """Return the bound for cases of new groups. Too few groups promise only a higher rate.

    Each score must come from a model that has not seen its group. Every group counts alike (Dunn et al. 2023), and
    where that gives less than counting every case alike, the latter holds.
    """
    _, members, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    count = len(sizes)
    level = min(1.0, (1 - rate) * (count + 1) / count - 1e-12)
    by_group = np.quantile(scores, level, weights=1 / sizes[members], method="inverted_cdf")
    by_case = np.quantile(scores, level, method="inverted_cdf")
    return Bound(float(max(by_group, by_case)), max(rate, 1 / (count + 1)))
