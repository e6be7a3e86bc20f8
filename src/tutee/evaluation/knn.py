"""Weighted k-nearest-neighbour classification (Wu et al. 2018)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from tutee.evaluation.ranking import Ranking, rows_at_once
from tutee.features.neighbours import nearest

NEIGHBOURS = (10, 20, 100, 200)
USUAL_K = 20
"""The number of neighbours behind "the kNN accuracy"."""
TEMPERATURE = 0.07
_MAX_LEFT_OUT = 5000


class TrainingScore(NamedTuple):
    """How good some weights are by the training targets alone. Tuples compare in the order of these fields."""

    score: float
    tie_break: float = 0.0


def knn_rankings(
    bank: Tensor, labels: Tensor, queries: Tensor, classes: int, ks: Sequence[int] = NEIGHBOURS
) -> dict[int, Ranking]:
    """Return the queries' classes for each number of neighbours, all from one search."""
    similarities, rows = nearest(bank, queries, max(ks))
    weights = (similarities / TEMPERATURE).exp()
    voters = labels[rows]
    return {k: Ranking.of(_votes(weights[:, :k], voters[:, :k], classes)) for k in ks}


def leave_one_out(features: Tensor, labels: Tensor, groups: Tensor) -> TrainingScore:
    """Return the kNN accuracy on the first training images, each judged by the images outside its own group.

    The true class's mean share of the vote tells models apart where their accuracies are equal.
    """
    queries = slice(_MAX_LEFT_OUT)
    largest_group = int(groups.unique(return_counts=True)[1].max())
    similarities, rows = nearest(features, features[queries], USUAL_K + largest_group)
    outside = groups[rows] != groups[queries, None]
    weights = (similarities / TEMPERATURE).exp() * (outside & (outside.cumsum(1) <= USUAL_K))
    voters = labels[rows]
    truth = labels[queries]

    predicted = Ranking.of(_votes(weights, voters, int(labels.max()) + 1)).first
    true_shares = (weights * (voters == truth[:, None])).sum(1) / weights.sum(1).clamp_min(1e-30)
    hits = (predicted == truth) & (true_shares > 0)
    return TrainingScore(float(hits.double().mean()), float(true_shares.nan_to_num(0).mean()))


def _votes(weights: Tensor, voters: Tensor, classes: int) -> Iterator[Tensor]:
    """Yield the (queries, classes) weight of each class, for some queries at a time."""
    rows = rows_at_once(classes)
    for some_weights, some_voters in zip(weights.split(rows), voters.split(rows), strict=True):
        yield some_weights.new_zeros(len(some_weights), classes).scatter_add_(1, some_voters, some_weights)
