"""Convolutions on very small maps, as one matrix product.

oneDNN copies a convolution's weights into a layout of its own at every call. On the last maps of a small image that
takes longer than the multiplications. Channels-last weights already are the matrix that a product needs.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.nets.layers.linear import linear

# Beyond these, gathering the windows costs more than it gains.
_MOST_POSITIONS = 4
_LEAST_CHANNELS = 256


def _windows_of(padded: Tensor, layer: Any) -> Tensor:
    """A view of (N, H, W, C) as (N, h, w, kernel rows, kernel columns, C)."""
    rows, columns = layer.kernel_size
    down, across = layer.stride
    return padded.unfold(1, rows, down).unfold(2, columns, across).movedim(3, 5)


class _Windows(torch.autograd.Function):
    """Copies out a convolution's windows. torch's own backward pass of `unfold` takes several times as long."""

    @staticmethod
    def forward(context: Any, padded: Tensor, layer: Any) -> Tensor:
        context.shape = padded.shape
        context.layer = layer
        return _windows_of(padded, layer).clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        total = gradients[0].new_zeros(context.shape)
        windows = _windows_of(total, context.layer)
        for row, column in itertools.product(*map(range, context.layer.kernel_size)):
            windows[:, :, :, row, column].add_(gradients[0][:, :, :, row, column])
        return total, None


class _Conv2d(nn.Conv2d):
    """A convolution that multiplies through `linear` where its output is tiny."""

    def forward(self, input: Tensor) -> Tensor:
        padding: Any = self.padding
        sides = zip(input.shape[2:], padding, self.kernel_size, self.stride, strict=True)
        height, width = ((side + 2 * pad - kernel) // stride + 1 for side, pad, kernel, stride in sides)
        matrix = self.weight.permute(0, 2, 3, 1)
        if (
            torch.compiler.is_compiling()
            or not (input.is_cpu and matrix.is_contiguous())
            or min(height, width) < 1
            or height * width > _MOST_POSITIONS
        ):
            return super().forward(input)
        padded = F.pad(input.permute(0, 2, 3, 1), (0, 0, padding[1], padding[1], padding[0], padding[0]))
        product = linear(_Windows.apply(padded, self).flatten(3), matrix.flatten(1), self.bias)
        # A copy, since what follows may work in place, and on a view its backward pass would be slow.
        return product.permute(0, 3, 1, 2).clone()


def use_products_on_small_maps(model: nn.Module) -> None:
    for layer in model.modules():
        if (
            type(layer) is nn.Conv2d
            and layer.out_channels >= _LEAST_CHANNELS
            and layer.stride != layer.kernel_size  # Those cut an image into patches.
            and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
            and not isinstance(layer.padding, str)
        ):
            layer.__class__ = _Conv2d
