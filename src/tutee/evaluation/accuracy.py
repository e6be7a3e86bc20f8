"""Accuracies with their 95% intervals."""

import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.data.groups.held_out import independent

Z = 1.959964


def rows_at_once(classes: int) -> int:
    """How many images' scores fill 64 MB."""
    return max(1, 2**24 // classes)


class Ranking(NamedTuple):
    """What accuracy needs of each image's scores, whatever the number of classes."""

    first: Tensor
    top_five: Tensor
    """-1 in place of a class that ties with the sixth, or one without any kNN vote would be in by its number."""
    finite: Tensor

    @classmethod
    def of(cls, chunks: Iterable[Tensor]) -> "Ranking":
        """From the (images, classes) scores of some images at a time."""
        parts = []
        for scores in chunks:
            best, classes = scores.topk(min(6, scores.shape[1]))
            five = classes[:, :5].where(best[:, :5] > best[:, 5:], -1) if best.shape[1] > 5 else classes
            parts.append((scores.argmax(1), five, ~scores.isnan().any(1)))
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def wilson(share: float, count: float) -> list[float]:
    """Wilson's score interval, which stays honest for few images and for shares near 0 or 1."""
    centre = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
    half = Z * math.sqrt(share * (1 - share) / count + Z**2 / (4 * count**2)) / (1 + Z**2 / count)
    return [max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half))]


def _share(name: str, hits: Tensor, groups: np.ndarray) -> dict[str, Any]:
    """Of (draws, images) hits. The interval covers the choice of groups and, with several draws, of the draw."""
    from scipy.special import stdtrit  # Slow to import, and training does not need it.

    draws = hits.double().mean(1).tolist()
    share = statistics.fmean(draws)
    between = stdtrit(len(draws) - 1, 0.975) * statistics.stdev(draws) / math.sqrt(len(draws)) if draws[1:] else 0
    low, high = (math.hypot(end - share, between) for end in wilson(share, independent(groups)))
    return {name: share, f"{name}_interval": [max(0.0, share - low), min(1.0, share + high)]}


def accuracy(draws: Sequence[Ranking], truth: Tensor, classes: Sequence[str], groups: np.ndarray) -> dict[str, Any]:
    """Top-5 is None with five classes or fewer, where it cannot miss."""
    first = torch.stack([(draw.first == truth) & draw.finite for draw in draws])
    near = torch.stack([(draw.top_five == truth[:, None]).any(1) & draw.finite for draw in draws]) | first
    per_class = {
        classes[number]: _share("top1", first[:, truth == number], groups[truth.numpy() == number])
        | {"images": int((truth == number).sum())}
        for number in truth.unique().tolist()
    }
    top5 = _share("top5", near, groups) if len(classes) > 5 else {"top5": None, "top5_interval": None}
    return _share("top1", first, groups) | top5 | {"per_class": per_class}
