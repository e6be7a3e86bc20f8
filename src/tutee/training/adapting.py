"""What `tutee adapt` chooses from the data and the budget: the input size, the batch and the augmentation."""

import numpy as np
import torch

from tutee.config import defaults
from tutee.config.tables import Table
from tutee.data.survey import Survey
from tutee.evaluation.cost import cost_of
from tutee.evaluation.feature_cache import CachedFeatures
from tutee.evaluation.knn import leave_one_out
from tutee.evaluation.labelled import match_classes
from tutee.model_io.pretrained import SMALLEST_FAIR_SIDE, Pretrained
from tutee.nets.backbones.blocks import block_count
from tutee.training.inputs import OpenedInputs
from tutee.training.resolve import ResolvedRun

Size = tuple[int, int]

_ENOUGH_IMAGES = 40_000  # A larger size pays only once the budget trains on this many images at it.
_LARGEST_SIDE = 224
_TRIED_IMAGES, _CLEARLY_BETTER = 400, 0.06
_MARKED = 0.2  # In deviations of one image's figure.


def _smallest_side(init: Pretrained, survey: Survey) -> int:
    """The images' own size, as far as 112 pixels. A ViT gets at least four patches a side."""
    step, own = init.size_step, min(max(survey.typical_size), SMALLEST_FAIR_SIDE)
    side = max(own // step, 4 if step < 32 else 2) * step
    return min(side, *init.preprocessing.size)


def images_afforded(init: Pretrained, size: Size, gflop: float) -> float:
    """How many images the budget trains on, with two views of each."""
    forward, blocks = cost_of(init.architecture, size, init.channels).gflop, block_count(init.architecture.meta_model)
    trained = defaults.trained_blocks(blocks, gflop / (3 * forward))
    return gflop / (2 * forward * (1 + 2 * (1 if trained == "all" else trained / blocks)))


def choose_size(init: Pretrained, survey: Survey, gflop: float | None) -> Size:
    side, largest = _smallest_side(init, survey), min(_LARGEST_SIDE, *init.preprocessing.size)
    while gflop and (more := side + init.size_step) <= largest:
        if images_afforded(init, init.rounded((more, more)), gflop) < _ENOUGH_IMAGES:
            break
        side = more
    return init.rounded((side, side))


def fair_size_is_clearly_better(resolved: ResolvedRun, fair: Size, device: torch.device, gflop: float) -> bool:
    """Whether the start classifies a few training images so much better at `fair` that training cannot catch up."""
    inputs, init = resolved.inputs, resolved.inputs.init
    if init is None or (labelled := match_classes(inputs.train, None)) is None:
        return False
    affordable = int(0.04 * gflop / cost_of(init.architecture, fair, init.channels).gflop)
    if len(numbers := labelled.bank[: min(_TRIED_IMAGES, affordable)]) < 100:
        return False
    accuracies = []
    for size in (resolved.settings.views.size, fair):
        cached = CachedFeatures(init, init.preprocessing_for(resolved.settings.data, size), device)
        read, features = cached.of(inputs.train, numbers, 0, lambda _: None)
        labels, groups = (torch.from_numpy(x[read]) for x in (labelled.labels[0], inputs.train.groups()))
        accuracies.append(leave_one_out(features.float(), labels, groups)[0])
    return accuracies[1] - accuracies[0] > _CLEARLY_BETTER


def choose_batch_size(inputs: OpenedInputs, images_seen: float | None) -> int:
    """Large enough for a contrastive loss, and small enough to leave some hundreds of steps."""
    wanted = 64 if images_seen is None else 32 if images_seen < 12_000 else 64 if images_seen < 250_000 else 256
    return min(wanted, max(2, len(inputs.train) // 2), len(inputs.train))


def _marked(figures: np.ndarray) -> bool:
    """Whether some column's mean differs from zero, by more than chance and by enough to matter."""
    effect = np.abs(figures.mean(0)) / (figures.std(0) + 1e-9)
    return bool((effect > max(_MARKED, 3 / np.sqrt(len(figures)))).any())


def choose_augmentation(survey: Survey) -> Table:
    """Images are turned unless their tops differ from their bottoms, or their rows from their columns.

    Colour often has meaning in such data, so it changes only mildly.
    """
    figures = []
    for thumbnail in survey.thumbnails.values():
        grey = np.nan_to_num(thumbnail.astype(np.float32), posinf=0, neginf=0).astype(np.float64).mean(2)
        if min(grey.shape) < 4:
            continue
        grey = (grey - grey.mean()) / (grey.std() + 1e-9)
        down, across, half = np.abs(np.diff(grey, axis=0)), np.abs(np.diff(grey, axis=1)), len(grey) // 2
        grain = np.log((down.mean() + 1e-3) / (across.mean() + 1e-3))
        figures.append([grain, *(x[:half].mean() - x[-half:].mean() for x in (grey, across, down))])
    turned = bool(figures) and not _marked(np.array(figures))
    colour = {
        "brightness": 0.2,
        "contrast": 0.2,
        "saturation": 0.1,
        "hue": 0.0,
        "grey": 0.0,
        "blur": 0.0,
        "solarise": 0.0,
    }
    return {"area": (0.3, 1.0), "vertical_flip": 0.5 if turned else 0.0, "quarter_turns": turned} | colour
