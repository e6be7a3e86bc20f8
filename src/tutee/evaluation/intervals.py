"""Intervals at 95% for the choice of held-out groups. The images of a group are never counted as independent."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tutee.data.groups.held_out import independent

_Z = 1.959964
_TAILS = (0.025, 0.975)
_RESAMPLES = 1000

Scorer = Callable[[np.ndarray], float]
"""Takes how many times each image counts. It gives NaN where those that count have no score."""


class Interval(NamedTuple):
    """The two ends."""

    low: float
    high: float


def wilson(share: float, count: float) -> Interval:
    """Return Wilson's score interval, which stays honest for few images and for shares near 0 or 1."""
    shrinkage = 1 + _Z**2 / count
    centre = (share + _Z**2 / (2 * count)) / shrinkage
    half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / shrinkage
    return Interval(max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half)))


def share_interval(hits: np.ndarray, groups: np.ndarray) -> Interval:
    """Return the interval for the mean of (images, draws) hits. With several draws it covers their spread too."""
    by_draw = hits.mean(0)
    share = float(by_draw.mean())
    spread = 0.0
    if len(by_draw) > 1:
        spread = _student_t(len(by_draw)) * float(by_draw.std(ddof=1)) / math.sqrt(len(by_draw))

    low, high = wilson(share, independent(groups))
    return Interval(
        max(0.0, share - math.hypot(share - low, spread)), min(1.0, share + math.hypot(high - share, spread))
    )


def paired_interval(differences: np.ndarray, groups: np.ndarray) -> Interval:
    """Return the cluster-robust interval for the mean of each image's difference between two models' hits."""
    mean = float(differences.mean())
    _, members = np.unique(groups, return_inverse=True)
    residuals = np.bincount(members, differences - mean)
    count = len(residuals)
    if count < 2:
        return Interval(-1.0, 1.0)

    squares = np.square(residuals).sum() * count / (count - 1)
    # Two made-up groups that disagree keep the interval open when the models agree on nearly every image.
    squares += 2 * (len(differences) / count) ** 2
    half = _student_t(count) * math.sqrt(squares) / len(differences)
    return Interval(max(-1.0, mean - half), min(1.0, mean + half))


def resampled(scorer: Scorer, groups: np.ndarray) -> np.ndarray:
    """Return the scores of bootstrap samples of the groups. The same groups give the same samples for every model."""
    distinct, members = np.unique(groups, return_inverse=True)
    count = len(distinct)
    random = np.random.default_rng(0)
    scores = np.empty(_RESAMPLES)
    for sample in range(_RESAMPLES):
        times = np.bincount(random.integers(count, size=count), minlength=count)
        scores[sample] = scorer(times[members].astype(float))
    return scores


def middle(samples: np.ndarray, estimate: float) -> Interval:
    """Return the middle 95% of bootstrap samples, widened if need be to hold the estimate itself."""
    low, high = np.nanquantile(samples, _TAILS).tolist()
    return Interval(min(low, estimate), max(high, estimate))


def _student_t(samples: int) -> float:
    from scipy.special import stdtrit  # It is slow to import, and a run without labels does not need it.

    return float(stdtrit(samples - 1, _TAILS[1]))
