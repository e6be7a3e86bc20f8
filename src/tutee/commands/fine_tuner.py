"""Running a task's plan for fine-tuning through the one trainer, for `fit --finetune` and `eval --probe finetune`."""

import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from tutee.config.limits import LIMITS
from tutee.config.settings import Settings
from tutee.config.tables import Table, flatten, merge
from tutee.data.survey import Survey
from tutee.features.backbone import Backbone
from tutee.methods.supervised import Supervised, SupervisedOptions
from tutee.model_io.kept_copy import keep_copy
from tutee.model_io.locate import open_pretrained
from tutee.runs.folder import RunFolder
from tutee.system import messages, terminal
from tutee.system.devices import choose_device
from tutee.system.files import wait_until_visible
from tutee.system.tensor_files import load_checked
from tutee.tasks.objective import Tuned, TuningPlan
from tutee.training.adapting import choose_augmentation
from tutee.training.allowance import matrix_speed
from tutee.training.given import Given
from tutee.training.request import Display, TrainingRequest
from tutee.training.stages import train

# The images are already split and labelled, so of the user's `data` settings only these still apply.
_READING_SETTINGS = ("bands", "range", *LIMITS, "max_unreadable")
_AS_HANDED_OVER = {"data": {"splits": False, "masks": ("none",)}}
_TURNS = {"flip", "vertical_flip", "quarter_turns"}
_CROP_AREA = (0.5, 1.0)
_SAFETY_FACTOR = 1.2
_WRITING_SECONDS = 4.0


@dataclass(frozen=True)
class FineTuner:
    """What a command adds to a task's plan. Calling it trains, or resumes."""

    pretraining: Settings | None
    """The settings of the run that made the backbone, whose flips and turns suit its images."""
    given: Table
    """The user's own settings, which win. A resume refuses a change of these."""
    folder: Path | None = None
    """Where it trains. None keeps nothing."""
    survey: Survey | None = None
    """If given, the augmentation is chosen to suit these images, as `adapt` chooses it."""
    overwrite: bool = False
    began: float = field(default_factory=time.time)
    """When the command started, which is where a time budget counts from."""

    def __call__(self, plan: TuningPlan) -> Tuned:
        if self.folder is not None:  # The run opens its start by name, so that a resume can check it.
            return self._train(plan, self.folder, {"backbone": {"init": plan.start.name}})

        with tempfile.TemporaryDirectory(prefix="tutee-") as scratch:
            start = Path(scratch, "start")
            keep_copy(start, plan.start.stored())
            unsaved = {"backbone": {"init": str(start)}, "checkpoint": {"every": 0}}
            tuned, head = self._train(plan, Path(scratch, "run"), unsaved)
            # Its weights are read before their folder goes.
            return Tuned(Backbone(Backbone(tuned.weights, plan.start.preprocessing).stored()), head)

    def _train(self, plan: TuningPlan, folder: Path, start: Table) -> Tuned:
        own = {"method": SupervisedOptions.table_for(plan.objective), "views": self._views(plan.start)}
        reading = {name: value for name, value in self.given.get("data", {}).items() if name in _READING_SETTINGS}
        users = self.given | {"data": reading}
        given = Given.of(merge(own, start, plan.settings, users, _AS_HANDED_OVER))
        request = TrainingRequest(
            given=given,
            spelt_out=frozenset(flatten(users)),
            own_method=Supervised,
            train=plan.images,
            head=plan.head and {f"head.{name}": weight for name, weight in plan.head.items()},
            out=folder,
            overwrite=self.overwrite,
            # The caller has described the data, and prints its own result on stdout.
            display=Display(quiet=self.folder is None or terminal.is_quiet(), stderr=True, data_notices=False),
            began=self.began,
            reserved_seconds=_reserved_seconds(plan, given),
        )
        with messages.held_back():  # The training prints its own messages, and keeps them in its own summary.
            train(request)
        return _read_result(RunFolder(folder))

    def _views(self, start: Backbone) -> Table:
        views: Table = {}
        if self.survey:
            views = choose_augmentation(self.survey) | {"area": _CROP_AREA}
        if self.pretraining:
            views |= self.pretraining.views.model_dump(include=_TURNS)
        if start.preprocessing.crop_mode == "squash":
            return views | {"size": start.size, "fit": "squash"}
        return views | {"size": start.size, "fit": "crop", "eval_crop": start.preprocessing.crop_pct}


def _reserved_seconds(plan: TuningPlan, given: Given) -> float:
    """Return the part of a time budget that the caller needs for its forward passes, and for writing its result."""
    if not given.time:
        return 0.0
    speed = matrix_speed(choose_device(given.runtime.device))
    return _SAFETY_FACTOR * plan.images_after * plan.start.cost.gflop / speed + _WRITING_SECONDS


def _read_result(run: RunFolder) -> Tuned:
    wait_until_visible(run.decoder, run.backbone)
    tensors = load_checked(run.decoder, run.remedy).tensors
    head = {name.removeprefix("head."): weight.float() for name, weight in tensors.items()}
    return Tuned(Backbone(open_pretrained(run.path)), head)
