"""What a task gives to fine-tuning: a head and a loss for the `supervised` method, and a plan for the run."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from tutee.config.settings import Section
from tutee.config.tables import Table
from tutee.data.augment.views import Supervision
from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.features.backbone import Backbone
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.backbones.levels import Levels, carried_levels, levels_in
from tutee.nets.stage import Context, Flow, Network, Stage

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
    def supervision(self, images: Source, pixel_format: PixelFormat) -> Supervision:
        """Return the targets of these images, for the loader."""

    @abstractmethod
    def network(self, backbone: Adaptor, channels: int) -> Network:
        """Return the backbone's stages, followed by a new stage named "head"."""

    @abstractmethod
    def losses(self, output: Tensor, targets: Tensor) -> Losses:
        """Compare the head's output with the targets that `supervision` gave."""


def with_linear_head(backbone: Adaptor, outputs: int) -> Network:
    head = nn.Linear(backbone.width, outputs)
    for weight in head.parameters():  # So the first steps send no noise into the backbone.
        nn.init.zeros_(weight)
    return backbone.network(head=head)


def with_dense_head(levels: Levels, head: nn.Module) -> Network:
    return Network([*levels.stages, _DenseHead("head", {"head": head})])


class _DenseHead(Stage):
    """Reads the grids that were carried along, and passes on only its own output."""

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        return self.chain[0](x, *args)

    def run(self, stream: str, flow: Flow) -> Flow:
        return {stream: self.compute(*levels_in(flow, stream))}

    def forward(self, flow: Flow, context: Context) -> Flow:
        spent = carried_levels(flow)
        return {name: tensor for name, tensor in super().forward(flow, context).items() if name not in spent}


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
    head: Mapping[str, Tensor] | None = None
    """The weights that the head starts with, if it has been fitted on the frozen backbone."""


class Tuned(NamedTuple):
    """The trained backbone, and the weights of its head."""

    backbone: Backbone
    head: dict[str, Tensor]


FineTuner = Callable[[TuningPlan], Tuned]
"""The commands hand this in, since tasks lie below the trainer."""
