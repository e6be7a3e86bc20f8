"""SimCLR (Chen et al. 2020): each view picks out its partner among all the other views of the batch.

That pushes apart images of one class, which a trained model rightly keeps together. So when it continues one, the
partner is often a near neighbour (Dwibedi et al. 2021).
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.config.defaults import Scale
from tutee.config.presets import IMAGENET_SIZE
from tutee.config.settings import Count, NonNegative, Positive, Section, Settings
from tutee.config.tables import Table
from tutee.data.augment.draws import ViewGroup
from tutee.methods.anchor import anchored_stages, is_frozen, patch_drift
from tutee.methods.assessment import Findings, Panel
from tutee.methods.base import Loss, Method, Partners, Sum
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.backbones.vit import VISIBLE, TokenPool, ViTAdaptor
from tutee.nets.stage import Context, Flow, Network, Stage
from tutee.system import keyed

_STRONG_COLOUR = {"brightness": 0.8, "contrast": 0.8, "saturation": 0.8, "hue": 0.2, "blur": 0.5, "solarise": 0.0}
_CONTINUING = {
    "hidden_layers": 0,
    "head_batch_norm": False,
    "temperature": 0.15,
    "neighbours": 5,
    "own_views": 3,
    "anchor_weight": 20.0,
}
_ENOUGH_PATCHES = 49  # Half of fewer would say too little of an image.


class SimclrOptions(Section):
    """SimCLR's head, temperature and partners."""

    hidden_layers: Annotated[int, Field(ge=0)] = 1
    """Hidden layers of the head, each as wide as the backbone's feature. With none the head is linear."""
    out_dim: Count = 128
    """Width of the projection."""
    head_batch_norm: bool = True
    """BatchNorm after each of the head's layers; it sees both views of one micro-batch."""
    temperature: Positive = 0.1
    """Of the softmax over the batch."""
    neighbours: Annotated[int, Field(ge=0, le=100)] = 0
    """The second view may show one of so many images that are nearest by `backbone.init`, if that is mutual."""
    own_views: Annotated[int, Field(ge=0, le=100)] = 1
    """It shows the image itself as often as it shows so many of those."""
    anchor_weight: NonNegative = 0.0
    """Weight of the patch features' cosine distance from those of the starting weights."""
    patch_share: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The share of a view's patches that a plain ViT with a frozen embedding sees. The others cost nothing."""


def partner_logits(projections: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """For (2 * images, width) rows: each one's logits over all the others, and the place of its partner."""
    unit = F.normalize(projections, dim=1)
    rows = torch.arange(len(projections), device=projections.device)
    logits = (unit @ unit.T / temperature).masked_fill(rows[:, None] == rows, -math.inf)
    return logits, rows.roll(len(rows) // 2)


class Simclr(Method[SimclrOptions]):
    """One network and a contrastive loss, whose gradient flows through the whole batch."""

    name = "simclr"
    Options = SimclrOptions
    coupled = ("both",)
    shown_options = ("hidden_layers", "out_dim", "temperature", "neighbours")

    @classmethod
    def defaults(cls, scale: Scale) -> Table:
        if scale.pretrained:  # Behind a linear head the backbone itself has to change, and it is what is kept.
            patches = math.prod(scale.size) // math.prod(scale.multiple) if scale.family == "vit" else 0
            lr = float(f"{scale.between(3e-4, 1e-4) * math.sqrt(scale.batch_size / 64) * 256 / scale.batch_size:.3g}")
            return {
                "method": _CONTINUING | {"patch_share": 0.5 if patches >= _ENOUGH_PATCHES else 1.0},
                "optimizer": scale.optimizer_settings({"lr": lr, "betas": (0.9, 0.95), "weight_decay": 0.0}),
            }
        adamw = {"lr": scale.adamw_lr(1.2e-2, 5e-4), "weight_decay": 0.05}
        optimizer = scale.optimizer_settings(adamw, "lars" if scale.imagenet_resnet else "adamw")
        if optimizer["name"] == "lars":
            optimizer |= {"lr": scale.between(2.0, 0.3), "weight_decay": 1e-6, "lr_in_momentum": True}
        return {
            "method": {"head_batch_norm": scale.batch_norm, "temperature": scale.between(0.15, 0.1)},
            "views": _STRONG_COLOUR if scale.imagenet else {},
            "optimizer": optimizer,
        }

    @classmethod
    def recipes(cls) -> dict[str, Table]:
        return {
            "simclr-resnet50": {
                "method": {"hidden_layers": 1, "out_dim": 128, "head_batch_norm": True, "temperature": 0.1},
                "backbone": {"name": "resnet50", "drop_path": 0.0},
                "data": {"channels": 3, "mean": (0.0,) * 3, "std": (1.0,) * 3},
                "views": IMAGENET_SIZE | _STRONG_COLOUR | {"area": (0.08, 1.0), "blur_sigma": (0.1, 2.0)},
                "train": {"epochs": 100, "batch_size": 4096},
                "optimizer": {"name": "lars", "lr": 0.3, "warmup": 0.1, "weight_decay": 1e-6, "lr_in_momentum": True},
            }
        }

    @classmethod
    def partners(cls, options: SimclrOptions) -> Partners | None:
        if not options.neighbours:
            return None
        return Partners(options.neighbours, options.own_views)

    @classmethod
    def panels(cls, settings: Settings, findings: Findings) -> Sequence[Panel]:
        meaning = "How often a view picks out its partner in the batch."
        chance = 1 / (2 * settings.train.batch_size - 1)
        return [Panel("Match rate", meaning, {"match_rate": "matched"}, {"chance": chance}, percent=True)]

    def build(self, backbone: Adaptor) -> None:
        options = self.options
        widths = [backbone.width] * (options.hidden_layers + 1) + [options.out_dim]
        head = nn.Sequential()
        for number, (inputs, outputs) in enumerate(pairwise(widths)):
            hidden = number < options.hidden_layers
            layer = nn.Linear(inputs, outputs, bias=not options.head_batch_norm)
            head.append(layer)
            if options.head_batch_norm:
                nn.init.normal_(layer.weight, std=0.01)
                norm = nn.BatchNorm1d(outputs)
                norm.bias.requires_grad_(hidden)  # The last one scales, and does not shift.
                head.append(norm)
            if hidden:
                head.append(nn.ReLU())

        self._is_anchored = options.anchor_weight > 0 and backbone.grid_shape(self.settings.data.channels) is not None
        stages = anchored_stages(backbone, "both", views=2) if self._is_anchored else backbone.stages()
        self._patches = self._seen_patches = 0
        if options.patch_share < 1 and type(backbone) is ViTAdaptor and is_frozen(stages[0]):
            self._patches = math.prod(backbone.grid)
            self._seen_patches = math.ceil(options.patch_share * self._patches)
            for stage in stages:
                if isinstance(stage, TokenPool) and stage.grid:
                    stage.grid = (1, self._seen_patches)
        self.student = Network([*stages, Stage("projector", {"projector": head})])

    def ignored_settings(self) -> set[str]:
        return super().ignored_settings() | (set() if self._seen_patches else {"method.patch_share"})

    def student_input(self, views: Flow, guide: Flow, context: Context) -> Flow:
        flow = super().student_input(views, guide, context)
        if not self._seen_patches:
            return flow
        draws = keyed.uniform(context.keys("patches", views=2), self._patches)
        return flow | {VISIBLE: context.tensor(draws.argsort(1)[:, : self._seen_patches])}

    def views(self) -> Sequence[ViewGroup]:
        return [ViewGroup("both", ("first", "second"), partner=1 if self.options.neighbours else None)]

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        if not self._is_anchored:
            return Loss({})
        drift = patch_drift(output, "both")
        return Loss({"anchor_loss": Sum(self.options.anchor_weight * drift.total, drift.count)})

    def batch_loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        logits, partners = partner_logits(output["both"], self.options.temperature)
        matched = (logits.argmax(1) == partners).to(logits.dtype)
        # The mean is over images, so the two directions are added, as in the published code.
        contrast = Sum(F.cross_entropy(logits, partners, reduction="sum"), len(context))
        return Loss({"contrastive_loss": contrast}, {"match_rate": Sum(matched.sum(), len(matched))})
