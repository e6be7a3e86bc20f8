"""MoCo v3 (Chen et al. 2021): each prediction picks out its own image among the whole batch's projections."""

import torch
from torch import nn
from torch.nn import functional as F

from tutee.config.settings import Count, Positive, Section
from tutee.methods.base import Loss, Method, Sum
from tutee.nets.adaptor import Adaptor
from tutee.nets.heads import mlp
from tutee.nets.stage import Context, Flow
from tutee.nets.vit import ViTAdaptor


class MocoOptions(Section):
    hidden_dim: Count = 4096
    """Hidden width of the projector and the predictor."""
    out_dim: Count = 256
    """Width of the projection."""
    temperature: Positive = 0.2
    """Of the softmax over the batch."""
    freeze_patch_projection: bool = True
    """Leave a ViT's patch projection as it starts, which keeps training stable."""


class Moco(Method[MocoOptions]):
    name = "moco"
    Options = MocoOptions
    batch_wide = ("first", "second")

    def build(self, backbone: Adaptor) -> None:
        hidden, out = self.options.hidden_dim, self.options.out_dim
        widths = [backbone.width, hidden, out]
        if isinstance(backbone, ViTAdaptor):
            widths.insert(1, hidden)
            backbone.fix_positions(sine=not self.settings.backbone.init)
            backbone.model.patch_embed.requires_grad_(not self.options.freeze_patch_projection)
        projector = mlp(widths, bias=False).append(nn.BatchNorm1d(out, affine=False))
        self.student = backbone.network(projector=projector, predictor=mlp((out, hidden, out), bias=False))
        self.teacher = self.student.moving_average(up_to="projector")

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        own, temperature = context.tensor(context.positions), self.options.temperature
        logits = torch.cat(
            [
                F.normalize(output[view], dim=-1) @ F.normalize(target[other], dim=-1).T / temperature
                for view, other in (("first", "second"), ("second", "first"))
            ]
        )  # (2 * images, batch)
        total = 2 * temperature * F.cross_entropy(logits, own.repeat(2), reduction="sum")
        matched = (logits.argmax(1) == own.repeat(2)).to(total.dtype)
        return Loss({"contrastive_loss": Sum(total, len(context))}, {"match_rate": Sum(matched.sum(), len(matched))})
