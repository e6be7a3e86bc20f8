"""What a task gives to fine-tuning: a head and a loss for the `supervised` method, and a plan for the run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from torch import Tensor

from tutee.config.settings import Section
from tutee.config.tables import Table
from tutee.data.masks.code import MaskCode
from tutee.data.sources.source import Source
from tutee.features.backbone import Backbone
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.stage import Network

STREAM = "image"
"""The name of the one view of each image, and of the head's output for it."""


class Losses(NamedTuple):
    """Totals over some images, by name. Each is divided by `divisor` once the whole batch has been added up."""

    terms: dict[str, Tensor]
    """These are minimised."""
    divisor: int
    metrics: dict[str, Tensor]


class Objective(Section, ABC):
    """A head and its loss. The fields are settings of the run, so it resumes only while they are the same."""

    task: ClassVar[str]
    """The name of the task that it belongs to."""

    labels_checksum: int = 0
    """Of the targets, so that a run does not resume on others."""

    @abstractmethod
    def supervision(self) -> Sequence[str] | MaskCode:
        """Return the classes by which the loader numbers each image's label, or the code by which it reads its mask."""

    @abstractmethod
    def network(self, backbone: Adaptor, channels: int) -> Network:
        """Return the backbone's stages, followed by a new stage named "head"."""

    @abstractmethod
    def losses(self, output: Tensor, targets: Tensor) -> Losses:
        """Compare the head's output with the labels or the masks that `supervision` asked for."""


class TuningPlan(NamedTuple):
    """A task's request to train a backbone together with a new head."""

    start: Backbone
    objective: Objective
    images: Source
    """The training images alone."""
    settings: Table
    """What the task chose, such as the length. The user's own settings win."""
    images_after: int = 0
    """The forward passes that are still to come, for which a time budget leaves room."""


class Tuned(NamedTuple):
    """The trained backbone, and the weights of its head."""

    backbone: Backbone
    head: dict[str, Tensor]


FineTuner = Callable[[TuningPlan], Tuned]
"""The commands hand this in, since tasks lie below the trainer."""
