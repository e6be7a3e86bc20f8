"""The fast colour work on a device: a whole batch at once, in fixed shapes, each image with its own draw."""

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


def luminance(images: Tensor) -> Tensor:
    """(..., C, H, W) to (..., 1, H, W): luma for RGB, and the mean of any other bands."""
    if images.shape[-3] != 3:
        return images.mean(-3, keepdim=True)
    red, green, blue = images.split(1, -3)
    return (red * LUMA[0]).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def _column(values: NDArray[np.generic], like: Tensor) -> Tensor:
    """Return one value for each image as (N, 1, 1, 1), in the type and on the device of `like`."""
    return sent(torch.as_tensor(values, dtype=like.dtype), like.device).view(-1, 1, 1, 1)


def _blend(images: Tensor, change: NDArray[np.int64], factor: NDArray[np.float64]) -> Tensor:
    """Brightness, contrast and saturation are one blend: with black, the mean grey, or the grey image."""
    grey = luminance(images)
    towards = grey * _column((1 - factor) * (change == SATURATION), images)
    towards += grey.mean((2, 3), keepdim=True) * _column((1 - factor) * (change == CONTRAST), images)
    return (images * _column(factor, images)).add_(towards).clamp_(0, 1)


def _shift_hue(images: Tensor, shift: Tensor) -> Tensor:
    red, green, blue = images.split(1, 1)
    value = images.amax(1, keepdim=True)
    chroma = value - images.amin(1, keepdim=True)
    # The hue in sixths of a turn. Its formula depends on which channel is the largest.
    sector = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    sector = torch.where(value == red, green - blue, sector)
    sector = sector / chroma.clamp_min(1e-8) + 6 * shift
    distance = torch.cat([sector + 5, sector + 3, sector + 1], 1).remainder_(6)
    return value - chroma * torch.minimum(distance, 4 - distance).clamp_(0, 1)


def _blur(images: Tensor, sigma: NDArray[np.float64], radius: int) -> Tensor:
    """Blur each image with its own sigma, as two grouped convolutions over all planes."""
    count, channels, height, width = images.shape
    offsets = np.arange(-radius, radius + 1)
    kernels = np.exp(-0.5 * (offsets / np.maximum(sigma, 1e-3)[:, None]) ** 2)
    kernels = np.repeat(kernels / kernels.sum(1, keepdims=True), channels, 0)
    weight = _column(kernels, images).view(count * channels, 1, 1, -1)
    planes = F.pad(images.reshape(1, -1, height, width), (radius,) * 4, mode="replicate")
    planes = F.conv2d(planes, weight, groups=len(weight))
    planes = F.conv2d(planes, weight.transpose(2, 3), groups=len(weight))
    return planes.view(images.shape)


def _blend_at(images: Tensor, draws: NDArray[np.float64], order: NDArray[np.int64], place: NDArray[np.intp]) -> Tensor:
    """Apply the change at `place` in each image's order. An image whose place is outside its order stays as it is."""
    rows = np.arange(len(draws))
    inside = (place >= 0) & (place < 4)
    change = np.where(inside, order[rows, place.clip(0, 3)], BRIGHTNESS)
    factor = np.where(inside, draws[rows, change], 1.0)
    if (factor == 1).all():
        return images
    return _blend(images, change, factor)


def _jitter(images: Tensor, draws: NDArray[np.float64]) -> Tensor:
    """Change brightness, contrast, saturation and hue, in each image's own order."""
    order = np.array(ORDERS)[draws[:, ORDER].astype(int)]
    hue_at = np.argmax(order == HUE, 1)
    # Hue is the costly change, so all images take it at once: up to three blends before it, and up to three after.
    for offset in (-3, -2, -1):
        images = _blend_at(images, draws, order, hue_at + offset)
    if images.shape[1] == 3 and draws[:, HUE].any():
        images = _shift_hue(images, _column(draws[:, HUE], images))
    for offset in (1, 2, 3):
        images = _blend_at(images, draws, order, hue_at + offset)
    return images


def colour_batch(images: Tensor, draws: NDArray[np.float64], largest_sigma: float) -> Tensor:
    """Apply (N, 8) colour draws, which stay on the host, to (N, C, H, W) images from 0 to 1."""
    images = _jitter(images, draws)
    if draws[:, GREY].any():
        images = torch.where(_column(draws[:, GREY], images) > 0, luminance(images), images)
    if draws[:, SIGMA].any():
        images = _blur(images, draws[:, SIGMA], blur_radius(largest_sigma))
    if draws[:, SOLARISE].any():
        images = torch.where(_column(draws[:, SOLARISE], images) > 0, torch.minimum(images, 1 - images), images)
    return images
