"""Pairs of rows that may be alike, in time that grows with the rows and not with their square."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

ALL_PAIRS = 16_384
"""Up to this many rows, each is compared with all others."""
_LEAF = 1024
_TREES = 3
_ROWS_AT_ONCE = 1024


def _leaves(descriptors: Tensor, random: np.random.Generator) -> Iterator[Tensor]:
    """Halve the rows along the line through two random ones, until few are left. Alike rows mostly stay together."""
    waiting = [torch.arange(len(descriptors))]
    while waiting:
        rows = waiting.pop()
        if len(rows) <= _LEAF:
            yield rows
            continue
        own = descriptors.index_select(0, rows)
        first, second = own[random.choice(len(rows), 2, replace=False)]
        along_the_line = own @ (first - second)
        waiting += rows[along_the_line.argsort(stable=True)].chunk(2)


def _nearest(descriptors: Tensor, rows: Tensor, count: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield some of the rows at a time, with the similarities and the numbers of their nearest among `rows`."""
    among = descriptors[rows]
    for places in torch.arange(len(rows)).split(_ROWS_AT_ONCE):
        similarity = among[places] @ among.T
        similarity[torch.arange(len(places)), places] = -torch.inf
        best, others = similarity.topk(count)
        yield rows[places], best, rows[others]


def nearest_pairs(descriptors: Tensor, count: int) -> Tensor:
    """Pair each row of unit length with the `count` others that are nearest to it. The result is (pairs, 2)."""
    total = len(descriptors)
    count = min(count, total - 1)
    random = np.random.default_rng(0)
    if total <= ALL_PAIRS:
        leaves = [torch.arange(total)]
    else:
        leaves = [leaf for _ in range(_TREES) for leaf in _leaves(descriptors, random)]
    best = torch.full((total, count), -torch.inf)
    found = torch.full((total, count), -1)
    for leaf in leaves:
        for rows, similarity, others in _nearest(descriptors, leaf, count):
            found_before = (others[:, :, None] == found[rows][:, None]).any(2)
            similarity[found_before] = -torch.inf
            best[rows], order = torch.cat([best[rows], similarity], 1).topk(count)
            found[rows] = torch.cat([found[rows], others], 1).gather(1, order)
    return torch.stack([torch.arange(total).repeat_interleave(count), found.flatten()], 1)
