"""The one rule for the size at which a trained model sees images, and its bounds for each purpose."""

import math
from collections.abc import Callable
from typing import NamedTuple

from tutee.config.defaults import round_size
from tutee.nets.backbones.adaptor import Size
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import adaptor_for

SMALLEST_FAIR_SIDE = 112  # Public models see little in fewer pixels.
LARGEST_SIDE = 224
_ANY = 2**16


class SizeBounds(NamedTuple):
    """The limits within which the input's side follows that of the images. A step is a patch, or a network's stride."""

    min_side: int = 1
    max_side: int = LARGEST_SIDE
    min_steps: int = 1
    max_steps: int = LARGEST_SIDE
    rounding: Callable[[float], int] = math.ceil
    """From a side in steps to a whole number of them."""
    within_own: bool = True
    """Whether the size that the model was trained at is a limit too."""


FAIR = SizeBounds(min_side=SMALLEST_FAIR_SIDE)
"""Loses nothing of the images, and is not too small for the model. Models are compared at this size."""
BEST = SizeBounds(min_side=LARGEST_SIDE, max_side=_ANY, max_steps=_ANY)
"""Public models do best at about the size that they were made for, even on far smaller images."""
CHEAPEST = SizeBounds(max_side=SMALLEST_FAIR_SIDE, min_steps=4, rounding=math.floor)
"""The least at which training is worth while."""
DENSE_PROBE = SizeBounds(min_steps=2, max_steps=16, within_own=False)
"""Whatever size a model was trained at, a dense head would show it more, so all are probed at about the same."""

_COARSE_STEP = 32
_MIN_COARSE_STEPS = 2


def size_step(architecture: Architecture) -> int:
    """Return the pixels that one more row of features takes."""
    model = architecture.meta_model
    return adaptor_for(model).size_step(model)


def nearest_size(architecture: Architecture, size: tuple[float, float]) -> Size:
    """Return the nearest size that the model takes."""
    model = architecture.meta_model
    return round_size(size, adaptor_for(model).multiple(model))


def input_size(
    architecture: Architecture, own: Size, image_side: int, bounds: SizeBounds = FAIR, asked: Size | None = None
) -> Size:
    """Return the size at which a model sees images whose longer side is `image_side`.

    Args:
        own: The size that the model was trained at.
        asked: A size that the user or a time budget chose. It wins, as nearly as the model can take it.
    """
    if asked:
        return nearest_size(architecture, asked)

    step = size_step(architecture)
    min_steps = bounds.min_steps
    if step >= _COARSE_STEP:  # A convolutional network sees detail within its stride, which a patch hides.
        min_steps = min(min_steps, _MIN_COARSE_STEPS)
    side = min(max(image_side, bounds.min_side), bounds.max_side)
    steps = min(max(bounds.rounding(side / step), min_steps), bounds.max_steps)

    if bounds.within_own and steps * step >= min(own):
        return own
    if not bounds.within_own and has_fixed_input(architecture, own):
        return own
    return nearest_size(architecture, (steps * step, steps * step))


def has_fixed_input(architecture: Architecture, own: Size) -> bool:
    model = architecture.meta_model
    return adaptor_for(model).size_args(model, own).keys() == {"img_size"}
