"""Stored targets: the teachers run once on each whole image, and their features are reduced to one short vector."""

import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.evaluation.cost import cost_of
from tutee.model_io.pretrained import SMALLEST_FAIR_SIDE, Pretrained
from tutee.training.inputs import OpenedInputs

Size = tuple[int, int]

TEACHERS_SHARE = 0.55
"""The most that the teachers' pass may take of a time budget."""
_SMALLEST_SIDE = 0.75 * SMALLEST_FAIR_SIDE  # Below this it is better to show the teachers fewer images.
_LONG_RUN = 100  # Epochs from which a target for every view is worth its cost.
_CHUNK = 65536


def teacher_size(teacher: Pretrained, inputs: OpenedInputs, size: Size | None) -> Size:
    return teacher.rounded(size) if size else teacher.fair_size(max(inputs.survey.typical_size))


def is_fair(teacher: Pretrained, inputs: OpenedInputs, size: Size) -> bool:
    """Whether the verdict may judge a teacher at the size that its targets were made at."""
    return min(size) >= 0.75 * min(teacher_size(teacher, inputs, None))


def teachers_gflop(inputs: OpenedInputs, size: Size | None) -> float:
    """For one image."""
    return sum(cost_of(t.architecture, teacher_size(t, inputs, size), t.channels).gflop for t in inputs.teachers)


def advise_on_targets(
    inputs: OpenedInputs, student: float, epochs: float, gflop: float | None
) -> tuple[bool, Size | None]:
    """Whether to store the targets, and the size that the budget of `gflop` affords for it; None for a fair one.

    `student` is the cost of the student's forward pass.
    """
    images, teachers, size = len(inputs.train), teachers_gflop(inputs, None), None
    if gflop is None:
        return len(inputs.teachers) > 1 or (teachers > 6 * student and 2 <= epochs < _LONG_RUN), None
    step = inputs.teachers[0].size_step
    side = min(teacher_size(inputs.teachers[0], inputs, None))
    while images * teachers_gflop(inputs, size) > TEACHERS_SHARE * gflop and side - step >= _SMALLEST_SIDE:
        side -= step
        size = side, side
    short = gflop < _LONG_RUN * images * (teachers + 3 * student)
    return len(inputs.teachers) > 1 or (teachers > 3 * student and short), size


def reduce_targets(features: list[Tensor], width: int) -> Tensor:
    """(images, width) in fp16: the main components of the teachers' centred, normalised and joined features."""
    means = [sum(rows.double().sum(0) for rows in each.split(_CHUNK)) / len(each) for each in features]

    def joined(start: int) -> Tensor:
        parts = (each[start : start + _CHUNK].double() - mean for each, mean in zip(features, means, strict=True))
        return torch.cat([F.normalize(part, dim=1) for part in parts], 1)

    starts = range(0, len(features[0]), _CHUNK)
    axes = torch.linalg.eigh(sum(rows.T @ rows for rows in map(joined, starts))).eigenvectors.flip(1)[:, :width]
    axes = axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()  # An eigenvector's sign is arbitrary.
    return F.pad(torch.cat([(joined(start) @ axes).half() for start in starts]), (0, width - axes.shape[1]))
