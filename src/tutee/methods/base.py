"""What a method is: which views, which networks, which loss, and what changes once a step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar

from torch import Tensor

from tutee.config.settings import Section, Settings, Timeline
from tutee.data.draws import ViewGroup
from tutee.data.preprocess import Preprocessing
from tutee.errors import InputError
from tutee.evaluation.health import Symptom
from tutee.nets.adaptor import Adaptor
from tutee.nets.stage import Context, Flow, Network
from tutee.pretrained.weights import Pretrained

Own = TypeVar("Own", bound=Section)


@dataclass(frozen=True)
class Sum:
    """A mean that is not yet divided, so that micro-batches and ranks can be added exactly."""

    total: Tensor
    count: Tensor | int
    nominal: int | None = None
    """Where the count is a tensor: its usual value, in proportion to the number of images.

    Backward passes start before the batch's counts are known. They divide by the nominal counts, and the gradient
    is then corrected by the true count of the first term. That is exact for one term; a later term is weighted by
    its nominal count, the same under every plan.
    """


@dataclass
class Loss:
    terms: dict[str, Sum]
    """Their means are added up and minimised."""
    statistics: dict[str, Sum] = field(default_factory=dict)
    """Their means reach `Method.update`, and the scalar ones the metrics."""


@dataclass
class Validation:
    """A method's own look at some held-out images."""

    sums: dict[str, Sum]
    pictures: dict[str, Tensor]
    """(images, C, H, W) from 0 to 1, shown as one row each."""


class Method(ABC, Generic[Own]):
    """A self-supervised method. It knows nothing of devices, ranks, precision, files or logging.

    One step is, for each micro-batch:

        teacher(teacher_input(views)) -> target
        student(student_input(views, guide)) -> output
        loss(output, target)

    and then one optimiser step, one EMA update of the teacher's parameters that share a name with the student's,
    and one call of `update`. Views are (views * images, C, H, W) tensors from 0 to 1.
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

    trains_pooled: ClassVar[bool] = True
    """Whether the loss goes through the backbone's pooled feature. If not, that feature may fade without a collapse."""
    has_kinks: ClassVar[bool] = False
    """Whether the loss depends on an ordering, so that rounding can make its gradient jump."""
    keeps_decoder: ClassVar[bool] = False
    """Whether the student's last stage is kept with the run."""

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
        self.state: dict[str, Tensor] = {}
        """Tensors outside the networks that `update` changes. They are checkpointed."""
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
    def backbone_args(cls, family: str) -> dict[str, Any]:
        """timm arguments for a backbone that starts from scratch."""
        return {}

    @abstractmethod
    def build(self, backbone: Adaptor) -> None:
        """Set `student`, and `teacher` and `state` if there are any."""

    def views(self) -> Sequence[ViewGroup]:
        """By default two views that pass through the networks apart, as BatchNorm needs."""
        return [ViewGroup("first", ("first",)), ViewGroup("second", ("second",))]

    def needs_teacher(self, step: int) -> bool:
        return self.teacher is not None

    def teacher_input(self, views: Flow, context: Context) -> Flow:
        return {name: self.normalise(images) for name, images in views.items()}

    def student_input(self, views: Flow, guide: Flow, context: Context) -> Flow:
        return {name: self.normalise(images) for name, images in views.items()}

    def passes(self, flow: Flow) -> list[Flow]:
        """Parts of the student's input whose loss terms are independent, and so need not be in memory together."""
        return [flow]

    @abstractmethod
    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        """Floating-point inputs are at least fp32."""

    @staticmethod
    def means(**terms: Tensor) -> Loss:
        """The loss that adds up the means of these tensors, each of which has one value for each image or patch."""
        return Loss({name: Sum(values.sum(), values.numel()) for name, values in terms.items()})

    def held(self, step: int) -> tuple[str, ...]:
        """Prefixes of the parameters that the optimiser passes over at this step."""
        return ()

    def update(self, statistics: Mapping[str, Tensor]) -> None:
        """Change `state`, once after each optimiser step, from the whole batch's means."""

    def signs(self, statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Further metrics of a logged step, from the whole batch's means."""
        return {}

    def symptom(self, metrics: Mapping[str, float]) -> Symptom | None:
        """What a logged step's metrics say of a collapse."""
        return None

    def validate(self, images: Tensor, context: Context) -> Validation | None:
        """Called on a copy of the networks in evaluation mode, without gradients."""
        return None

    def scores(self, means: Mapping[str, float]) -> dict[str, float]:
        """The figures to report, from the means of `validate`'s sums."""
        return dict(means)
