"""The plain twin of the fast views: one image at a time, in floating point, with torchvision's own operations."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as T

from tutee.data.augment.draws import (
    BRIGHTNESS,
    CONTRAST,
    GREY,
    HUE,
    ORDER,
    ORDERS,
    SATURATION,
    SIGMA,
    SOLARISE,
    Geometry,
    blur_radius,
)
from tutee.data.augment.render_device import luminance


def render(image: Tensor, geometry: Geometry, draw: Sequence[float]) -> Tensor:
    """Return one (C, h, w) view of a (C, H, W) image from 0 to 1."""
    view = T.resized_crop(image, *geometry[:4], list(geometry.size), InterpolationMode.BICUBIC, antialias=True)
    view = torch.rot90(view.clamp(0, 1), geometry.turns, (1, 2))
    if geometry.flip:
        view = T.horizontal_flip(view)
    if geometry.vertical_flip:
        view = T.vertical_flip(view)
    for change in ORDERS[int(draw[ORDER])]:
        view = _changed(view, change, draw[change]).clamp(0, 1)
    if draw[GREY]:
        view = luminance(view).expand_as(view)
    if draw[SIGMA]:
        view = _blurred(view, draw[SIGMA])
    if draw[SOLARISE]:
        view = T.solarize(view, 0.5)
    return view


def _changed(view: Tensor, change: int, amount: float) -> Tensor:
    # The blends are written out because torchvision's versions take one or three channels only.
    if change == BRIGHTNESS:
        return amount * view
    if change == CONTRAST:
        return amount * view + (1 - amount) * luminance(view).mean()
    if change == SATURATION:
        return amount * view + (1 - amount) * luminance(view)
    if change == HUE and amount and len(view) == 3:
        return T.adjust_hue(view.float(), amount).to(view.dtype)
    return view


def _blurred(view: Tensor, sigma: float) -> Tensor:
    radius = blur_radius(sigma)
    padded = T.pad(view, [radius], padding_mode="edge")
    blurred = T.gaussian_blur(padded, [2 * radius + 1] * 2, [sigma] * 2)
    return blurred[:, radius:-radius, radius:-radius]
