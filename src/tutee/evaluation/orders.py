"""Scores of an order: AUROC and average precision. Each takes a weight for each case, so that it can be resampled."""

import math

import numpy as np


class Order:
    """Some cases from the highest score to the lowest. Equal scores share one step."""

    def __init__(self, scores: np.ndarray, positive: np.ndarray) -> None:
        distinct, self._steps = np.unique(-scores, return_inverse=True)
        self.thresholds = -distinct
        self._positive = positive.astype(float)

    def counts(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weight of the positive and of the negative cases at each step."""
        positives = np.bincount(self._steps, weights * self._positive)
        return positives, np.bincount(self._steps, weights * (1 - self._positive))

    def auroc(self, weights: np.ndarray) -> float:
        return auroc(*self.counts(weights))

    def average_precision(self, weights: np.ndarray) -> float:
        """Return the mean of the precision at each positive case, or NaN without any."""
        positives, negatives = self.counts(weights)
        if not positives.any():
            return math.nan
        precision = positives.cumsum() / (positives + negatives).cumsum().clip(min=1e-12)
        return float(positives @ precision / positives.sum())

    def best_threshold(self, all_positives: float | None = None) -> float:
        """Return the threshold of the best F1, halfway to the next score. Not `all_positives` need have a score."""
        positives, negatives = self.counts(np.ones(len(self._steps)))
        found = positives.cumsum()
        best = int((found / ((all_positives or found[-1]) + found + negatives.cumsum())).argmax())
        following = self.thresholds[best + 1] if best + 1 < len(found) else 0.0
        return float(self.thresholds[best] + following) / 2


def auroc(positives: np.ndarray, negatives: np.ndarray) -> float:
    """Return the area under the ROC curve of counts by falling score, or NaN if either kind is absent."""
    pairs = float(positives.sum()) * float(negatives.sum())
    if not pairs:
        return math.nan
    return float(negatives @ (positives.cumsum() - positives / 2) / pairs)


def mean_of_known(values: list[float]) -> float:
    """Return the mean of those that are not NaN, or NaN if all are."""
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan
