"""Laying images out for people to look at."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.utils import make_grid

from tutee.data.thumbnails import as_rgb

_SMALLEST_CELL = 96


def contact_sheet(rows: Sequence[Tensor], most: int = 8) -> Tensor:
    """Return a (3, H, W) picture with a row for each (N, C, h, w) tensor, in cells of the largest size."""
    rows = [as_rgb(row[:most].detach().cpu()) for row in rows]
    height = max(row.shape[2] for row in rows)
    width = max(row.shape[3] for row in rows)
    cells = torch.cat([_centred(row, height, width) for row in rows])
    zoomed = F.interpolate(cells, scale_factor=max(1, _SMALLEST_CELL // max(height, width)))
    return make_grid(zoomed, nrow=len(rows[0]), padding=3, pad_value=1.0)


def _centred(images: Tensor, height: int, width: int) -> Tensor:
    """Return the images in the middle of a white ground of this size."""
    spare_height = height - images.shape[2]
    spare_width = width - images.shape[3]
    top = spare_height // 2
    left = spare_width // 2
    return F.pad(images, (left, spare_width - left, top, spare_height - top), value=1.0)
