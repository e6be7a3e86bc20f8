"""The kinds of answer that `tutee fit` can learn. Nothing outside this package asks which task it is.

To add a task, write a subclass of `base.Task` in a folder or a file of its own here, and list it in `TASKS`.
"""

import logging

from tutee.config.settings import Reading
from tutee.data.catalogue.split import Split
from tutee.model_io.fitted_folder import REMEDY, head_file, read_head
from tutee.system.errors import InputError, unknown
from tutee.system.stored import damaged
from tutee.tasks.anomalies.task import Anomalies
from tutee.tasks.base import Claim, Task
from tutee.tasks.boxes.task import Detection
from tutee.tasks.classes.task import Classification
from tutee.tasks.judge import Judge
from tutee.tasks.masks.task import Segmentation
from tutee.tasks.numbers.task import Regression
from tutee.tasks.tags.task import MultiLabel

logger = logging.getLogger(__name__)

TASKS: list[type[Task]] = [
    Classification,
    Segmentation,
    MultiLabel,
    Regression,
    Detection,
    Anomalies,
]
"""Where the data suits several tasks equally well, the earlier one is fitted."""


def named(name: str) -> type[Task]:
    for task in TASKS:
        if task.name == name:
            return task
    raise unknown("task", name, [task.name for task in TASKS])


def judges() -> list[type[Judge]]:
    """Return the judges of those tasks whose targets can measure a run while it trains."""
    return [task.judge for task in TASKS if task.judge]


def choose(split: Split, data: Reading) -> type[Task]:
    """Return the task that has the strongest claim to the training images, and say which others have one."""
    claims = {task: task.claim(split, data) for task in TASKS}
    chosen = max(claims, key=claims.__getitem__)
    for other, claim in claims.items():
        if other is not chosen and claim > Claim.NONE and other.has_targets(split.train).any():
            logger.info(
                f"The images have both {chosen.plural()} and {other.plural()}. This fits the {chosen.plural()}; "
                f"--task {other.name} fits the {other.plural()}."
            )
    return chosen


def reading_for(task: type[Task], data: Reading) -> Reading:
    """Return the settings under which a table's cells are read as this task's targets."""
    if task.label_type is None or data.label_type:
        return data
    return Reading.of(data.stated() | {"label_type": task.label_type})


def foreign_settings(tasks: list[type[Task]]) -> dict[str, type[Task]]:
    """Return the `data` settings that none of these tasks has a use for, each with a task that does."""
    own = {setting for task in tasks for setting in task.own_settings}
    return {setting: task for task in TASKS for setting in task.own_settings if setting not in own}


def check_settings(task: type[Task], data: Reading) -> None:
    """Refuse a setting that belongs to another task, since it would do nothing."""
    for setting, owner in foreign_settings([task]).items():
        if getattr(data, setting):
            raise InputError(f"data.{setting} is for {owner.name}, and this is {task.name}; leave it out")


def fitted_task(model: str) -> Task | None:
    """Return the head of a fitted run, of its backbone/ or of an export of it; or None for any other model."""
    file = head_file(model)
    if file is None:
        return None
    about, state = read_head(file)
    task = named(str(about.get("name")))
    try:
        return task.model_validate({**about, "state": state})
    except ValueError:
        raise damaged(file, REMEDY) from None
