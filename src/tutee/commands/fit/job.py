"""What both tasks start from, and what each hands back."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from tutee.commands.loaded_model import LoadedModel
from tutee.data.catalogue.split import Split
from tutee.data.preprocess import Preprocessing
from tutee.data.survey import Survey
from tutee.model_io.fitted_folder import Head
from tutee.model_io.pretrained import Pretrained
from tutee.request import Request
from tutee.runs.fitted import Fit, FittedRun
from tutee.runs.report.thumbnails import Shown
from tutee.runs.terminal import Terminal


@dataclass
class Job:
    """The opened model and data. A task fills in `fit`."""

    request: Request
    loaded: LoadedModel
    split: Split
    survey: Survey
    preprocessing: Preprocessing
    device: torch.device
    workers: int
    run: FittedRun
    fit: Fit
    terminal: Terminal

    @property
    def seed(self) -> int:
        return self.request.asked("train.seed") or 0

    def note(self, notice: str) -> None:
        self.fit.notices.append(notice)
        self.terminal.say(notice)


class MaskExample(NamedTuple):
    """An image, its mask and the predicted one."""

    path: str
    pictures: list[str]
    wrong: float


@dataclass
class Pictures:
    """For the report."""

    mistakes: list[Shown] = field(default_factory=list)
    typical: list[MaskExample] = field(default_factory=list)
    worst: list[MaskExample] = field(default_factory=list)


class Fitted(NamedTuple):
    """The model to keep."""

    backbone: Pretrained
    head: Head
    pictures: Pictures
