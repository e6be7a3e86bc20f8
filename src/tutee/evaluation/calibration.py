"""Making a classifier's confidence mean what it says, and measuring whether it does."""

from typing import NamedTuple

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor
from torch.nn import functional as F

_BINS = 10
_SHARPNESSES = torch.logspace(-1.5, 2, 57).tolist()
_MOST_VALUES = 2**21


class Sharpness(NamedTuple):
    """A factor on some logits, and the cross-entropy that it gives."""

    factor: float
    loss: float


def best_sharpness(logits: Tensor, labels: Tensor, class_weights: Tensor | None = None) -> Sharpness:
    """Return the factor on the logits that gives these labels the least cross-entropy.

    As in Platt's scaling the labels are smoothed by the rule of succession, so a few hits do not buy certainty.
    """
    stride = max(1, min(logits.numel() // _MOST_VALUES, len(labels) // 1000))
    smoothing = 1 / (len(labels) + 2)
    losses = [
        float(F.cross_entropy(logits[::stride] * factor, labels[::stride], class_weights, label_smoothing=smoothing))
        for factor in _SHARPNESSES
    ]
    return Sharpness(_SHARPNESSES[int(np.argmin(losses))], min(losses))


class Bin(BaseModel):
    """The answers within a tenth of the range of confidence."""

    count: int
    confidence: float
    accuracy: float


class Calibration(BaseModel):
    """How often answers of each confidence were right."""

    error: float
    """The expected calibration error: the mean gap between confidence and accuracy."""
    bins: list[Bin]


class Reliability:
    """Adds up answers, a few at a time."""

    def __init__(self) -> None:
        self._sums = np.zeros((3, _BINS))

    def add(self, confidence: np.ndarray, right: np.ndarray) -> None:
        bins = np.minimum((confidence * _BINS).astype(int), _BINS - 1)
        self._sums += [np.bincount(bins, values, _BINS) for values in (None, confidence, right)]

    def result(self) -> Calibration:
        counts, confidence, right = self._sums
        bins = [
            Bin(count=round(count), confidence=claimed / count, accuracy=hits / count)
            for count, claimed, hits in self._sums.T
            if count
        ]
        return Calibration(error=np.abs(confidence - right).sum() / max(counts.sum(), 1), bins=bins)
