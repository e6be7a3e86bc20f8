"""What a backbone's features look like: their layout in two dimensions, and their patches as colours."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

_CELLS_FOR_EACH = 1.7  # The empty cells are what sets clusters apart.
_COARSEST_GRID = 4


def map_cells(features: Tensor) -> tuple[int, np.ndarray]:
    """The side of a square grid, and each feature's own (row, column) in it, near its place under t-SNE."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist
    from sklearn.manifold import TSNE  # Slow to import, and only one rank needs it.

    unit = F.normalize(features, dim=1).numpy()
    side = math.ceil(math.sqrt(_CELLS_FOR_EACH * len(features)))
    places = np.zeros((len(unit), 2))
    if min(unit.shape) > 2 and np.ptp(unit, axis=0).max() > 1e-5:
        perplexity = min(20, (len(unit) - 1) / 3)
        places = TSNE(perplexity=perplexity, max_iter=500, random_state=0).fit_transform(unit)
    low, high = np.percentile(places, [1, 99], axis=0)
    cells = np.indices((side, side)).reshape(2, -1).T
    wanted = (places - low + 5e-7) / (high - low + 1e-6) * (side - 1)
    return side, cells[linear_sum_assignment(cdist(wanted, cells, "sqeuclidean"))[1]]


@torch.no_grad()
def patch_colours(model: Any, inputs: Tensor) -> Tensor | None:
    """(N, 3, h, w) from 0 to 1: the three main components of the deepest feature map that still shows a picture."""
    if not hasattr(model, "forward_intermediates"):
        return None
    maps = model.forward_intermediates(inputs, norm=True, intermediates_only=True)
    usable = [x for x in maps if x.ndim == 4 and x.shape[1] >= 3 and min(x.shape[2:]) >= _COARSEST_GRID]
    if not usable:
        return None
    grid = usable[-1].float().cpu().nan_to_num(0, 0, 0).permute(0, 2, 3, 1)
    patches = F.normalize(grid.flatten(0, 2), dim=1)
    patches = patches - patches.mean(0)
    components = patches @ torch.linalg.eigh(patches.T @ patches).eigenvectors[:, -3:].flip(1)
    low, high = components.quantile(torch.tensor([0.02, 0.98]), dim=0)
    colours = ((components - low) / (high - low).clamp_min(1e-6)).clamp(0, 1)
    return colours.view(*grid.shape[:3], 3).permute(0, 3, 1, 2)
