"""BYOL (Grill et al. 2020): a student predicts its moving average's projection of another view."""

from collections.abc import Mapping, Sequence

from torch import Tensor
from torch.nn import functional as F

from tutee.config.defaults import Scale, is_small
from tutee.config.presets import IMAGENET_COLOUR, IMAGENET_DATA, IMAGENET_SIZE
from tutee.config.settings import Count, Section, Settings
from tutee.config.tables import Table
from tutee.evaluation.health import Symptom
from tutee.methods.assessment import Findings, Panel
from tutee.methods.base import Loss, Method, Sum
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.heads import mlp
from tutee.nets.stage import Context, Flow


class ByolOptions(Section):
    """BYOL's heads."""

    hidden_dim: Count = 4096
    """Hidden width of the projector and the predictor."""
    out_dim: Count = 256
    """Width of the projection."""
    predictor: bool = True
    """Without its predictor BYOL collapses; for ablations."""


def _distance(prediction: Tensor, unit_target: Tensor) -> Tensor:
    """The squared distance between each normalised prediction and its target, which has length 1."""
    return 2 - 2 * (F.normalize(prediction, dim=-1) * unit_target).sum(-1)


class Byol(Method[ByolOptions]):
    """A projector and a predictor in the student, against the EMA teacher's projector."""

    name = "byol"
    Options = ByolOptions
    shown_options = ("hidden_dim", "out_dim")

    @classmethod
    def default_backbone(cls, images: int, size: tuple[int, int]) -> str:
        if images >= 100_000 and not is_small(size):
            return "resnet50"
        return super().default_backbone(images, size)

    @classmethod
    def defaults(cls, scale: Scale) -> Table:
        heads = {"hidden_dim": 512, "out_dim": 128}
        if scale.imagenet and scale.width != 512:  # ResNet-18 has narrow heads as published.
            heads = {"hidden_dim": 4096, "out_dim": 256}
        adamw = {"lr": scale.adamw_lr(6e-3, 5e-4), "weight_decay": 0.05}
        preferred = "lars" if scale.imagenet_resnet else "adamw"
        return {"method": heads, "optimizer": scale.optimizer_settings(adamw, preferred)}

    @classmethod
    def recipes(cls) -> dict[str, Table]:
        return {
            "byol-resnet50": {
                "method": {"hidden_dim": 4096, "out_dim": 256},
                "backbone": {"name": "resnet50", "drop_path": 0.0},
                "teacher": {"momentum": 0.996, "final_momentum": 1.0},
                "data": IMAGENET_DATA,
                "views": IMAGENET_SIZE | IMAGENET_COLOUR | {"area": (0.08, 1.0)},
                "train": {"epochs": 1000, "batch_size": 4096},
                "optimizer": {"name": "lars", "lr": 0.2, "warmup": 10 / 1000, "weight_decay": 1.5e-6},
            }
        }

    @classmethod
    def panels(cls, settings: Settings, findings: Findings) -> Sequence[Panel]:
        meaning = "How far the targets lie from each other. Collapse takes it to 0."
        return [Panel("Projection spread", meaning, {"projection_spread": "targets"})]

    def build(self, backbone: Adaptor) -> None:
        hidden = self.options.hidden_dim
        out = self.options.out_dim
        heads = {"projector": mlp((backbone.width, hidden, out))}
        if self.options.predictor:
            heads["predictor"] = mlp((out, hidden, out))
        self.student = backbone.network(**heads)
        self.teacher = self.student.moving_average(up_to="projector")

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        wanted = {view: F.normalize(projection, dim=-1) for view, projection in target.items()}
        first = _distance(output["first"], wanted["second"])
        second = _distance(output["second"], wanted["first"])
        loss = self.means(prediction_loss=first + second)
        loss.statistics["projection_mean"] = Sum(wanted["first"].sum(0), len(context))
        return loss

    def extra_metrics(self, statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The projections have length 1, so their mean says how far they lie from it."""
        return {"projection_spread": (1 - statistics["projection_mean"].square().sum()).clamp_min(0).sqrt()}

    def symptom(self, metrics: Mapping[str, float]) -> Symptom | None:
        spread = metrics["projection_spread"]
        if spread >= 0.05:
            return None
        remedies = []
        if not self.options.predictor:
            remedies.append("--set method.predictor=true")
        if metrics["momentum"] < 0.9:
            remedies.append("--set teacher.momentum=0.99 --set teacher.final_momentum=1")
        return Symptom(
            f"the teacher gives nearly the same projection for every image (spread {spread:.2g})",
            " ".join(remedies) or "a lower --lr, or a higher teacher.momentum",
        )
