"""The fast views on the host: cropped, resized and coloured in uint8."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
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
    Geometry,
    blur_radius,
)
from tutee.data.images.picture import Pixels

_TO_GREY = np.tile(np.array(LUMA, np.float32), (3, 1))
_IDENTITY = np.eye(3, dtype=np.float32)
_FINE_ENOUGH = 4  # With this many pixels for each of a view's, rounding its box moves it by an eighth of one at most.


def resize_antialiased(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Pillow's bicubic filter, for any type and number of channels."""
    # Contiguous channels-last is the layout that torch's vectorised uint8 kernel takes.
    image = torch.from_numpy(np.ascontiguousarray(pixels)).unsqueeze(0).permute(0, 3, 1, 2)
    resized = F.interpolate(image, size, mode="bicubic", antialias=True)
    return np.ascontiguousarray(resized.numpy()[0].transpose(1, 2, 0))


def _resize(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    height, width, channels = pixels.shape
    if height <= size[0] and width <= size[1] and channels <= 4:  # Nothing can alias, and OpenCV is quicker.
        return cv2.resize(pixels, size[::-1], interpolation=cv2.INTER_CUBIC).reshape(*size, channels)
    return resize_antialiased(pixels, size)


def _box(pixels: Pixels, factor: int, geometry: Geometry) -> Pixels:
    """The crop's box in an image that was decoded at 1 / `factor` of its size."""
    top, left, height, width = (side / factor for side in geometry[:4])
    if min(height / geometry.size[0], width / geometry.size[1]) >= _FINE_ENOUGH or factor == 1:
        return pixels[round(top) : round(top + height), round(left) : round(left + width)]
    # The box starts between pixels, and rounding it would move the view by up to half of one of its own.
    rows, columns = max(1, round(height)), max(1, round(width))
    down, across = height / rows, width / columns
    source = np.array([[across, 0, left + (across - 1) / 2], [0, down, top + (down - 1) / 2]])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    box = cv2.warpAffine(pixels, source, (columns, rows), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return box.reshape(rows, columns, -1)


def crop(pixels: Pixels, full_size: tuple[int, int], geometry: Geometry) -> Pixels:
    """One view's geometry, from an image that may have been decoded at reduced scale."""
    view = _resize(_box(pixels, round(full_size[0] / pixels.shape[0]), geometry), geometry.size)
    if geometry.turns:
        view = np.ascontiguousarray(np.rot90(view, geometry.turns))
    if geometry.flip:
        view = cv2.flip(view, 1).reshape(view.shape) if view.shape[2] <= 4 else view[:, ::-1]
    if geometry.vertical_flip:
        view = view[::-1].copy()
    return view


def _blend(view: Pixels, factor: float, towards: float) -> None:
    cv2.addWeighted(view, factor, view, 0, (1 - factor) * towards, dst=view)


def colour(view: Pixels, draw: Sequence[float]) -> None:
    """Apply a colour draw in place to a contiguous uint8 view with one or three channels."""
    rgb = view.shape[2] == 3
    view = view if rgb else view[..., 0]
    for change in ORDERS[int(draw[ORDER])]:
        amount = draw[change]
        if amount == (0 if change == HUE else 1):
            continue
        if change == BRIGHTNESS:
            cv2.convertScaleAbs(view, view, amount)
        elif change == CONTRAST:
            red, green, blue, _ = cv2.mean(view)
            _blend(view, amount, LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue if rgb else red)
        elif change == SATURATION and rgb:
            view[:] = cv2.transform(view, _TO_GREY + amount * (_IDENTITY - _TO_GREY))
        elif change == HUE and rgb:
            hsv = cv2.cvtColor(view, cv2.COLOR_RGB2HSV_FULL)
            turn = np.frombuffer(bytes((round(amount * 256) % 256, 0, 0)) * hsv.shape[1], np.uint8)
            hsv += turn.reshape(-1, 3)  # Wraps round, as hue does.
            cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, dst=view)
    # A grey view needs its blur on one channel only.
    plane = cv2.cvtColor(view, cv2.COLOR_RGB2GRAY) if draw[GREY] and rgb else view
    if sigma := draw[SIGMA]:
        kernel = cv2.getGaussianKernel(2 * blur_radius(sigma) + 1, sigma, cv2.CV_32F)
        # GaussianBlur's fixed-point code takes two or three times as long.
        plane[:] = cv2.sepFilter2D(plane, -1, kernel, kernel, borderType=cv2.BORDER_REPLICATE)
    if draw[SOLARISE]:
        np.minimum(plane, 255 - plane, out=plane)
    if plane is not view:
        cv2.cvtColor(plane, cv2.COLOR_GRAY2RGB, dst=view)
