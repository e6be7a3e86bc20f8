"""What a method is: its defaults, views, networks and loss, what changes once a step, and how its run is judged."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from tutee.config.defaults import Scale, is_small
from tutee.config.settings import Section, Settings
from tutee.config.tables import Table, validate
from tutee.config.timeline import Timeline
from tutee.data.augment.draws import ViewGroup
from tutee.data.augment.views import Supervision
from tutee.data.images.pixels import PixelFormat
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.evaluation.health import Symptom
from tutee.methods.assessment import Findings, Panel, Verdict
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.stage import Context, Flow, Network
from tutee.system.errors import InputError

Own = TypeVar("Own", bound=Section)

LOCAL_VIEW_SETTINGS = frozenset({"views.local_crops", "views.local_size", "views.local_area"})
_EMA_SETTINGS = frozenset({"teacher.momentum", "teacher.final_momentum", "teacher.ramp", "teacher.ramp_epochs"})


@dataclass(frozen=True)
class Sum:
    """A mean that is not yet divided, so that micro-batches and ranks can be added exactly."""

    total: Tensor
    count: Tensor | int
    nominal: int | None = None
    """A guess at a count that varies, in proportion to the number of images.

    Backward passes start before the batch's counts are known, so they divide by a guess: this one, or else the first
    micro-batch's count. Where one factor cannot correct all the guesses afterwards, the passes are run again.
    """
    approximate: bool = False
    """Divide the gradient by `nominal` even where the count differs, and so never run the passes again."""


class Reduced(Sum):
    """One number for a whole pass. Nothing says whether it is a sum or a mean, so it cannot be added to another's."""


@dataclass
class Loss:
    """What one pass adds to a step. Every micro-batch must give the same names."""

    terms: dict[str, Sum]
    """Their means are added up and minimised."""
    statistics: dict[str, Sum] = field(default_factory=dict)
    """Their means reach `Method.update`, and the scalar ones the metrics."""


STORED_TARGET = "_target"
"""The entry among the views that holds each image's stored target."""


class StoredTargets(NamedTuple):
    """How the teachers' features are turned into one target for each image, before the run."""

    width: int
    size: tuple[int, int] | None
    """What the teachers see; by default a size that is fair to each."""


class Partners(NamedTuple):
    """Whom a view that is marked `partner` shows. One of these is drawn, each with the same chance."""

    neighbours: int
    """So many of the images that are nearest by the starting weights. It stands in itself for any one-sided one."""
    own: int
    """The image itself, so many times."""


@dataclass
class Validation:
    """A method's own look at some held-out images."""

    sums: dict[str, Sum]
    pictures: dict[str, Tensor]
    """(images, C, H, W) from 0 to 1, shown as one row each."""


class WholeBatch(Protocol):
    """Joins one small tensor from each of the micro-batches at hand with those of the rest of the batch."""

    def sum(self, parts: Sequence[Tensor]) -> Tensor: ...

    def logsumexp(self, parts: Sequence[Tensor]) -> Tensor: ...


class Method(ABC, Generic[Own]):
    """A self-supervised method. It knows nothing of devices, ranks, precision, files or logging.

    One step is, for each micro-batch:

        teacher(teacher_input(views)) -> target
        student(student_input(views, guide)) -> output
        loss(output, target)

    and then one optimiser step, one EMA update of the teacher's parameters that share a name with the student's,
    and one call of `update`. Views are (views * images, C, H, W) tensors from 0 to 1.

    The class methods say what is known without networks: the defaults, the recipes, and how a run is shown and judged.
    """

    name: ClassVar[str]
    Options: ClassVar[type[Section]] = Section
    """The settings under `method`: a subclass of this one, with a typed field and a default for each."""
    families: ClassVar[tuple[str, ...] | None] = None
    """The backbone families that the method works with; None for all."""
    exported: ClassVar[Literal["student", "teacher"]] = "student"
    """Whose backbone is evaluated and kept."""
    guides: ClassVar[tuple[str, ...]] = ()
    """Teacher outputs that `student_input` needs."""
    batch_wide: ClassVar[tuple[str, ...]] = ()
    """Teacher outputs that the loss needs for the whole batch; `context.positions` finds its own rows."""
    coupled: ClassVar[tuple[str, ...]] = ()
    """Student outputs that `batch_loss` gets for the whole batch, with a gradient through all of it."""

    summarises_targets: bool = False
    """Whether `summarise_targets` is called."""

    trains_pooled: ClassVar[bool] = True
    """Whether the loss goes through the backbone's pooled feature. If not, that feature may fade without a collapse."""
    has_kinks: ClassVar[bool] = False
    """Whether the loss depends on an ordering, so that rounding can make its gradient jump."""
    standardises: ClassVar[bool] = True
    """Whether a network from scratch takes pixels standardised by the data's mean and deviation, or as they are."""
    shown_options: ClassVar[tuple[str, ...]] = ()
    """The options that a run prints at its start."""
    caption: ClassVar[str] = ""
    """What the report says about the pictures of `validate`."""
    inference: ClassVar[tuple[str, ...]] = ()
    """The names of functions that `tutee.load(run)` offers too. The run then keeps the student's heads and `state`."""
    keeps_heads: ClassVar[bool] = False
    """Whether the run keeps those even without such functions."""

    student: Network
    teacher: Network | None = None

    def __init__(
        self,
        options: Own,
        settings: Settings,
        timeline: Timeline,
        backbone: Adaptor,
        pretrained: Pretrained | None = None,
    ) -> None:
        self._pretrained = pretrained
        self.options = options
        self.settings = settings
        self.timeline = timeline
        self.normalise = Preprocessing.of(settings).normalise
        self.block_rates: dict[str, float] = {}
        """For each of the backbone's parameters, its learning rate against the last block's."""
        self.state: dict[str, Tensor] = {}
        """Tensors outside the networks that `update` changes. They are checkpointed."""
        if type(self).loss is Method.loss and not (self.coupled and type(self).batch_loss is not Method.batch_loss):
            raise InputError(f"{self.name} has no loss; define `loss`, or `batch_loss` with `coupled`")
        self.build(backbone)
        if pretrained and not (self.teacher and any(stage.is_frozen for stage in self.teacher.stages)):
            raise InputError(
                f"{self.name} with these settings uses no frozen teacher; leave out --teacher, or use --init"
            )

    def pretrained_teacher(self) -> Pretrained:
        if self._pretrained is None:
            raise InputError(
                f"{self.name} needs a frozen teacher here; give one with --teacher, such as facebook/dinov2-small"
            )
        return self._pretrained

    @classmethod
    def options_from(cls, table: Mapping[str, Any]) -> Section:
        """The checked options in a `method` section."""
        return validate(cls.Options, {key: value for key, value in table.items() if key != "name"}, "method")

    @classmethod
    def default_backbone(cls, images: int, size: tuple[int, int]) -> str:
        """The backbone for this many images of this size, unless the user names one."""
        if is_small(size):
            return "resnet_mini"
        if images < 100_000:
            return "resnet18"
        return "vit_small_patch16_224"

    @classmethod
    def defaults(cls, scale: Scale) -> Table:
        """Settings for a run of this scale, as {section: {key: value}}, on top of those that all methods share."""
        return {}

    @classmethod
    def recipes(cls) -> dict[str, Table]:
        """Settings that `--recipe` takes by name, in the same form."""
        return {}

    @classmethod
    def stored_targets(cls, options: Any) -> StoredTargets | None:
        """Ask for the teachers to be run once on each image. The views then carry its target as `STORED_TARGET`."""
        return None

    @classmethod
    def partners(cls, options: Any) -> Partners | None:
        """Ask for each image's neighbours to be found before the run."""
        return None

    def supervision(self, images: Source, pixel_format: PixelFormat) -> Supervision | None:
        """Ask for the views to carry the targets of these images, as `TRUTH`."""
        return None

    @classmethod
    def panels(cls, settings: Settings, findings: Findings) -> Sequence[Panel]:
        """The report's charts of this method's own metrics."""
        return ()

    @classmethod
    def verdict(cls, findings: Findings) -> Verdict | None:
        """A verdict from the method's own scores, which then stands in place of the one from kNN accuracy."""
        return None

    @classmethod
    def backbone_args(cls, family: str) -> dict[str, Any]:
        """timm arguments for a backbone that starts from scratch."""
        return {}

    def concerns(self) -> Sequence[str]:
        """Warnings about settings that are allowed, but probably not meant. Asked after `build`."""
        return ()

    @abstractmethod
    def build(self, backbone: Adaptor) -> None:
        """Set `student`, and `teacher` and `state` if there are any."""

    @property
    def has_ema_teacher(self) -> bool:
        return bool(self.teacher and self.teacher.weights())

    def ignored_settings(self) -> set[str]:
        """Settings that have no effect on the method as it was built. A request that changes one is refused."""
        ignored: set[str] = set()
        if not any("local" in group.roles for group in self.views()):
            ignored |= LOCAL_VIEW_SETTINGS
        if not self.has_ema_teacher:
            ignored |= _EMA_SETTINGS
        return ignored

    def views(self) -> Sequence[ViewGroup]:
        """By default two views that pass through the networks apart, as BatchNorm needs."""
        return [ViewGroup("first", ("first",)), ViewGroup("second", ("second",))]

    def needs_teacher(self, step: int) -> bool:
        return self.teacher is not None

    @property
    def needs_all_targets(self) -> bool:
        """Whether the teacher must have seen the whole batch before any loss."""
        return bool(self.batch_wide) or self.summarises_targets

    def phase(self, step: int) -> Hashable:
        """A value that changes whenever the names or the shapes of what the networks are given do."""
        return None

    def teacher_input(self, views: Flow, context: Context) -> Flow:
        return self._normalised(views)

    def student_input(self, views: Flow, guide: Flow, context: Context) -> Flow:
        return self._normalised(views)

    def _normalised(self, views: Flow) -> Flow:
        """Entries whose names start with an underscore are targets and not images, so they stay as they are."""
        return {name: x if name.startswith("_") else self.normalise(x) for name, x in views.items()}

    def passes(self, flow: Flow) -> list[Flow]:
        """Parts of the student's input whose loss terms are independent, and so need not be in memory together.

        The last must use every parameter, and the `coupled` outputs must all come from one.
        """
        return [flow]

    def coupled_input(self, flow: Flow) -> Flow:
        """The part of the student's input that its `coupled` outputs depend on."""
        return flow

    def summarise_targets(self, targets: Sequence[Flow], batch: WholeBatch, step: int) -> Flow:
        """Entries to add to every target, for targets that are too large to gather. Called once a step."""
        return {}

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        """The terms that one micro-batch gives by itself. Floating-point inputs are at least fp32."""
        return Loss({})

    def batch_loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        """The terms that tie the batch's images together, from its `coupled` outputs and `batch_wide` targets."""
        return Loss({})

    @staticmethod
    def means(**terms: Tensor) -> Loss:
        """The loss that adds up the means of these tensors, each of which has one value for each image or patch."""
        sums: dict[str, Sum] = {}
        for name, values in terms.items():
            if values.ndim == 0:
                sums[name] = Reduced(values.sum(), 1)
            else:
                sums[name] = Sum(values.sum(), values.numel())
        return Loss(sums)

    def frozen_parameters(self, step: int) -> tuple[str, ...]:
        """Prefixes of the parameters that the optimiser passes over at this step."""
        return ()

    def resting_parameters(self, step: int) -> tuple[str, ...]:
        """Prefixes of the parameters whose rate is zero at this step. Their gradients count, and their moments move."""
        return ()

    def rate_factor(self, name: str) -> float:
        """A parameter's learning rate against the schedule's."""
        return self.block_rates.get(name, self.settings.optimizer.head_lr_factor)

    def teacher_copies(self, step: int) -> Mapping[str, str]:
        """After this step's EMA update, the teacher's weights under each prefix become those under the other."""
        return {}

    def update(self, statistics: Mapping[str, Tensor]) -> None:
        """Change `state`, once after each optimiser step, from the whole batch's means."""

    def extra_metrics(self, statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Further metrics of a logged step, from the whole batch's means."""
        return {}

    def symptom(self, metrics: Mapping[str, float]) -> Symptom | None:
        """What a logged step's metrics say of a collapse, with advice."""
        return None

    def validate(self, images: Tensor, context: Context) -> Validation | None:
        """Called on a copy of the networks in evaluation mode, without gradients."""
        return None

    def scores(self, means: Mapping[str, float]) -> dict[str, float]:
        """The figures to report, from the means of `validate`'s sums."""
        return dict(means)


def sample_views(method: Method[Any], images: int = 2) -> Flow:
    """Noise in the shape of the method's views."""
    settings = method.settings
    generator = torch.Generator().manual_seed(0)
    views = {}
    for group in method.views():
        shape = (len(group.roles) * images, settings.data.channels, *group.size(settings.views))
        views[group.name] = torch.rand(shape, generator=generator)
    stored = method.stored_targets(method.options)
    if stored:
        views[STORED_TARGET] = torch.rand(images, stored.width, generator=generator)
    return views
