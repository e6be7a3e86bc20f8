"""MoCo v3 (Chen et al. 2021): each prediction picks out its own image among the whole batch's projections."""

from collections.abc import Sequence

import torch
from torch import nn
from torch.nn import functional as F

from tutee.config.defaults import Scale
from tutee.config.presets import IMAGENET_COLOUR, IMAGENET_DATA, IMAGENET_SIZE
from tutee.config.settings import Count, Positive, Section, Settings
from tutee.config.tables import Table
from tutee.methods.assessment import Findings, Panel
from tutee.methods.base import Loss, Method, Sum
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.backbones.vit import ViTAdaptor
from tutee.nets.heads import mlp
from tutee.nets.stage import Context, Flow


class MocoOptions(Section):
    """MoCo's heads and temperature."""

    hidden_dim: Count = 4096
    """Hidden width of the projector and the predictor."""
    out_dim: Count = 256
    """Width of the projection."""
    temperature: Positive = 0.2
    """Of the softmax over the batch."""
    freeze_patch_projection: bool = True
    """Leave a ViT's patch projection as it starts, which keeps training stable."""


def _published(backbone: str, temperature: float, optimizer: Table) -> Table:
    return {
        "method": {"hidden_dim": 4096, "out_dim": 256, "temperature": temperature},
        "backbone": {"name": backbone, "drop_path": 0.0},
        "teacher": {"momentum": 0.99, "final_momentum": 1.0},
        "data": IMAGENET_DATA,
        "views": IMAGENET_SIZE | IMAGENET_COLOUR | {"area": (0.08, 1.0)},
        "train": {"epochs": 300, "batch_size": 4096},
        "optimizer": optimizer,
    }


class Moco(Method[MocoOptions]):
    """A contrastive loss, whose negatives are the EMA teacher's projections of the rest of the batch."""

    name = "moco"
    Options = MocoOptions
    batch_wide = ("first", "second")
    shown_options = ("hidden_dim", "out_dim")

    @classmethod
    def defaults(cls, scale: Scale) -> Table:
        short_lr = 6e-3
        temperature = 0.2
        preferred = "adamw"
        if scale.imagenet_resnet:
            temperature = 1.0
            preferred = "lars"
        elif scale.small and scale.batch_norm:
            # A small convolutional network learns sooner at a higher rate and a lower temperature.
            short_lr = 1.5e-2
            temperature = scale.between(0.1, 0.2)

        optimizer = scale.optimizer_settings({"lr": scale.adamw_lr(short_lr, 1.5e-4), "weight_decay": 0.1}, preferred)
        if optimizer["name"] == "lars":
            optimizer |= {"lr": scale.between(2.0, 0.6), "weight_decay": 1e-6}

        heads = {"hidden_dim": 512, "out_dim": 128}
        if scale.imagenet:
            heads = {"hidden_dim": 4096, "out_dim": 256}
        return {
            "method": heads | {"temperature": temperature},
            "teacher": {"momentum": scale.momentum(0.99)},
            "optimizer": optimizer,
        }

    @classmethod
    def recipes(cls) -> dict[str, Table]:
        adamw = {"name": "adamw", "lr": 1.5e-4, "warmup": 40 / 300, "weight_decay": 0.1}
        lars = {"name": "lars", "lr": 0.6, "warmup": 10 / 300, "weight_decay": 1e-6}
        return {
            "moco-vit-small": _published("vit_small_patch16_224", 0.2, adamw),
            "moco-resnet50": _published("resnet50", 1.0, lars),
        }

    @classmethod
    def panels(cls, settings: Settings, findings: Findings) -> Sequence[Panel]:
        meaning = "How often a view picks out its own image in the batch."
        chance = 1 / settings.train.batch_size
        return [Panel("Match rate", meaning, {"match_rate": "matched"}, {"chance": chance}, percent=True)]

    def ignored_settings(self) -> set[str]:
        ignored = super().ignored_settings()
        if not self._has_patches:
            ignored.add("method.freeze_patch_projection")
        return ignored

    def build(self, backbone: Adaptor) -> None:
        hidden = self.options.hidden_dim
        out = self.options.out_dim
        widths = [backbone.width, hidden, out]
        self._has_patches = backbone.family == "vit"
        if self._has_patches and isinstance(backbone, ViTAdaptor):
            widths.insert(1, hidden)
            backbone.fix_positions(sine=not self.settings.backbone.init)
            backbone.model.patch_embed.requires_grad_(not self.options.freeze_patch_projection)
        projector = mlp(widths, bias=False).append(nn.BatchNorm1d(out, affine=False))
        self.student = backbone.network(projector=projector, predictor=mlp((out, hidden, out), bias=False))
        self.teacher = self.student.moving_average(up_to="projector")

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        own = context.tensor(context.positions)
        temperature = self.options.temperature
        logits = torch.cat(
            [
                F.normalize(output[view], dim=-1) @ F.normalize(target[other], dim=-1).T / temperature
                for view, other in (("first", "second"), ("second", "first"))
            ]
        )  # (2 * images, batch)
        total = 2 * temperature * F.cross_entropy(logits, own.repeat(2), reduction="sum")
        matched = (logits.argmax(1) == own.repeat(2)).to(total.dtype)
        return Loss({"contrastive_loss": Sum(total, len(context))}, {"match_rate": Sum(matched.sum(), len(matched))})
