"""Weighted k-nearest-neighbour classification (Wu et al. 2018)."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.evaluation.accuracy import Ranking, rows_at_once

NEIGHBOURS = (10, 20, 100, 200)
TEMPERATURE = 0.07
# A block of similarities is 128 MB, whatever the size of the bank.
QUERY_CHUNK, BANK_CHUNK = 1024, 32768


def nearest(bank: Tensor, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """(queries, k) cosine similarities and bank numbers, most similar first. `k` is capped at the bank's size."""
    queries = F.normalize(queries, dim=1)
    k = min(k, len(bank))
    best = queries.new_full((len(queries), k), -torch.inf)
    found = torch.zeros_like(best, dtype=torch.long)
    for start in range(0, len(bank), BANK_CHUNK):
        chunk = F.normalize(bank[start : start + BANK_CHUNK].to(queries.device), dim=1)
        for first in range(0, len(queries), QUERY_CHUNK):
            rows = slice(first, first + QUERY_CHUNK)
            similarity, numbers = (queries[rows] @ chunk.T).topk(min(k, len(chunk)))
            best[rows], order = torch.cat([best[rows], similarity], 1).topk(k)
            found[rows] = torch.cat([found[rows], numbers + start], 1).gather(1, order)
    return best, found


def votes(weights: Tensor, voters: Tensor, classes: int) -> Iterator[Tensor]:
    """The (queries, classes) weight of each class, for some queries at a time."""
    for own, theirs in zip(weights.split(rows := rows_at_once(classes)), voters.split(rows), strict=True):
        yield own.new_zeros(len(own), classes).scatter_add_(1, theirs, own)


def knn_rankings(
    bank: Tensor, labels: Tensor, queries: Tensor, classes: int, ks: Sequence[int] = NEIGHBOURS
) -> dict[int, Ranking]:
    """For each k, all from one search."""
    similarity, numbers = nearest(bank, queries, max(ks))
    weights, voters = (similarity / TEMPERATURE).exp().cpu(), labels[numbers.cpu()]
    return {k: Ranking.of(votes(weights[:, :k], voters[:, :k], classes)) for k in ks}


def knn_hits(bank: Tensor, labels: Tensor, queries: Tensor, truth: Tensor) -> dict[int, int]:
    """For each k, how many queries are classified rightly."""
    rankings = knn_rankings(bank, labels, queries, int(labels.max()) + 1)
    return {k: int((ranking.first == truth).sum()) for k, ranking in rankings.items()}


def leave_one_out(features: Tensor, labels: Tensor, groups: Tensor, most: int = 5000) -> tuple[float, float]:
    """kNN on the training images alone, each judged by those outside its own group, for up to `most` of them.

    Returns the accuracy, and the true class's mean share of the vote, which tells models apart where that is equal.
    """
    queries, crowd = slice(most), int(groups.unique(return_counts=True)[1].max())
    similarity, numbers = (x.cpu() for x in nearest(features, features[queries], 20 + crowd))
    outside = groups[numbers] != groups[queries, None]
    weights = (similarity / TEMPERATURE).exp() * (outside & (outside.cumsum(1) <= 20))
    voters, truth = labels[numbers], labels[queries]
    said = Ranking.of(votes(weights, voters, int(labels.max()) + 1)).first
    shares = (weights * (voters == truth[:, None])).sum(1) / weights.sum(1).clamp_min(1e-30)
    return float(((said == truth) & (shares > 0)).double().mean()), float(shares.nan_to_num(0).mean())
