"""Finding what may be wrong in a data set from its features: outliers and wrong labels; and what to label."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.evaluation.solver import EVERY_IMAGE, cross_validated

_UNUSUAL = 3.0  # In robust deviations.
_MAX_CLUSTERED = 50_000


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


def to_label(features: Tensor, candidates: np.ndarray, labelled: np.ndarray, count: int) -> Ranked:
    """The most typical image of each cluster that has no labelled one, with the share of images that it stands for."""
    from sklearn.cluster import MiniBatchKMeans  # Slow to import.

    if not len(candidates):
        return Ranked(candidates, candidates, np.empty(0))
    candidates = _thinned(candidates)
    unit = F.normalize(features[candidates].float(), dim=1).numpy()
    known = F.normalize(features[_thinned(labelled)].float(), dim=1).numpy()
    distinct = len(np.unique(unit[:5000], axis=0))
    clusters = min(distinct, count + min(len(known), 3 * count))
    means = MiniBatchKMeans(clusters, n_init=3, random_state=0).fit(unit)

    sizes = np.bincount(means.labels_, minlength=clusters)
    covered: np.ndarray = np.zeros(clusters)
    if len(known):
        covered = np.bincount(means.predict(known), minlength=clusters)
    least_covered_first = np.lexsort((-sizes, covered / np.maximum(sizes, 1)))
    chosen = [cluster for cluster in least_covered_first if sizes[cluster]][:count]

    typical = []
    for cluster in chosen:
        members = np.flatnonzero(means.labels_ == cluster)
        typical.append(members[(unit[members] @ means.cluster_centers_[cluster]).argmax()])
    return Ranked(candidates[typical], candidates[typical], sizes[chosen] / len(unit))


def _thinned(rows: np.ndarray) -> np.ndarray:
    return rows[:: 1 + len(rows) // _MAX_CLUSTERED]
