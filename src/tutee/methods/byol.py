"""BYOL (Grill et al. 2020): a student predicts its moving average's projection of another view."""

from collections.abc import Mapping

from torch import Tensor
from torch.nn import functional as F

from tutee.config.settings import Count, Section
from tutee.evaluation.health import Symptom
from tutee.methods.base import Loss, Method, Sum
from tutee.nets.adaptor import Adaptor
from tutee.nets.heads import mlp
from tutee.nets.stage import Context, Flow


class ByolOptions(Section):
    hidden_dim: Count = 4096
    """Hidden width of the projector and the predictor."""
    out_dim: Count = 256
    """Width of the projection."""
    predictor: bool = True
    """Without its predictor BYOL collapses; for ablations."""


class Byol(Method[ByolOptions]):
    name = "byol"
    Options = ByolOptions

    def build(self, backbone: Adaptor) -> None:
        hidden, out = self.options.hidden_dim, self.options.out_dim
        heads = {"projector": mlp((backbone.width, hidden, out))}
        if self.options.predictor:
            heads["predictor"] = mlp((out, hidden, out))
        self.student = backbone.network(**heads)
        self.teacher = self.student.moving_average(up_to="projector")

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        wanted = {view: F.normalize(projection, dim=-1) for view, projection in target.items()}
        first, second = (
            2 - 2 * (F.normalize(output[view], dim=-1) * wanted[other]).sum(-1)
            for view, other in (("first", "second"), ("second", "first"))
        )
        loss = self.means(prediction_loss=first + second)
        loss.statistics["projection_mean"] = Sum(wanted["first"].sum(0), len(context))
        return loss

    def signs(self, statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The projections have length 1, so their mean says how far they lie from it."""
        return {"projection_spread": (1 - statistics["projection_mean"].square().sum()).clamp_min(0).sqrt()}

    def symptom(self, metrics: Mapping[str, float]) -> Symptom | None:
        if (spread := metrics["projection_spread"]) >= 0.05:
            return None
        remedies = ["--set method.predictor=true"] * (not self.options.predictor)
        remedies += ["--set teacher.momentum=0.99 --set teacher.final_momentum=1"] * (metrics["momentum"] < 0.9)
        return Symptom(
            f"the teacher gives nearly the same projection for every image (spread {spread:.2g})",
            " ".join(remedies) or "a lower --lr, or a higher teacher.momentum",
        )
