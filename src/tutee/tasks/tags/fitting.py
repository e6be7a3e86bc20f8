"""A logistic model for each name, on a frozen backbone or by fine-tuning."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.data.augment.views import PerImage
from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.evaluation.orders import Order
from tutee.evaluation.solver import STRENGTHS, Linear, Scaling, logistic_regression
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.stage import Network
from tutee.tasks.linear import Solved
from tutee.tasks.objective import Losses, Objective, with_linear_head
from tutee.tasks.tags.names import tag_table

_FOLD_ITERATIONS = 30
_USUAL_THRESHOLD = 0.5
_LEAST_EXAMPLES = 2  # Of either kind, for a threshold of its own.


def solve_tags(features: Tensor, targets: Tensor, folds: list[Tensor]) -> Solved:
    """Each name takes the strength under which its probabilities on the folds are best."""
    scaling = Scaling.of(features)
    inputs = scaling(features)
    names = targets.shape[1]
    starts: list[Linear | None] = [None] * len(folds)
    unseen = []
    for strength in STRENGTHS:
        logits = torch.empty_like(targets)
        for place, judged in enumerate(folds):
            penalty = strength * float((~judged).float().mean())
            layer = logistic_regression(
                inputs[~judged], targets[~judged], names, penalty, None, starts[place], _FOLD_ITERATIONS
            )
            starts[place] = layer
            logits[judged] = layer(inputs[judged])
        unseen.append(logits)

    losses = torch.stack(
        [F.binary_cross_entropy_with_logits(each, targets, reduction="none").mean(0) for each in unseen]
    )
    least, choices = losses.min(0)
    layer = Linear(inputs.new_zeros(names, inputs.shape[1]), inputs.new_zeros(names))
    for choice in choices.unique().tolist():
        own = choices == choice
        layer.weight[own], layer.bias[own] = logistic_regression(
            inputs, targets[:, own], int(own.sum()), STRENGTHS[choice]
        )
    chosen = torch.stack(unseen)[choices, :, torch.arange(names)].T
    return Solved(scaling.folded_into(layer), chosen, float(least.sum()))


def best_thresholds(probabilities: np.ndarray, truth: np.ndarray) -> list[float]:
    """Return each name's threshold of the best F1."""
    thresholds = []
    for own, has in zip(probabilities.T, truth.T, strict=True):
        if min(has.sum(), len(has) - has.sum()) < _LEAST_EXAMPLES:
            thresholds.append(_USUAL_THRESHOLD)
        else:
            thresholds.append(Order(own, has).best_threshold())
    return thresholds


class BinaryCrossEntropy(Objective):
    """Cross-entropy for each name by itself, through a linear layer."""

    task = "multi-label"

    classes: tuple[str, ...]

    def supervision(self, images: Source, pixel_format: PixelFormat) -> PerImage:
        return PerImage(tag_table(images, self.classes))

    def network(self, backbone: Adaptor, channels: int) -> Network:
        return with_linear_head(backbone, len(self.classes))

    def losses(self, output: Tensor, targets: Tensor) -> Losses:
        loss = F.binary_cross_entropy_with_logits(output, targets, reduction="sum")
        return Losses({"tag_loss": loss}, targets.numel(), {})
