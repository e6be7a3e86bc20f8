"""What `tutee adapt` chooses from the data and the budget: the input size, the batch and the augmentation."""

import numpy as np

from tutee.config.tables import Table
from tutee.data.survey import Survey
from tutee.features.input_size import BEST, CHEAPEST, FAIR, has_fixed_input, input_size, nearest_size, size_step
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.adaptor import Size
from tutee.training.allowance import images_afforded

_ENOUGH_IMAGES = 25_000  # A larger size pays only once the budget trains on this many images at it.

_GUARD_IMAGES = 400
_LEAST_GUARD_IMAGES = 100
_GUARD_SHARE = 0.15  # The most of a budget that its first pass takes.

_MARKED = 0.2  # In deviations of one image's figure.
# Colour often has meaning in data that a model is adapted to, so it changes only mildly.
_MILD_COLOUR = {
    "brightness": 0.2,
    "contrast": 0.2,
    "saturation": 0.1,
    "hue": 0.0,
    "grey": 0.0,
    "blur": 0.0,
    "solarise": 0.0,
}


def exported_size(init: Pretrained, survey: Survey) -> Size:
    """Return the input size of the result. Shrinking the input harms a model, so it keeps the start's best."""
    return input_size(init.architecture, init.preprocessing.size, max(survey.typical_size), BEST)


def training_size(init: Pretrained, survey: Survey, gflop: float | None) -> Size:
    """Return the largest views at which `gflop` still trains on enough images; without a budget, the smallest.

    What the last blocks learn from small views carries over to the exported size. Enlarging the images beyond
    their fair size adds nothing to learn from.
    """
    largest = exported_size(init, survey)
    if has_fixed_input(init.architecture, largest):
        return largest
    size = input_size(init.architecture, init.preprocessing.size, max(survey.typical_size), CHEAPEST)
    if not gflop:
        return size
    step = size_step(init.architecture)
    useful = input_size(init.architecture, init.preprocessing.size, max(survey.typical_size), FAIR)
    for side in range(min(size) + step, min(useful) + 1, step):
        larger = nearest_size(init.architecture, (side, side))
        if images_afforded(init, larger, gflop) < _ENOUGH_IMAGES:
            break
        size = larger
    return size


def guard_images(image_gflop: float, gflop: float | None) -> int:
    """Return how many images the guard looks at, where a forward pass costs `image_gflop` of a budget of `gflop`."""
    if gflop is None:
        return _GUARD_IMAGES
    return min(_GUARD_IMAGES, max(_LEAST_GUARD_IMAGES, int(_GUARD_SHARE * gflop / image_gflop)))


def choose_batch_size(images: int, images_seen: float | None) -> int:
    """Return a batch that is large enough for a contrastive loss, and small enough to leave some hundreds of steps."""
    if images_seen is None:
        wanted = 64
    elif images_seen < 12_000:
        wanted = 32
    elif images_seen < 250_000:
        wanted = 64
    else:
        wanted = 256
    return min(wanted, max(2, images // 2), images)


def choose_augmentation(survey: Survey) -> Table:
    """Return `views` settings with mild colour changes, and with turns if the images have no upright direction."""
    turns = _have_no_upright(survey)
    return {"area": (0.3, 1.0), "vertical_flip": 0.5 if turns else 0.0, "quarter_turns": turns} | _MILD_COLOUR


def _have_no_upright(survey: Survey) -> bool:
    """Whether no asymmetry is shared by the images, beyond chance and by enough to matter."""
    thumbnails = [thumbnail for thumbnail in survey.thumbnails.values() if min(thumbnail.shape[:2]) >= 4]
    if not thumbnails:
        return False
    asymmetries = np.array([_asymmetries(thumbnail) for thumbnail in thumbnails])
    effects = np.abs(asymmetries.mean(0)) / (asymmetries.std(0) + 1e-9)
    threshold = max(_MARKED, 3 / np.sqrt(len(asymmetries)))
    return not (effects > threshold).any()


def _asymmetries(thumbnail: np.ndarray) -> list[float]:
    """Return how an image's rows differ from its columns, and its top from its bottom in brightness and in detail."""
    grey = np.nan_to_num(thumbnail.astype(np.float32), posinf=0, neginf=0).astype(np.float64).mean(2)
    grey = (grey - grey.mean()) / (grey.std() + 1e-9)
    vertical_detail = np.abs(np.diff(grey, axis=0))
    horizontal_detail = np.abs(np.diff(grey, axis=1))
    grain = np.log((vertical_detail.mean() + 1e-3) / (horizontal_detail.mean() + 1e-3))

    half = len(grey) // 2
    planes = (grey, horizontal_detail, vertical_detail)
    return [grain, *(plane[:half].mean() - plane[-half:].mean() for plane in planes)]
