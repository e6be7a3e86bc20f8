"""BYOL (Grill et al. 2020): a student predicts its moving average's projection of another view."""

from torch.nn import functional as F

from tutee.config.settings import Count, Section
from tutee.methods.base import Loss, Method, Sum
from tutee.nets.adaptor import Adaptor
from tutee.nets.heads import mlp
from tutee.nets.stage import Context, Flow, Network, Stage, teacher_of


class ByolOptions(Section):
    hidden_dim: Count = 4096
    """Hidden width of the projector and the predictor."""
    out_dim: Count = 256
    """Width of the projection."""
    predictor: bool = True
    """Without its predictor BYOL collapses; for ablations."""


class Byol(Method[ByolOptions]):
    name = "byol"
    options_type = ByolOptions

    def build(self, backbone: Adaptor) -> None:
        hidden, out = self.options.hidden_dim, self.options.out_dim
        stages = [*backbone.stages(), Stage("projector", {"projector": mlp((backbone.width, hidden, out))})]
        self.teacher = teacher_of(stages)
        if self.options.predictor:
            stages.append(Stage("predictor", {"predictor": mlp((out, hidden, out))}))
        self.student = Network(stages)

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        first, second = (
            2 - 2 * (F.normalize(output[view], dim=-1) * F.normalize(target[other], dim=-1)).sum(-1)
            for view, other in (("first", "second"), ("second", "first"))
        )
        return Loss({"prediction_loss": Sum((first + second).sum(), len(context))})
