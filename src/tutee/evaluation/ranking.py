"""The first few classes that a classifier gives to each image, in memory that does not grow with the classes."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

TOP = 5


def rows_at_once(classes: int) -> int:
    """Return how many images' scores fill 64 MB."""
    return max(1, 2**24 // classes)


class Ranking(NamedTuple):
    """What top-1 and top-5 accuracy need of each image's scores."""

    first: Tensor
    top_five: Tensor
    """A class that ties with the sixth is -1 here, or one without any kNN vote would be in by its number."""
    finite: Tensor

    @classmethod
    def of(cls, chunks: Iterable[Tensor]) -> "Ranking":
        """Rank (images, classes) scores, which come for some images at a time."""
        first = []
        top_five = []
        finite = []
        for scores in chunks:
            best, classes = scores.topk(min(TOP + 1, scores.shape[1]))
            if best.shape[1] > TOP:
                classes = classes[:, :TOP].where(best[:, :TOP] > best[:, TOP:], -1)
            first.append(scores.argmax(1))
            top_five.append(classes)
            finite.append(~scores.isnan().any(1))
        return cls(torch.cat(first), torch.cat(top_five), torch.cat(finite))

    def hits(self, truth: Tensor) -> Tensor:
        return (self.first == truth) & self.finite

    def top_five_hits(self, truth: Tensor) -> Tensor:
        return ((self.top_five == truth[:, None]).any(1) & self.finite) | self.hits(truth)
