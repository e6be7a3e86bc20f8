"""Laying images out for people to look at."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.utils import make_grid

_SMALLEST = 96


def as_rgb(images: Tensor) -> Tensor:
    """(N, C, H, W) with any number of bands as RGB: the first three, or the first as grey."""
    return (images[:, :3] if images.shape[1] >= 3 else images[:, :1].expand(-1, 3, -1, -1)).float().clamp(0, 1)


def contact_sheet(rows: Sequence[Tensor], most: int = 8) -> Tensor:
    """(3, H, W): each (N, C, h, w) tensor is one row, centred in cells of the largest size."""
    rows = [as_rgb(row[:most].detach().cpu()) for row in rows]
    height, width = (max(row.shape[axis] for row in rows) for axis in (2, 3))
    cells = []
    for row in rows:
        down, across = height - row.shape[2], width - row.shape[3]
        cells.append(F.pad(row, (across // 2, across - across // 2, down // 2, down - down // 2), value=1.0))
    zoomed = F.interpolate(torch.cat(cells), scale_factor=max(1, _SMALLEST // max(height, width)))
    return make_grid(zoomed, nrow=len(rows[0]), padding=3, pad_value=1.0)
