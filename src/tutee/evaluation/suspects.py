"""Finding what may be wrong in a data set from its features: outliers and wrong labels; and what to label."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.evaluation.linear_head import fit_linear_head

_UNUSUAL = 3.0  # In robust deviations.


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
    head = fit_linear_head(features[rows], labels[rows], groups[rows], classes, 0, device, judge_all=True)
    rows, chances = rows[head.judged], head.logits.softmax(1)
    best, said = chances.max(1)
    lead = best - chances.gather(1, labels[rows, None])[:, 0]
    return _ranked(*(x[lead > 0].numpy() for x in (rows, said, lead)))


def to_label(features: Tensor, candidates: np.ndarray, labelled: np.ndarray, count: int) -> Ranked:
    """The most typical image of each cluster that has no labelled one, with the share of images that it stands for."""
    from sklearn.cluster import MiniBatchKMeans  # Slow to import.

    if not len(candidates):
        return Ranked(candidates, candidates, np.empty(0))
    candidates, labelled = (rows[:: 1 + len(rows) // 50_000] for rows in (candidates, labelled))
    unit, known = (F.normalize(features[rows].float(), dim=1).numpy() for rows in (candidates, labelled))
    clusters = min(len(np.unique(unit[:5000], axis=0)), count + min(len(labelled), 3 * count))
    means = MiniBatchKMeans(clusters, n_init=3, random_state=0).fit(unit)
    sizes = np.bincount(means.labels_, minlength=clusters)
    covered = np.bincount(means.predict(known), minlength=clusters) if len(known) else np.zeros(clusters)
    chosen = [cluster for cluster in np.lexsort((-sizes, covered / np.maximum(sizes, 1))) if sizes[cluster]][:count]
    members = [np.flatnonzero(means.labels_ == cluster) for cluster in chosen]
    rows = candidates[[m[(unit[m] @ means.cluster_centers_[c]).argmax()] for c, m in zip(chosen, members, strict=True)]]
    return Ranked(rows, rows, sizes[chosen] / len(unit))
