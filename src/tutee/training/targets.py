"""Stored targets: the teachers run once on each whole image, and their features are reduced to one short vector."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.features.cost import cost_of
from tutee.features.input_size import SMALLEST_FAIR_SIDE, input_size, size_step
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.adaptor import Size
from tutee.training.inputs import OpenedInputs

TEACHERS_SHARE = 0.7
"""The most that the teachers' pass may take of a time budget. A student gains more from images than from steps."""
_SMALLEST_SIDE = 0.75 * SMALLEST_FAIR_SIDE  # Below this it is better to show the teachers fewer images.
_LONG_RUN = 100  # Epochs from which a target for every view is worth its cost.
_CHUNK = 65536


class TargetAdvice(NamedTuple):
    """Whether to store the teachers' targets, and at which input size."""

    store: bool
    size: Size | None = None
    """None for a size that is fair to each teacher."""


def teacher_size(teacher: Pretrained, inputs: OpenedInputs, size: Size | None) -> Size:
    """Return the nearest to `size` that the teacher takes or, for None, the size that is fair to it."""
    return input_size(teacher.architecture, teacher.preprocessing.size, max(inputs.survey.typical_size), asked=size)


def is_fair(teacher: Pretrained, inputs: OpenedInputs, size: Size) -> bool:
    """Whether the verdict may judge a teacher at the size that its targets were made at."""
    return min(size) >= 0.75 * min(teacher_size(teacher, inputs, None))


def teachers_gflop(inputs: OpenedInputs, size: Size | None) -> float:
    """Return the cost of all the teachers' passes over one image."""
    return sum(
        cost_of(teacher.architecture, teacher_size(teacher, inputs, size), teacher.channels).gflop
        for teacher in inputs.teachers
    )


def advise_on_targets(inputs: OpenedInputs, student_gflop: float, epochs: float, gflop: float | None) -> TargetAdvice:
    """Advise stored targets where the teachers would take most of a short run. Several teachers always need them.

    `student_gflop` is the cost of the student's forward pass, and `gflop` the work that a time budget affords.
    """
    several = len(inputs.teachers) > 1
    teacher_gflop = teachers_gflop(inputs, None)
    if gflop is None:
        pays = teacher_gflop > 6 * student_gflop and 2 <= epochs < _LONG_RUN
        return TargetAdvice(store=several or pays)

    online_epoch = len(inputs.train) * (teacher_gflop + 3 * student_gflop)
    pays = teacher_gflop > 3 * student_gflop and gflop < _LONG_RUN * online_epoch
    return TargetAdvice(store=several or pays, size=_affordable_size(inputs, gflop))


def _affordable_size(inputs: OpenedInputs, gflop: float) -> Size | None:
    """Shrink the teachers' input until their pass fits its share. None means that their fair sizes do."""
    first = inputs.teachers[0]
    side = min(teacher_size(first, inputs, None))
    size = None
    while len(inputs.train) * teachers_gflop(inputs, size) > TEACHERS_SHARE * gflop:
        side -= size_step(first.architecture)
        if side < _SMALLEST_SIDE:
            break
        size = (side, side)
    return size


def reduce_targets(features: list[Tensor], width: int) -> Tensor:
    """Return the main components of the teachers' centred, normalised and joined features: (images, width) in fp16."""
    means = [sum(chunk.double().sum(0) for chunk in each.split(_CHUNK)) / len(each) for each in features]

    def joined_chunks() -> Iterator[Tensor]:
        for start in range(0, len(features[0]), _CHUNK):
            centred = [each[start : start + _CHUNK].double() - mean for each, mean in zip(features, means, strict=True)]
            yield torch.cat([F.normalize(part, dim=1) for part in centred], 1)

    scatter = sum(chunk.T @ chunk for chunk in joined_chunks())
    axes = torch.linalg.eigh(scatter).eigenvectors.flip(1)[:, :width]
    # An eigenvector's sign is arbitrary, so its largest entry is made positive.
    axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    targets = torch.cat([(chunk @ axes).half() for chunk in joined_chunks()])
    return F.pad(targets, (0, width - axes.shape[1]))
