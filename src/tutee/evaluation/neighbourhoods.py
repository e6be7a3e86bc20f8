"""What can be told of features without labels, from which images are each other's neighbours."""

import torch
from torch import Tensor

from tutee.features.components import Moments
from tutee.features.neighbours import nearest_others

_NEAR = 10
_FIRM = 5
_ENOUGH_IMAGES = 40
_MOST_COMPARED = 2000


def clustering(features: Tensor) -> float:
    """Return the share of pairs among an image's neighbours that are neighbours too (Watts and Strogatz 1998)."""
    rows = _neighbours(features, _NEAR)
    return float(_adjacency(rows)[rows[:, :, None], rows[:, None, :]].float().mean())


def pooled_is_clearest(features: Tensor, pooled_width: int) -> bool:
    """Whether a model's pooled feature, in the last columns, forms tighter clusters than all its depths together.

    It does on images of the kind that the model was trained on. On others, earlier depths hold much that it lacks.
    """
    if features.shape[1] == pooled_width:
        return True
    sample = features[:: 1 + len(features) // _MOST_COMPARED].float()
    return clustering(sample[:, -pooled_width:]) >= clustering(Moments.of(sample).standardise(sample))


def firm_pairs(features: Tensor) -> Tensor:
    """Return whether each two images are among each other's very nearest."""
    adjacency = _adjacency(_neighbours(features, _FIRM))
    return adjacency & adjacency.T


def surviving_share(pairs: Tensor, features: Tensor) -> float:
    """Return the share of the `firm_pairs` of some other features that are still near each other in these."""
    if not features.isfinite().all():
        return 0.0
    return float(_adjacency(_neighbours(features, _NEAR))[pairs].float().mean())


def _neighbours(features: Tensor, count: int) -> Tensor:
    """A small set has fewer, or else all its images would be neighbours under any weights."""
    count = min(count, max(1, count * len(features) // _ENOUGH_IMAGES))
    return nearest_others(features, count, features.device).rows


def _adjacency(rows: Tensor) -> Tensor:
    return torch.zeros(len(rows), len(rows), dtype=torch.bool).scatter_(1, rows, True)
