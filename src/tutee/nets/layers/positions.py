"""Position tables of a ViT: resizing learnt ones, and making fixed ones."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.nets.layers.resizing import resampler


def resize_positions(table: Tensor, old: tuple[int, int], new: tuple[int, int], antialias: bool = True) -> Tensor:
    """Return a (1, extra + h * w, width) position table resized to another grid, as timm resizes it.

    Two matrix products rather than timm's function, which rounds to fp32 and has no deterministic CUDA gradient.
    """
    extra = table.shape[1] - old[0] * old[1]
    if isinstance(new[0], torch.SymInt):  # It is being exported for inputs of any size.
        planes = table[:, extra:].unflatten(1, old).permute(0, 3, 1, 2)
        planes = F.interpolate(planes, new, mode="bicubic", antialias=antialias)
        return torch.cat([table[:, :extra], planes.flatten(2).mT], 1)
    if old == new:
        return table
    rows, columns = (resampler(a, b, "bicubic", antialias, table) for a, b in zip(old, new, strict=True))
    grid = columns @ (rows @ table[0, extra:].reshape(old[0], -1)).view(new[0], old[1], -1)
    return torch.cat([table[:, :extra], grid.reshape(1, new[0] * new[1], -1).to(table.dtype)], 1)


@dataclass
class ResizedOnce:
    """A hook on a ViT's patch embedding, for a model whose table is already a resized copy of its source's.

    At any other size timm resizes that copy again. This adds what that lacks to the source's table, resized once.
    """

    tables: tuple[Tensor, Tensor]
    """The source's table and the model's. `grids` holds their patch grids in the same order."""
    grids: tuple[tuple[int, int], tuple[int, int]]
    antialias: bool

    def __call__(self, module: Any, inputs: Any, patches: Tensor) -> Tensor:
        grid = patches.shape[1], patches.shape[2]
        if grid == self.grids[1]:
            return patches
        once, twice = (
            resize_positions(table, own, grid, antialias)[:, -grid[0] * grid[1] :]
            for table, own, antialias in zip(self.tables, self.grids, (self.antialias, True), strict=True)
        )
        return patches + (once - twice).unflatten(1, grid).to(patches)


def whole_patches(embed: Any, inputs: tuple[Tensor]) -> Tensor:
    """A pre-hook that drops the last pixels of a side, as the convolution would, where timm refuses them."""
    (images,) = inputs
    height, width = embed.patch_size
    return images[..., : images.shape[2] // height * height, : images.shape[3] // width * width]


def sine_cosine(grid: tuple[int, int], width: int, extra: int) -> Tensor:
    """Return the fixed (1, extra + h * w, width) position table, in fp64.

    Its channels have the published order: column before row, and sine before cosine.
    """
    frequencies = 10000.0 ** (-torch.arange(width // 4, dtype=torch.float64) / (width // 4))
    rows, columns = (
        axis.reshape(-1, 1) * frequencies for axis in torch.meshgrid(*map(torch.arange, grid), indexing="ij")
    )
    table = torch.cat([columns.sin(), columns.cos(), rows.sin(), rows.cos()], 1)
    return F.pad(table, (0, width % 4, extra, 0))[None]
