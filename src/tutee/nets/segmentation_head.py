"""The head that turns a backbone's levels into a class for each pixel, and its loss."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.nets.layers.resizing import bilinear

HIDDEN = 128
"""The hidden width of a segmenter's head. A probe's head has no hidden layer."""
_FINER = 2  # The head tells apart this many pixels a side within one feature's patch.


def loss_size(size: tuple[int, int]) -> tuple[int, int]:
    """The grid on which an input of this size is compared with its mask while training."""
    height, width = (side if side < 96 else side // 3 for side in size)
    return height, width


def pixel_loss(logits: Tensor, classes: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted cross-entropy, summed over the pixels whose class is not -1.

    It is spelt out because CUDA's kernel for maps adds up in an order that varies.
    """
    known = classes.clamp_min(0)
    log_chances = bilinear(logits, classes.shape[1:]).log_softmax(1).gather(1, known[:, None])[:, 0]
    return -(log_chances * (weights[known] * (classes >= 0))).sum()


class SegmentationHead(nn.Module):
    """Projects each level, and adds all of them at the finest one's scale.

    With a `hidden` width, two convolutions turn the sum into logits. Without one, the sum is the logits.
    """

    def __init__(self, widths: Sequence[int], classes: int, hidden: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, hidden or classes) for width in widths)
        self.mix = nn.Conv2d(hidden, hidden, 3, padding=1) if hidden else None
        self.out = nn.Conv2d(hidden, classes * _FINER**2, 1) if hidden else None
        last_layers = self.projections if self.out is None else [self.out]
        with torch.no_grad():
            for layer in last_layers:
                for weight in layer.parameters():
                    weight.zero_()

    def forward(self, *levels: Tensor) -> Tensor:
        """Turn (rows, h, w, width) levels into (rows, classes, H, W) logits, at a fraction of the input's size."""
        maps = [project(level).permute(0, 3, 1, 2) for project, level in zip(self.projections, levels, strict=True)]
        x = sum((bilinear(coarser, maps[0].shape[2:]) for coarser in maps[1:]), maps[0])
        if self.mix is None or self.out is None:
            return x
        return F.pixel_shuffle(self.out(F.gelu(x + self.mix(F.gelu(x)))), _FINER)
