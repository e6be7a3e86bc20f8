"""Finding what may be wrong in a data set from its features: outliers and wrong labels; and what to label."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.evaluation.solver import EVERY_IMAGE, cross_validated
from tutee.features.neighbours import nearest

_UNUSUAL = 3.0  # In robust deviations.
_TO_LABEL = 50
_MOST_CANDIDATES = 4000
_NO_GAIN = 1e-5


class Ranked(NamedTuple):
    """Suspects, the likeliest first."""

    rows: np.ndarray
    others: np.ndarray
    """For each: the class that it looks like, or itself."""
    scores: np.ndarray


def _ranked(rows: np.ndarray, others: np.ndarray, scores: np.ndarray) -> Ranked:
    order = np.argsort(-scores, kind="stable")
    return Ranked(rows[order], others[order], scores[order])


def outliers(similarity: Tensor, blank: np.ndarray) -> Ranked:
    """Images that are unusually far from their neighbours, by how many deviations.

    The farthest few are listed in any case, since classes of very different spread widen the deviation. Blank images
    count as far from all, since they would vouch for each other.
    """
    distance = np.where(blank, 1, (1 - similarity).mean(1).numpy())
    low, middle, high = np.percentile(distance, [15.9, 50, 84.1])
    scores = (distance - middle) / max(high - middle, (high - low) / 2, 1e-6)
    rows = np.argsort(-scores, kind="stable")[: max(int((scores >= _UNUSUAL).sum()), min(10, len(scores) // 10))]
    return _ranked(rows, rows, scores[rows])


def wrong_labels(features: Tensor, labels: Tensor, groups: np.ndarray, classes: int, device: torch.device) -> Ranked:
    """Images that a classifier which never saw them gives to another class, by that class's lead in probability."""
    rows = torch.where(labels >= 0)[0]
    fitted = cross_validated(
        features[rows], labels[rows], groups[rows], classes, seed=0, device=device, effort=EVERY_IMAGE
    )
    rows = rows[fitted.judged]
    probabilities = fitted.logits.softmax(1)
    highest, predicted = probabilities.max(1)
    lead = highest - probabilities.gather(1, labels[rows, None])[:, 0]
    doubted = lead > 0
    return _ranked(rows[doubted].numpy(), predicted[doubted].numpy(), lead[doubted].numpy())


def to_label(features: Tensor, candidates: np.ndarray, labelled: np.ndarray, count: int = _TO_LABEL) -> Ranked:
    """The images whose labels would tell most, each with the share of the candidates that it stands for.

    Each in turn most raises the candidates' mean similarity to their nearest labelled image (Bae et al. 2024).
    """
    candidates = _thinned(candidates)
    unit = F.normalize(features[candidates].float(), dim=1)
    similarities = _kernel(unit @ unit.T)
    covered = torch.zeros(len(unit))
    if len(labelled) and len(unit):
        covered = _kernel(nearest(features[labelled].float(), unit, 1).similarities[:, 0])

    chosen: list[int] = []
    stands_in = torch.full((len(unit),), -1)
    for place in range(min(count, len(unit))):
        gains = (similarities - covered).relu_().sum(1)
        if gains.max() < _NO_GAIN:  # Only copies of labelled and chosen images are left.
            break
        chosen.append(row := int(gains.argmax()))
        stands_in[similarities[row] > covered] = place
        covered = covered.maximum(similarities[row])
    shares = (stands_in + 1).bincount(minlength=len(chosen) + 1)[1:] / max(len(unit), 1)
    return Ranked(candidates[chosen], candidates[chosen], shares.numpy())


def _kernel(cosines: Tensor) -> Tensor:
    """The Gaussian kernel of unit vectors."""
    return (2 * (cosines - 1)).exp()


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[:: 1 + len(rows) // _MOST_CANDIDATES]
