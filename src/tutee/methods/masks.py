"""Which patches to hide. Randomness comes in as (images, n) uniform numbers, so each mask depends on its key alone."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tutee.nets.stage import Context
from tutee.system import keyed

Grid = tuple[int, int]
_MOVES = np.array([(0, 1), (0, -1), (1, 0), (-1, 0)])


def visible_count(patches: int, ratio: float) -> int:
    return int(patches * (1 - ratio) + 1e-9)  # 1 - 0.9 is a little under a tenth.


def block_shape(grid: Grid, ratio: float) -> Grid:
    height, width = (max(1, int(side * math.sqrt(1 - ratio) + 1e-9)) for side in grid)
    return height, width


def random_mask(noise: np.ndarray, ratio: float) -> np.ndarray:
    """(images, patches), true where hidden."""
    return noise.argsort(1).argsort(1) >= visible_count(noise.shape[1], ratio)


def block_mask(noise: np.ndarray, grid: Grid, ratio: float) -> np.ndarray:
    """All but one rectangle."""
    inside = []
    for axis, (side, length) in enumerate(zip(grid, block_shape(grid, ratio), strict=True)):
        offset = np.arange(side) - (noise[:, axis : axis + 1] * (side - length + 1)).astype(int)
        inside.append((offset >= 0) & (offset < length))
    return ~(inside[0][:, :, None] & inside[1][:, None, :]).reshape(len(noise), -1)


def regular_mask(noise: np.ndarray, grid: Grid) -> np.ndarray:
    """All but one patch of each 2x2 cell, the same corner throughout an image."""
    rows, columns = np.indices(grid).reshape(2, -1)
    return rows % 2 * 2 + columns % 2 != (noise[:, :1] * 4).astype(int)


def hard_mask(rank: Tensor, difficulty: Tensor, hidden: int, hard: int, fast: bool) -> Tensor:
    """Hide the `hard` most difficult patches, then those of highest random `rank`, until `hidden` are."""
    none = torch.zeros_like(rank, dtype=torch.bool)
    if fast:
        priority = rank.scatter(1, difficulty.topk(hard).indices, rank.shape[1])
        return none.scatter(1, priority.topk(hidden).indices, True)
    for image in range(len(rank)):
        by_difficulty = difficulty[image].argsort(descending=True)
        hardest = by_difficulty[:hard]
        others = by_difficulty[hard:]
        chosen = others[rank[image, others].argsort(descending=True)[: hidden - hard]]
        none[image, torch.cat([hardest, chosen])] = True
    return none


def walk_mask(noise: np.ndarray, grid: Grid) -> np.ndarray:
    """(images, h, w): the patches reached by a random walk. Two numbers place it, and each further one is a step."""
    mask = np.zeros((len(noise), *grid), bool)
    images = np.arange(len(noise))
    place = (noise[:, :2] * grid).astype(int)
    for moves in _MOVES[(noise[:, 2:].T * 4).astype(int)]:
        place = np.clip(place + moves, 0, np.array(grid) - 1)
        mask[images, place[:, 0], place[:, 1]] = True
    return mask


def row_mask(images: int, grid: Grid, count: int) -> np.ndarray:
    """(images, h, w): the last `count` patches in reading order."""
    patches = math.prod(grid)
    return np.tile(np.arange(patches) >= patches - count, (images, 1)).reshape(images, *grid)


def rectangles_mask(key: keyed.Keys, grid: Grid, goal: int) -> np.ndarray:
    """(h, w): random rectangles, added until they hide `goal` patches or ten in a row do not fit."""
    mask = np.zeros(grid, bool)
    failures = 0
    draws = _four_numbers_at_a_time(key)
    while failures < 10:
        most = min(goal - int(mask.sum()), mask.size / 2)
        if most <= 0:
            break
        size, shape, down, across = next(draws)
        area = 4 + (most - 4) * size
        aspect = 0.3 ** (1 - 2 * shape)
        height = round(math.sqrt(area * aspect))
        width = round(math.sqrt(area / aspect))
        top = int(down * (grid[0] - height + 1))
        left = int(across * (grid[1] - width + 1))

        covered = mask[top : top + height, left : left + width]
        if height < grid[0] and width < grid[1] and 0 < covered.size - covered.sum() <= most:
            covered[:] = True
            failures = 0
        else:
            failures += 1
    return mask


def _four_numbers_at_a_time(key: keyed.Keys) -> Iterator[list[float]]:
    for block in itertools.count():
        yield from keyed.uniform(keyed.key(key, block), 256).reshape(-1, 4).tolist()


@dataclass(frozen=True)
class BatchMasks:
    """Masks for a share of the whole batch's views. Each takes its ratio from its own part of the range."""

    grid: Grid
    views: int
    """Of the whole batch."""
    share: float
    ratios: tuple[float, float]

    def _goals(self, within: np.ndarray | float) -> np.ndarray:
        masked = int(self.views * self.share)
        low, high = self.ratios
        ratios = low + (high - low) * (np.arange(self.views) + within) / max(masked, 1)
        return (math.prod(self.grid) * ratios).astype(int) * (np.arange(self.views) < masked)

    def of(self, context: Context) -> np.ndarray:
        """(2 * images, patches) for the two views of the context's images, true where hidden."""
        goals = self._goals(context.shared("mask ratios", self.views))[context.shared("masked", self.views).argsort()]
        keys = context.keys("rectangles", 2)[:, None]
        own = goals.reshape(2, -1)[:, context.positions].ravel().tolist()
        return np.stack([rectangles_mask(key, self.grid, goal).ravel() for key, goal in zip(keys, own, strict=True)])

    def room(self, views: int) -> int:
        """A count of hidden patches that so many views stay within, but for a chance of eight deviations."""
        goals = np.sort(self._goals(1.0))
        return max(1, min(int(goals[-views:].sum()), math.ceil(views * goals.mean() + 8 * goals.std() * views**0.5)))
