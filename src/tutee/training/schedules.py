"""The values that move over a run, as functions of the step.

A run of known length follows a cosine. One whose end may move holds its rate instead, and changes nothing before its
cool-down that depends on the end. That is what lets a longer run continue from there.
"""

import math
from typing import NamedTuple

from tutee.config.settings import Settings
from tutee.config.timeline import Length, Timeline


class Rates(NamedTuple):
    """The schedules' values at one step."""

    lr: float
    weight_decay: float
    momentum: float
    """The teacher's."""


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def rates_at(step: int, settings: Settings, timeline: Timeline, length: Length | None = None) -> Rates:
    optimizer, teacher, length = settings.optimizer, settings.teacher, length or Length.of(settings, timeline)
    peak, warmup = settings.peak_lr, round(optimizer.warmup * timeline.steps)
    final, lag = min(optimizer.final_lr, peak), int(optimizer.warmup_from_zero)
    if length.hold_from is None or step < length.hold_from:
        progress = step / timeline.steps
        falling = (step - warmup) / max(timeline.steps - warmup, 1)
        lr = peak * (step + 1 - lag) / max(warmup - lag, 1) if step < warmup else _cosine(peak, final, falling)
    else:
        start, end = length.cooldown_from, length.end
        progress = 0.0 if start is None or end is None else max(0.0, (step - start) / (end - start))
        lr = min(1.0, (step - length.hold_from + 1 - lag) / max(warmup - lag, 1)) * (peak + (final - peak) * progress)
    final_decay = optimizer.weight_decay if optimizer.final_weight_decay is None else optimizer.final_weight_decay
    ramp = min(1.0, step / (teacher.ramp_epochs * timeline.steps_per_epoch) if teacher.ramp_epochs else progress)
    if teacher.ramp == "cosine":
        momentum = _cosine(teacher.momentum, teacher.final_momentum, ramp)
    else:
        momentum = teacher.momentum + (teacher.final_momentum - teacher.momentum) * ramp
    return Rates(lr, _cosine(optimizer.weight_decay, final_decay, progress), momentum)
