"""Distillation: a small student matches a frozen teacher's features, of the same view or of the whole image."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional as F

from tutee.config.defaults import Scale
from tutee.config.presets import GEOMETRY_ONLY
from tutee.config.settings import Count, NonNegative, Section, Size
from tutee.config.tables import Table
from tutee.data.augment.draws import ViewGroup
from tutee.methods.base import STORED_TARGET, Loss, Method, StoredTargets, Sum
from tutee.methods.frozen_teacher import FROZEN, FROZEN_GRID, FrozenTeacher
from tutee.nets.backbones.adaptor import Adaptor, grid_of
from tutee.nets.layers.pooling import average_pool
from tutee.nets.stage import Context, Flow, Network, Stage

_GRID = grid_of("image")


class DistillOptions(Section):
    """The student's heads, and how the teacher is run."""

    targets: Literal["online", "stored"] = "online"
    """Run the teacher on every view, or once on each whole image and keep its pooled feature."""
    target_dim: Count = 128
    """Width of a stored target: the main components of the teachers' features."""
    hidden_dim: Count = 1024
    """Hidden width of the heads that map the student's features to the teacher's."""
    patch_weight: NonNegative = 1.0
    """Weight of the patch features' term, where both networks have a grid."""
    teacher_size: Size | None = None
    """The size that the teacher sees; by default about the student's, from 112 up to the teacher's own."""


def _distance(student: Tensor, teacher: Tensor, weight: float = 1.0) -> Sum:
    distances = 1 - F.cosine_similarity(student, teacher, dim=-1)
    return Sum(weight * distances.sum(), distances.numel())


class Distill(Method[DistillOptions]):
    """The cosine distance to a frozen teacher's pooled and patch features."""

    name = "distill"
    Options = DistillOptions
    shown_options = ("targets", "hidden_dim")

    @classmethod
    def defaults(cls, scale: Scale) -> Table:
        advised = scale.stored_targets and not scale.options.get("patch_weight")  # Patch features are never stored.
        targets = {"targets": "stored" if advised else "online"}
        stored = scale.options.get("targets", targets["targets"]) == "stored"
        least_area = 0.8 if stored else 0.5 if scale.small else 0.2  # A stored target describes the whole image.
        if scale.teacher_size and stored:
            targets["teacher_size"] = "{}x{}".format(*scale.teacher_size)
        return {
            "method": targets | {"hidden_dim": 512 if scale.small else 1024},
            "views": GEOMETRY_ONLY | {"area": (least_area, 1.0)},
            "optimizer": scale.optimizer_settings({"lr": scale.adamw_lr(1.2e-2, 1e-3), "weight_decay": 0.05}),
        }

    @classmethod
    def stored_targets(cls, options: DistillOptions) -> StoredTargets | None:
        return StoredTargets(options.target_dim, options.teacher_size) if options.targets == "stored" else None

    def ignored_settings(self) -> set[str]:
        if self.options.targets == "online":
            return super().ignored_settings() | {"method.target_dim"}
        return super().ignored_settings() | ({"method.patch_weight"} if self.options.patch_weight else set())

    def build(self, backbone: Adaptor) -> None:
        o = self.options

        def head(name: str, inputs: int, outputs: int, stream: str) -> Stage:
            layers = nn.Linear(inputs, o.hidden_dim), nn.GELU(), nn.Linear(o.hidden_dim, outputs)
            return Stage(name, {name: nn.Sequential(*layers)}, stream)

        if o.targets == "stored":
            self.student = Network([*backbone.stages(), head("head", backbone.width, o.target_dim, "image")])
            return
        self.frozen = FrozenTeacher.near(
            self.pretrained_teacher(), self.settings, o.teacher_size, grid=o.patch_weight > 0
        )
        grid = backbone.grid_shape(self.settings.data.channels) if self.frozen.grid_width else None
        stages = [*backbone.stages(grid=bool(grid)), head("head", backbone.width, self.frozen.width, "image")]
        self.student = Network(
            [*stages, head("patch_head", grid[2], self.frozen.grid_width, _GRID)] if grid else stages
        )
        self.teacher = Network(self.frozen.stages, "teacher")

    def views(self) -> Sequence[ViewGroup]:
        return [ViewGroup("image", ("first",))]

    def teacher_input(self, views: Flow, context: Context) -> Flow:
        return self.frozen.input(views["image"])

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        terms = {"pooled_loss": _distance(output["image"], target[FROZEN] if target else output[STORED_TARGET])}
        if _GRID in output:
            patches = output[_GRID]
            wanted = average_pool(target[FROZEN_GRID].permute(0, 3, 1, 2), (patches.shape[1], patches.shape[2]))
            terms["patch_loss"] = _distance(patches, wanted.permute(0, 2, 3, 1), self.options.patch_weight)
        return Loss(terms)
