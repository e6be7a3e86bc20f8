"""Fine-tuning through the one trainer, for `tutee fit --finetune` and `tutee eval --probe finetune`."""

import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from tutee.config.limits import LIMITS
from tutee.config.tables import Table, flatten, merge
from tutee.data.sources.source import Source
from tutee.data.survey import Survey
from tutee.evaluation.cost import cost_of
from tutee.methods.base import Method
from tutee.model_io.kept_copy import keep_copy
from tutee.model_io.locate import open_pretrained
from tutee.model_io.pretrained import Pretrained
from tutee.runs.folder import RunFolder
from tutee.system import messages, terminal
from tutee.system.devices import choose_device
from tutee.system.files import wait_until_visible
from tutee.system.tensor_files import load_checked
from tutee.training.adapting import choose_augmentation
from tutee.training.allowance import matrix_speed
from tutee.training.given import Given
from tutee.training.request import Display, TrainingRequest
from tutee.training.stages import train

# The images are already split and labelled, so of the user's `data` settings only these still apply.
_READING_SETTINGS = ("bands", "range", *LIMITS, "max_unreadable")
_AS_HANDED_OVER = {"data": {"splits": False, "masks": ("none",)}}
_CROP_AREA = (0.5, 1.0)
_SAFETY_FACTOR = 1.2
_WRITING_SECONDS = 4.0


@dataclass(frozen=True, kw_only=True)
class FineTuning:
    """A run of the `supervised` method."""

    method: type[Method[Any]]
    start: Pretrained
    """The weights to start from."""
    images: Source
    """The training images alone, each with its target."""
    folder: Path | None = None
    """Where it trains or resumes. None keeps nothing."""
    survey: Survey | None = None
    """If given, the augmentation is chosen to suit these images, as `adapt` chooses it."""
    defaults: Table = field(default_factory=dict)
    """The settings that the task chose, among them the method's options."""
    given: Table = field(default_factory=dict)
    """The user's own settings, which win. A resume refuses a change of these."""
    overwrite: bool = False
    began: float = field(default_factory=time.time)
    """When the command started, which is where a time budget counts from."""
    images_after: int = 0
    """Forward passes that the caller still has to make, for which a time budget leaves room."""


class Tuned(NamedTuple):
    """What fine-tuning gives."""

    backbone: Pretrained
    head: dict[str, Tensor]


def finetune(run: FineTuning) -> Tuned:
    """Train or resume, and return the trained backbone with its head's state.

    The input size is `views.size` of the settings, or else that of `run.start`. A backbone that was trained without a
    folder comes back with the preprocessing of `run.start`.
    """
    if run.folder is not None:
        return _train(run, run.start.name, run.folder, {})

    with tempfile.TemporaryDirectory(prefix="tutee-") as scratch:
        start = Path(scratch, "start")
        keep_copy(start, run.start)
        tuned = _train(run, str(start), Path(scratch, "run"), {"checkpoint": {"every": 0}})
        return Tuned(tuned.backbone.as_seen(run.start.preprocessing), tuned.head)


def _train(run: FineTuning, init: str, folder: Path, saving: Table) -> Tuned:
    own: Table = {"method": {"name": run.method.name}, "backbone": {"init": init}}
    if run.survey:
        own["views"] = choose_augmentation(run.survey) | {"area": _CROP_AREA}
    users = _applicable(run.given)
    given = Given.of(merge(own, saving, run.defaults, users, _AS_HANDED_OVER))
    request = TrainingRequest(
        given=given,
        spelt_out=frozenset(flatten(users)),
        own_method=run.method,
        train=run.images,
        out=folder,
        overwrite=run.overwrite,
        # The caller has described the data, and prints its own result on stdout.
        display=Display(quiet=terminal.is_quiet(), stderr=True, data_notices=False),
        began=run.began,
        reserved_seconds=_reserved_seconds(run, given),
    )
    with messages.held_back():  # The training prints its own messages, and keeps them in its own summary.
        train(request)
    return _read_result(RunFolder(folder))


def _applicable(given: Table) -> Table:
    data = {name: value for name, value in given.get("data", {}).items() if name in _READING_SETTINGS}
    return given | {"data": data}


def _reserved_seconds(run: FineTuning, given: Given) -> float:
    """Return the part of a time budget that the caller needs for its forward passes, and for writing its result."""
    if not given.time:
        return 0.0
    size = given.size or run.start.preprocessing.size
    device = choose_device(given.runtime.device)
    gflop = run.images_after * cost_of(run.start.architecture, size, run.start.channels).gflop
    return _SAFETY_FACTOR * gflop / matrix_speed(device) + _WRITING_SECONDS


def _read_result(run: RunFolder) -> Tuned:
    wait_until_visible(run.decoder, run.backbone)
    tensors = load_checked(run.decoder, run.remedy).tensors
    head = {name.removeprefix("head."): weight.float() for name, weight in tensors.items()}
    return Tuned(open_pretrained(run.path), head)
