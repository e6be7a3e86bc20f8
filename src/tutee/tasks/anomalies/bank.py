"""The bank of good patches (Roth et al. 2022), and each new patch's distance to it."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.nets.layers.linear import linear

WORST_PATCHES = 3
"""A window's score is the mean of so many of its patches' scores, and an image's is that of its worst window."""
_QUERIES_AT_ONCE = 1024
_ENTRIES_AT_ONCE = 1024


def on_one_grid(levels: Sequence[Tensor]) -> list[Tensor]:
    """Bring (rows, h, w, width) levels to the grid of the last but one. A ViT's have that already."""
    size = levels[max(0, len(levels) - 2)].shape[1:3]
    return [
        level
        if level.shape[1:3] == size
        else F.interpolate(level.permute(0, 3, 1, 2), size, mode="bilinear").permute(0, 2, 3, 1)
        for level in levels
    ]


def window_scores(maps: Tensor) -> Tensor:
    return maps.flatten(1).topk(WORST_PATCHES).values.mean(1)


def _largest_product(queries: Tensor, entries: Tensor, bias: Tensor) -> Tensor:
    """Return each query's largest product with an entry, plus that entry's bias. A CPU takes what its cache holds."""
    at_once = _ENTRIES_AT_ONCE if queries.is_cpu and not torch.compiler.is_compiling() else len(entries)
    blocks = zip(entries.split(at_once), bias.split(at_once), strict=True)
    return torch.stack([linear(queries, *block).amax(-1) for block in blocks]).amax(0)


class DepthBank(nn.Module):
    """The good patches at one depth, by their main components.

    What those components leave out of a patch counts in full, since a defect may well lie in just that.
    """

    mean: Tensor
    axes: Tensor
    entries: Tensor
    usual: Tensor
    """The squared distance of an ordinary good patch."""

    def __init__(self, mean: Tensor, axes: Tensor, entries: Tensor, usual: Tensor) -> None:
        super().__init__()
        for name, tensor in {"mean": mean, "axes": axes, "entries": entries, "usual": usual}.items():
            self.register_buffer(name, tensor)

    def coordinates(self, patches: Tensor) -> Tensor:
        return (patches - self.mean) @ self.axes

    def forward(self, patches: Tensor, barred: Tensor | None = None) -> Tensor:
        """Return the squared distances of (..., width) patches in usual ones. `barred` entries do not count."""
        half_norms = self.entries.square().sum(1) / 2
        if barred is not None:
            half_norms = half_norms.masked_fill(barred, torch.inf)
        nearness = _largest_product(self.coordinates(patches), self.entries, -half_norms)
        return ((patches - self.mean).square().sum(-1) - 2 * nearness).clamp_min(0) / self.usual


class PatchBank(nn.Module):
    """Turns a backbone's levels into (rows, h, w) scores, of which an ordinary good patch has 1."""

    def __init__(self, depths: Sequence[DepthBank]) -> None:
        super().__init__()
        self.depths = nn.ModuleList(depths)

    @classmethod
    def of_state(cls, state: Mapping[str, Tensor]) -> "PatchBank":
        count = sum(name.endswith(".entries") for name in state)
        names = ("mean", "axes", "entries", "usual")
        return cls([DepthBank(*(state[f"depths.{depth}.{name}"] for name in names)) for depth in range(count)])

    def each_depth(self) -> list[DepthBank]:
        return cast(list[DepthBank], list(self.depths))

    def forward(self, *levels: Tensor) -> Tensor:
        return self.scores(on_one_grid(levels))

    def scores(self, patches: Sequence[Tensor], barred: Tensor | None = None) -> Tensor:
        return torch.stack([depth(own, barred) for depth, own in zip(self.depths, patches, strict=True)]).mean(0)


def covering_rows(points: Tensor, count: int, rounds: int = 24) -> Tensor:
    """Choose rows of which some is near every row (k-centre). The rows must be in random order.

    The first third are the first rows, which cover what is common. Each round then adds some of those that are
    farthest from all chosen so far.
    """
    if len(points) <= count:
        return torch.arange(len(points), device=points.device)
    norms = points.square().sum(1)
    distances = torch.full_like(norms, torch.inf)
    each = 2 * count // 3 // rounds
    chosen = [torch.arange(count - rounds * each, device=points.device)]
    for _ in range(rounds):
        newest = points[chosen[-1]]
        nearness = [_largest_product(some, newest, -norms[chosen[-1]] / 2) for some in points.split(_QUERIES_AT_ONCE)]
        distances = distances.minimum(norms - 2 * torch.cat(nearness))
        distances[chosen[-1]] = -torch.inf
        # Far rows are often near each other, so a round takes only every fourth of the farthest.
        chosen.append(distances.topk(min(4 * each, len(points) - sum(map(len, chosen)))).indices[::4])
    return torch.cat(chosen)
