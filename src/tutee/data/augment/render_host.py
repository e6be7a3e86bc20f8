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
    SIGMA,
    SOLARISE,
    Geometry,
    blur_radius,
)
from tutee.data.images.picture import Pixels

_TO_GREY = np.tile(np.array(LUMA, np.float32), (3, 1))
_IDENTITY = np.eye(3, dtype=np.float32)
_BEFORE_HUE = [order[: order.index(HUE)] for order in ORDERS]
_AFTER_HUE = [order[order.index(HUE) + 1 :] for order in ORDERS]
_CACHED_BYTES = 2**18  # So many bytes of views go through the colour changes together, and stay in the CPU's cache.
_FINE_ENOUGH = 4  # With this many pixels for each of a view's, rounding its box moves it by an eighth of one at most.


def resize_antialiased(pixels: Pixels, size: tuple[int, int]) -> Pixels:
    """Resize with Pillow's bicubic filter, for any type and number of channels."""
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
    """Cut the crop's box out of an image that was decoded at 1 / `factor` of its size."""
    top, left, height, width = (side / factor for side in geometry[:4])
    if min(height / geometry.size[0], width / geometry.size[1]) >= _FINE_ENOUGH or factor == 1:
        return pixels[round(top) : round(top + height), round(left) : round(left + width)]
    # The box starts between pixels, and rounding it would move the view by up to half of one of its own.
    rows = max(1, round(height))
    columns = max(1, round(width))
    down = height / rows
    across = width / columns
    source = np.array([[across, 0, left + (across - 1) / 2], [0, down, top + (down - 1) / 2]])
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    box = cv2.warpAffine(pixels, source, (columns, rows), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return box.reshape(rows, columns, -1)


def crop(pixels: Pixels, full_size: tuple[int, int], geometry: Geometry) -> Pixels:
    """Apply one view's geometry to an image, which may have been decoded at less than its `full_size`."""
    factor = round(full_size[0] / pixels.shape[0])
    view = _resize(_box(pixels, factor, geometry), geometry.size)
    if geometry.turns:
        view = np.ascontiguousarray(np.rot90(view, geometry.turns))
    if geometry.flip:
        view = _mirrored(view)
    if geometry.vertical_flip:
        view = view[::-1].copy()
    return view


def _mirrored(view: Pixels) -> Pixels:
    if view.shape[2] > 4:
        return view[:, ::-1]
    return cv2.flip(view, 1).reshape(view.shape)  # This is quicker than copying a reversed array.


def _mean_grey(view: Pixels) -> float:
    red, green, blue, _ = cv2.mean(view)
    if view.ndim == 2:
        return red
    return LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue


def _jitter(view: Pixels, draw: Sequence[float], changes: Sequence[int]) -> None:
    """Apply these changes of brightness, contrast and saturation in place to an (H, W) or (H, W, 3) view."""
    for change in changes:
        amount = draw[change]
        if amount == 1:
            continue
        if change == BRIGHTNESS:
            cv2.convertScaleAbs(view, view, amount)
        elif change == CONTRAST:
            cv2.addWeighted(view, amount, view, 0, (1 - amount) * _mean_grey(view), dst=view)
        elif view.ndim == 3:  # A grey view has no saturation.
            view[:] = cv2.transform(view, _TO_GREY + amount * (_IDENTITY - _TO_GREY))


def _turn_hues(views: Pixels, amounts: np.ndarray) -> None:
    """Turn each view's hue in place. They go as one tall image, since a small conversion spends its time starting."""
    rows = np.flatnonzero(amounts)
    if not len(rows):
        return
    _, height, width, _ = views.shape
    changing = views if len(rows) == len(views) else views[rows]
    tall = changing.reshape(-1, width, 3)
    hsv = cv2.cvtColor(tall, cv2.COLOR_RGB2HSV_FULL)
    turns = np.zeros((len(rows), 1, width, 3), np.uint8)
    turns[..., 0] = (np.round(amounts[rows] * 256) % 256)[:, None, None]
    by_view = hsv.reshape(-1, height, width, 3)
    by_view += turns  # This wraps round, as hue does.
    views[rows] = cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB_FULL, dst=tall).reshape(by_view.shape)


def _finish(view: Pixels, draw: Sequence[float]) -> None:
    """Make a view grey, blur it and solarise it in place, as far as its draw says."""
    # A grey view needs its blur on one channel only.
    plane = cv2.cvtColor(view, cv2.COLOR_RGB2GRAY) if draw[GREY] and view.ndim == 3 else view
    sigma = draw[SIGMA]
    if sigma:
        kernel = cv2.getGaussianKernel(2 * blur_radius(sigma) + 1, sigma, cv2.CV_32F)
        # GaussianBlur's fixed-point code takes two or three times as long.
        plane[:] = cv2.sepFilter2D(plane, -1, kernel, kernel, borderType=cv2.BORDER_REPLICATE)
    if draw[SOLARISE]:
        np.minimum(plane, 255 - plane, out=plane)
    if plane is not view:
        cv2.cvtColor(plane, cv2.COLOR_GRAY2RGB, dst=view)


def colour(views: Pixels, draws: np.ndarray) -> None:
    """Apply (N, 8) colour draws in place to contiguous (N, H, W, C) uint8 views with one or three channels."""
    count = max(1, _CACHED_BYTES // views[0].nbytes)
    for start in range(0, len(views), count):
        _colour_some(views[start : start + count], draws[start : start + count])


def _colour_some(views: Pixels, draws: np.ndarray) -> None:
    is_rgb = views.shape[3] == 3
    pairs = list(zip(views if is_rgb else views[..., 0], draws.tolist(), strict=True))
    for view, draw in pairs:
        _jitter(view, draw, _BEFORE_HUE[int(draw[ORDER])])
    if is_rgb:
        _turn_hues(views, draws[:, HUE])
    for view, draw in pairs:
        _jitter(view, draw, _AFTER_HUE[int(draw[ORDER])])
        _finish(view, draw)
