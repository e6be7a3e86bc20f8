"""The judges that a run's images have targets for, and the models that they compare the run with."""

import math
from typing import NamedTuple

from tutee import tasks
from tutee.features.input_size import input_size
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.adaptor import Size
from tutee.tasks.judge import Judge, JudgeJob
from tutee.tasks.probe_table import Role
from tutee.training.resolve import ResolvedRun
from tutee.training.targets import is_fair, teacher_size


class Alternative(NamedTuple):
    """A trained model that the user already had, at a size that is fair to it."""

    role: Role
    model: Pretrained
    size: Size
    made_targets: bool = False
    """Whether its features of the training images are in the cache already."""


def judges_for(resolved: ResolvedRun, workers: int, unreadable: dict[str, str]) -> list[Judge]:
    """Return the judges, not yet prepared. They list the images that they skip in `unreadable`."""
    inputs = resolved.inputs
    job = JudgeJob(
        train=inputs.train,
        val=inputs.val,
        survey=inputs.survey,
        settings=resolved.settings,
        architecture=resolved.architecture,
        selects=inputs.init is not None and resolved.settings.monitor.select,
        workers=workers,
        unreadable=unreadable,
    )
    return [judge for kind in tasks.judges() if (judge := kind.for_run(job))]


def _start_fair_size(resolved: ResolvedRun) -> Size | None:
    """Return the fair size of a run's start, if the run's own is smaller and so unfair to it."""
    start = resolved.inputs.init
    if start is None:
        return None
    fair = input_size(start.architecture, start.preprocessing.size, max(resolved.inputs.survey.typical_size))
    return fair if math.prod(fair) > math.prod(resolved.settings.input_size) else None


def alternatives(resolved: ResolvedRun) -> list[Alternative]:
    """Return all of them but the start at the run's own size."""
    inputs = resolved.inputs
    found = []
    if inputs.init and (fair := _start_fair_size(resolved)):
        found.append(Alternative("start", inputs.init, fair))

    for teacher in inputs.teachers:
        size = teacher_size(teacher, inputs, None)
        used = resolved.stored_targets and teacher_size(teacher, inputs, resolved.stored_targets.size)
        if used and is_fair(teacher, inputs, used):
            size = used
        found.append(Alternative("teacher", teacher, size, made_targets=size == used))

    side = max(*inputs.survey.typical_size, *resolved.settings.input_size)
    for model in inputs.baselines:
        found.append(Alternative("baseline", model, input_size(model.architecture, model.preprocessing.size, side)))
    return found
