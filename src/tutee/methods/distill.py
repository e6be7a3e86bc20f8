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
        options: Table = {"targets": "online", "hidden_dim": 512 if scale.small else 1024}
        if scale.stored_targets and not scale.options.get("patch_weight"):  # Patch features are never stored.
            options["targets"] = "stored"
        stored = scale.options.get("targets", options["targets"]) == "stored"
        if stored and scale.teacher_size:
            options["teacher_size"] = "{}x{}".format(*scale.teacher_size)

        if stored:
            least_area = 0.8  # A stored target describes the whole image.
        elif scale.small:
            least_area = 0.5
        else:
            least_area = 0.2
        return {
            "method": options,
            "views": GEOMETRY_ONLY | {"area": (least_area, 1.0)},
            "optimizer": scale.optimizer_settings({"lr": scale.adamw_lr(1.2e-2, 1e-3), "weight_decay": 0.05}),
        }

    @classmethod
    def stored_targets(cls, options: DistillOptions) -> StoredTargets | None:
        if options.targets != "stored":
            return None
        return StoredTargets(options.target_dim, options.teacher_size)

    def ignored_settings(self) -> set[str]:
        ignored = super().ignored_settings()
        if self.options.targets == "online":
            ignored.add("method.target_dim")
        elif self.options.patch_weight:
            ignored.add("method.patch_weight")
        return ignored

    def build(self, backbone: Adaptor) -> None:
        options = self.options

        def head(name: str, inputs: int, outputs: int, stream: str) -> Stage:
            layers = nn.Linear(inputs, options.hidden_dim), nn.GELU(), nn.Linear(options.hidden_dim, outputs)
            return Stage(name, {name: nn.Sequential(*layers)}, stream)

        if options.targets == "stored":
            self.student = Network([*backbone.stages(), head("head", backbone.width, options.target_dim, "image")])
            return
        self.frozen = FrozenTeacher.near(
            self.pretrained_teacher(), self.settings, options.teacher_size, grid=options.patch_weight > 0
        )
        grid = None
        if self.frozen.grid_width:
            grid = backbone.grid_shape(self.settings.data.channels)
        stages = [*backbone.stages(grid=bool(grid)), head("head", backbone.width, self.frozen.width, "image")]
        if grid:
            stages.append(head("patch_head", grid[2], self.frozen.grid_width, _GRID))
        self.student = Network(stages)
        self.teacher = Network(self.frozen.stages, "teacher")

    def views(self) -> Sequence[ViewGroup]:
        return [ViewGroup("image", ("first",))]

    def teacher_input(self, views: Flow, context: Context) -> Flow:
        return self.frozen.input(views["image"])

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        pooled_target = target[FROZEN] if target else output[STORED_TARGET]
        terms = {"pooled_loss": _distance(output["image"], pooled_target)}
        if _GRID in output:
            patches = output[_GRID]
            wanted = average_pool(target[FROZEN_GRID].permute(0, 3, 1, 2), (patches.shape[1], patches.shape[2]))
            terms["patch_loss"] = _distance(patches, wanted.permute(0, 2, 3, 1), self.options.patch_weight)
        return Loss(terms)
