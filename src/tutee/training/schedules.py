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


def rates_at(step: int, settings: Settings, timeline: Timeline, length: Length | None = None) -> Rates:
    """Return the schedules' values. `length` is given where a time budget may have moved the run's end."""
    length = length or Length.of(settings, timeline)
    if length.hold_from is None or step < length.hold_from:
        progress = step / timeline.steps
        lr = _cosine_rate(step, settings, timeline)
    else:
        progress = _cooldown_progress(step, length)
        lr = _held_rate(step - length.hold_from, progress, settings, timeline)
    return Rates(lr, _weight_decay(progress, settings), _momentum(step, progress, settings, timeline))


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _warmup_steps(settings: Settings, timeline: Timeline) -> int:
    return round(settings.optimizer.warmup * timeline.steps)


def _final_lr(settings: Settings) -> float:
    return min(settings.optimizer.final_lr, settings.peak_lr)


def _cosine_rate(step: int, settings: Settings, timeline: Timeline) -> float:
    warmup = _warmup_steps(settings, timeline)
    if step < warmup:
        lag = int(settings.optimizer.warmup_from_zero)
        return settings.peak_lr * (step + 1 - lag) / max(warmup - lag, 1)
    falling = (step - warmup) / max(timeline.steps - warmup, 1)
    return _cosine(settings.peak_lr, _final_lr(settings), falling)


def _cooldown_progress(step: int, length: Length) -> float:
    """Return 0 until the cool-down starts, and from there a share that rises to 1."""
    start = length.cooldown_from
    if start is None or length.end is None:
        return 0.0
    return max(0.0, (step - start) / (length.end - start))


def _held_rate(steps_held: int, cooled: float, settings: Settings, timeline: Timeline) -> float:
    lag = int(settings.optimizer.warmup_from_zero)
    warmed = min(1.0, (steps_held + 1 - lag) / max(_warmup_steps(settings, timeline) - lag, 1))
    return warmed * (settings.peak_lr + (_final_lr(settings) - settings.peak_lr) * cooled)


def _weight_decay(progress: float, settings: Settings) -> float:
    optimizer = settings.optimizer
    if optimizer.final_weight_decay is None:
        return optimizer.weight_decay
    return _cosine(optimizer.weight_decay, optimizer.final_weight_decay, progress)


def _momentum(step: int, progress: float, settings: Settings, timeline: Timeline) -> float:
    teacher = settings.teacher
    if teacher.ramp_epochs:
        progress = step / (teacher.ramp_epochs * timeline.steps_per_epoch)
    progress = min(1.0, progress)
    if teacher.ramp == "cosine":
        return _cosine(teacher.momentum, teacher.final_momentum, progress)
    return teacher.momentum + (teacher.final_momentum - teacher.momentum) * progress
