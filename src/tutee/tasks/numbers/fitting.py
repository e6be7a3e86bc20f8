"""Least squares, on a frozen backbone or by fine-tuning."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.data.augment.views import PerImage
from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.evaluation.solver import Linear, Scaling
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.stage import Network
from tutee.tasks.linear import Solved
from tutee.tasks.numbers.values import values_of
from tutee.tasks.objective import Losses, Objective, with_linear_head

_STRENGTHS = torch.logspace(-1, 6, 15, dtype=torch.double)


def _ridge(inputs: Tensor, targets: Tensor) -> Linear:
    """Return a layer with an output for each of the strengths."""
    mean = inputs.mean(0)
    centred = inputs - mean
    variances, axes = torch.linalg.eigh(centred.T @ centred)
    along_axes = axes.T @ (centred.T @ (targets - targets.mean()))
    weight = (along_axes / (variances + _STRENGTHS[:, None])) @ axes.T
    return Linear(weight, targets.mean() - weight @ mean)


def solve_numbers(features: Tensor, targets: Tensor, folds: list[Tensor]) -> Solved:
    """Ridge regression, with the strength of the least squared error on the folds."""
    scaling = Scaling.of(features)
    inputs = scaling(features).double()
    unseen = inputs.new_empty(len(inputs), len(_STRENGTHS))
    for judged in folds:
        unseen[judged] = _ridge(inputs[~judged], targets[~judged, 0])(inputs[judged])
    loss, best = (unseen - targets).square().mean(0).min(0)
    weight, bias = _ridge(inputs, targets[:, 0])
    layer = scaling.folded_into(Linear(weight[best, None].float(), bias[best, None].float()))
    return Solved(layer, unseen[:, best, None], float(loss), float(_STRENGTHS[best]))


class HuberLoss(Objective):
    """The error of a linear layer, in deviations of the training numbers. Large errors count only linearly."""

    task = "regression"

    mean: float
    deviation: float

    def supervision(self, images: Source, pixel_format: PixelFormat) -> PerImage:
        return PerImage((values_of(images).numbers[:, None] - self.mean) / self.deviation)

    def network(self, backbone: Adaptor, channels: int) -> Network:
        return with_linear_head(backbone, 1)

    def losses(self, output: Tensor, targets: Tensor) -> Losses:
        return Losses({"number_loss": F.huber_loss(output, targets, reduction="sum")}, len(targets), {})
