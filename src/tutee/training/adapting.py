"""What `tutee adapt` chooses from the data and the budget: the input size, the batch and the augmentation."""

import math

import numpy as np
import torch

from tutee.config.settings import Data
from tutee.config.tables import Table
from tutee.data.survey import Survey
from tutee.evaluation.cost import cost_of
from tutee.evaluation.feature_cache import CachedFeatures
from tutee.evaluation.knn import leave_one_out
from tutee.evaluation.labelled import match_classes
from tutee.model_io.pretrained import SMALLEST_FAIR_SIDE, Pretrained
from tutee.training.allowance import images_afforded
from tutee.training.given import Size
from tutee.training.inputs import OpenedInputs

_ENOUGH_IMAGES = 40_000  # A larger size pays only once the budget trains on this many images at it.
_LARGEST_SIDE = 224

_TRIAL_SHARE = 0.04  # Of the budget, for trying the start at its fair size.
_LEAST_TRIED = 100
_MOST_TRIED = 400
_CLEARLY_BETTER = 0.06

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


def choose_size(init: Pretrained, survey: Survey, gflop: float | None) -> Size:
    """Return the largest input at which `gflop` still trains on enough images; without a budget, the smallest."""
    side = _smallest_side(init, survey)
    if gflop:
        largest = min(_LARGEST_SIDE, *init.preprocessing.size)
        for larger in range(side + init.size_step, largest + 1, init.size_step):
            if images_afforded(init, init.rounded((larger, larger)), gflop) < _ENOUGH_IMAGES:
                break
            side = larger
    return init.rounded((side, side))


def _smallest_side(init: Pretrained, survey: Survey) -> int:
    """Return the images' own size, as far as 112 pixels. A ViT gets at least four patches a side."""
    step = init.size_step
    own_side = min(max(survey.typical_size), SMALLEST_FAIR_SIDE)
    least_steps = 4 if step < 32 else 2
    side = max(own_side // step, least_steps) * step
    return min(side, *init.preprocessing.size)


def fair_size_if_better(inputs: OpenedInputs, data: Data, size: Size, device: torch.device, gflop: float) -> Size:
    """Return `size`, unless the start classifies so much better at its fair size that training could not catch up."""
    init = inputs.init
    assert init
    fair = init.fair_size(max(inputs.survey.typical_size))
    if math.prod(fair) <= math.prod(size):
        return size
    labelled = match_classes(inputs.train, None)
    if labelled is None:
        return size
    affordable = int(_TRIAL_SHARE * gflop / cost_of(init.architecture, fair, init.channels).gflop)
    numbers = labelled.bank[: min(_MOST_TRIED, affordable)]
    if len(numbers) < _LEAST_TRIED:
        return size

    def accuracy_at(tried: Size) -> float:
        cached = CachedFeatures(init, init.preprocessing_for(data, tried), device)
        read, features = cached.of(inputs.train, numbers, 0, lambda _: None)
        labels = torch.from_numpy(labelled.labels[0][read])
        groups = torch.from_numpy(inputs.train.groups()[read])
        return leave_one_out(features.float(), labels, groups)[0]

    own_accuracy = accuracy_at(size)
    return fair if accuracy_at(fair) - own_accuracy > _CLEARLY_BETTER else size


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
