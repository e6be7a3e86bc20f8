"""The classifier that `tutee fit` keeps: logistic regression, regularised and calibrated by cross-validation."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.evaluation.calibration import best_sharpness
from tutee.evaluation.probes import affine, logistic_weights, place_in_class

_FOLDS = 5
_STRENGTHS = (1000.0, 100.0, 10.0, 1.0, 0.1)
_USUAL_STRENGTH = 10.0
_ENOUGH_JUDGED = 5000  # For choosing. Larger sets leave folds out.


class LinearHead(NamedTuple):
    """Its softmax is calibrated, if any image could be judged."""

    weights: Tensor
    """(classes, width + 1) for the features as they are, with the biases last."""
    strength: float
    judged: Tensor
    """The images that a fold left out while it still had their class."""
    logits: Tensor
    """Of those, calibrated, from the fold that did not see them."""


def class_weights(labels: Tensor, classes: int) -> Tensor:
    """Halfway between every image counting alike and every class counting alike."""
    weights = labels.bincount(minlength=classes).clamp_min(1).float().rsqrt()
    return weights / weights[labels].mean()


def folds(labels: Tensor, groups: np.ndarray, count: int, seed: int) -> Tensor:
    """Each image's fold. Every class is spread over the folds, and a group stays in one."""
    _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    return ((place_in_class(labels[first], seed, "folds") + labels[first]) % count)[group]


def fit_linear_head(
    features: Tensor,
    labels: Tensor,
    groups: np.ndarray,
    classes: int,
    seed: int,
    device: torch.device,
    judge_all: bool = False,
) -> LinearHead:
    variance, mean = torch.var_mean(features.float(), 0, correction=0)
    scale = ((variance + variance.mean()) / 2 + 1e-12).rsqrt()  # A few images say little of one channel's spread.
    x, y = ((features.float() - mean) * scale).to(device), labels.to(device)
    balance, fold = class_weights(y, classes), folds(labels, groups, _FOLDS, seed).to(device)
    parts: list[tuple[Tensor, Tensor]] = []
    for number in range(_FOLDS):
        left_out = (fold == number) & torch.isin(y, y[fold != number])
        if left_out.any() and (judge_all or sum(len(rows) for _, rows in parts) < _ENOUGH_JUDGED):
            parts.append((fold != number, left_out.nonzero()[:, 0]))
    start = x.new_zeros(classes, x.shape[1] + 1)
    judged = torch.cat([y[:0], *(rows for _, rows in parts)])
    strength, sharpness, logits, least = _USUAL_STRENGTH, 1.0, x.new_empty(0, classes), torch.inf
    fitted = [start] * len(parts)
    for tried in _STRENGTHS if parts else ():
        # A fold's penalty shrinks with its images, so that its logits have the scale of the final ones.
        fitted = [
            logistic_weights(x[seen], y[seen], w, tried * float(seen.float().mean()), balance)
            for (seen, _), w in zip(parts, fitted, strict=True)
        ]
        found = torch.cat([affine(x[rows], weights) for (_, rows), weights in zip(parts, fitted, strict=True)])
        if (loss := best_sharpness(found, y[judged], balance)[1]) >= least:
            break
        strength, sharpness, logits, least, start = tried, best_sharpness(found, y[judged])[0], found, loss, fitted[0]
    weights = logistic_weights(x, y, start, strength, balance).cpu() * sharpness
    matrix = weights[:, :-1] * scale
    weights = torch.cat([matrix, (weights[:, -1] - matrix @ mean)[:, None]], 1)
    return LinearHead(weights, strength, judged.cpu(), logits.cpu() * sharpness)
