"""Choosing how large a detector sees its images, from the sizes of the objects."""

import math
from collections.abc import Sequence

import numpy as np

from tutee.data.boxes.boxes import areas
from tutee.data.windows import PaddedWindows
from tutee.features.backbone import Backbone
from tutee.features.input_size import has_fixed_input, nearest_size, size_step
from tutee.tasks.boxes.truth import Annotated

USUAL_PIXELS = 336 * 448
"""The input of a whole image, unless its objects are too small for that."""
_MOST_PIXELS = 560 * 560
_WINDOW_SIDE = 448
_MOST_ZOOM = 2.0
_SMALL_OBJECT = 20  # The side, in the input's pixels, that all but the smallest twentieth of the objects are to have.
_MOST_OVERLAP = 0.5


def whole_image_input(backbone: Backbone, typical: tuple[float, float], pixels: float) -> tuple[int, int]:
    """Return an input of the images' shape with about so many pixels, in whole rows of features."""
    architecture = backbone.weights.architecture
    if has_fixed_input(architecture, backbone.size):
        return backbone.size
    step = size_step(architecture)
    zoom = min(_MOST_ZOOM, math.sqrt(pixels / math.prod(typical)))
    height, width = (max(2, round(side * zoom / step)) * step for side in typical)
    return nearest_size(architecture, (height, width))


def choose_windows(backbone: Backbone, annotated: Sequence[Annotated], size_was_asked: bool) -> PaddedWindows:
    """Show each image whole where its small objects allow that, and otherwise in windows at one scale."""
    if size_was_asked:
        return PaddedWindows(size=backbone.size)
    typical = tuple(np.median([image.size for image in annotated], axis=0))
    shares = np.concatenate([areas(image.boxes.corners) / math.prod(image.size) for image in annotated])
    needed = min(_SMALL_OBJECT**2 / np.quantile(shares, 0.05), _MOST_ZOOM**2 * math.prod(typical))
    if needed <= _MOST_PIXELS:
        return PaddedWindows(size=whole_image_input(backbone, typical, max(needed, USUAL_PIXELS)))

    size = whole_image_input(backbone, (_WINDOW_SIDE, _WINDOW_SIDE), _WINDOW_SIDE**2)
    sides = np.concatenate([image.boxes.corners[:, 2:] - image.boxes.corners[:, :2] for image in annotated])
    large = np.quantile(sides.max(1), 0.99)
    # A window must hold the whole of any object whose centre is its own.
    span = max(min(size) * math.sqrt(math.prod(typical) / needed), large / _MOST_OVERLAP)
    if span >= max(typical):
        return PaddedWindows(size=whole_image_input(backbone, typical, _MOST_PIXELS))
    height, width = (round(side * span / min(size)) for side in size)
    return PaddedWindows(size=size, span=(height, width), overlap=round(max(0.1, large / span), 2))
