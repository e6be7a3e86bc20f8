"""The fast colour work on a device: a whole batch at once, in fixed shapes, each image with its own draw.

All draws travel as one table, so that the work itself is a function of two tensors, which compiles as one graph.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from tutee.data.augment.draws import (
    BRIGHTNESS,
    CONTRAST,
    GREY,
    HUE,
    LUMA,
    ORDER,
    ORDERS,
    SATURATION,
    SIGMA,
    SOLARISE,
    blur_radius,
)
from tutee.system.devices import sent

# Hue is the costly change, so all images take it at once: up to three blends before it, and up to three after.
_BLEND_PLACES = (-3, -2, -1, 1, 2, 3)
_SINGLE_VALUES = 3 * len(_BLEND_PLACES) + 3
"""The columns of the table before the blur's kernel: three for each blend, and then hue, grey and solarisation."""


class _Wanted(NamedTuple):
    """The changes that some image of the batch has."""

    blends: tuple[bool, ...] = (True,) * len(_BLEND_PLACES)
    hue: bool = True
    grey: bool = True
    blur: bool = True
    solarise: bool = True


def luminance(images: Tensor) -> Tensor:
    """(..., C, H, W) to (..., 1, H, W): luma for RGB, and the mean of any other bands."""
    if images.shape[-3] != 3:
        return images.mean(-3, keepdim=True)
    red, green, blue = images.split(1, -3)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _blend(images: Tensor, own: Tensor, of_grey: Tensor, of_mean: Tensor) -> Tensor:
    """Brightness, contrast and saturation are one blend: with black, the mean grey, or the grey image."""
    grey = luminance(images)
    towards = torch.addcmul(grey.mean((2, 3), keepdim=True) * of_mean, grey, of_grey)
    return torch.addcmul(towards, images, own).clamp_(0, 1)


def _shift_hue(images: Tensor, shift: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    # The hue in sixths of a turn. Its formula depends on which channel is the largest.
    sector = torch.where(value == green, (blue - red).add_(chroma, alpha=2), (red - green).add_(chroma, alpha=4))
    sector = torch.where(value == red, green - blue, sector)
    sector = (sector / chroma.clamp_min(1e-8)).add_(shift, alpha=6)
    distance = torch.cat([sector + 5, sector + 3, sector + 1], 1).remainder_(6)
    return torch.addcmul(value, chroma, torch.minimum(distance, 4 - distance).clamp_(0, 1), value=-1)


def _blur(images: Tensor, kernels: Tensor) -> Tensor:
    """Blur each image with its own row of `kernels`, as two grouped convolutions over all planes."""
    count, channels, height, width = images.shape
    weight = kernels[:, None].expand(-1, channels, -1).reshape(count * channels, 1, 1, -1)
    planes = F.pad(images.reshape(1, -1, height, width), (kernels.shape[1] // 2,) * 4, mode="replicate")
    planes = F.conv2d(planes, weight, groups=count * channels)
    planes = F.conv2d(planes, weight.transpose(2, 3), groups=count * channels)
    return planes.view(images.shape)


def _coloured(images: Tensor, table: Tensor, wanted: _Wanted) -> Tensor:
    *weights, hue, grey, solarise = table[:, :_SINGLE_VALUES, None, None].split(1, 1)
    images = images.clamp(0, 1)
    for number, place in enumerate(_BLEND_PLACES):
        if place == 1 and wanted.hue and images.shape[1] == 3:
            images = _shift_hue(images, hue)
        if wanted.blends[number]:
            images = _blend(images, *weights[3 * number : 3 * number + 3])
    if wanted.grey:
        images = torch.where(grey > 0, luminance(images), images)
    if wanted.blur:
        images = _blur(images, table[:, _SINGLE_VALUES:])
    if wanted.solarise:
        images = torch.where(solarise > 0, torch.minimum(images, 1 - images), images)
    return images


@functools.cache
def _compiled() -> Callable[[Tensor, Tensor, _Wanted], Tensor]:
    return torch.compile(_coloured, dynamic=False)


def _blend_weights(draws: NDArray[np.float64], place: int) -> NDArray[np.float64]:
    """Return `_blend`'s weights for the change at this place from the hue. An image without one stays as it is."""
    rows = np.arange(len(draws))
    order = np.array(ORDERS)[draws[:, ORDER].astype(int)]
    at = np.argmax(order == HUE, 1) + place
    inside = (at >= 0) & (at < 4)
    change = np.where(inside, order[rows, at.clip(0, 3)], BRIGHTNESS)
    factor = np.where(inside, draws[rows, change], 1.0)
    return np.stack([factor, (1 - factor) * (change == SATURATION), (1 - factor) * (change == CONTRAST)], 1)


def _kernels(sigma: NDArray[np.float64], radius: int) -> NDArray[np.float64]:
    kernels = np.exp(-0.5 * (np.arange(-radius, radius + 1) / np.maximum(sigma, 1e-3)[:, None]) ** 2)
    return kernels / kernels.sum(1, keepdims=True)


def colour_batch(images: Tensor, draws: NDArray[np.float64], largest_sigma: float, compiled: bool = False) -> Tensor:
    """Apply (N, 8) colour draws, which are on the host, to (N, C, H, W) images from 0 to 1."""
    blends = [_blend_weights(draws, place) for place in _BLEND_PLACES]
    columns = [*blends, draws[:, [HUE, GREY, SOLARISE]], _kernels(draws[:, SIGMA], blur_radius(largest_sigma))]
    table = sent(torch.as_tensor(np.hstack(columns), dtype=images.dtype), images.device)
    if compiled:  # It always does the same work, whatever was drawn.
        return _compiled()(images, table, _Wanted())
    is_drawn = (bool(draws[:, change].any()) for change in (HUE, GREY, SIGMA, SOLARISE))
    return _coloured(images, table, _Wanted(tuple(bool((blend[:, 0] != 1).any()) for blend in blends), *is_drawn))
