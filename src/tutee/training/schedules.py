"""The values that move over a run, as functions of the step."""

import math
from typing import NamedTuple

from tutee.config.settings import Settings, Timeline


class Rates(NamedTuple):
    """The schedules' values at one step."""

    lr: float
    weight_decay: float
    momentum: float
    """The teacher's."""


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def rates_at(step: int, settings: Settings, timeline: Timeline) -> Rates:
    optimizer, teacher = settings.optimizer, settings.teacher
    warmup = round(optimizer.warmup * timeline.steps)
    if step < warmup:
        lr = settings.peak_lr * (step + 1) / warmup
    else:
        lr = _cosine(
            settings.peak_lr,
            min(optimizer.final_lr, settings.peak_lr),
            (step - warmup) / max(timeline.steps - warmup, 1),
        )
    final_decay = optimizer.weight_decay if optimizer.final_weight_decay is None else optimizer.final_weight_decay
    ramp = min(1.0, step / (teacher.ramp_epochs * timeline.steps_per_epoch if teacher.ramp_epochs else timeline.steps))
    if teacher.ramp == "cosine":
        momentum = _cosine(teacher.momentum, teacher.final_momentum, ramp)
    else:
        momentum = teacher.momentum + (teacher.final_momentum - teacher.momentum) * ramp
    return Rates(lr, _cosine(optimizer.weight_decay, final_decay, step / timeline.steps), momentum)
