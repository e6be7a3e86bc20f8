"""LeJEPA (Balestriero and LeCun 2025): an image's views agree, and the batch looks like a standard normal."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tutee.config.defaults import Scale, round_size
from tutee.config.presets import IMAGENET_COLOUR, IMAGENET_DATA, IMAGENET_SIZE
from tutee.config.settings import Count, Section, Settings, Share
from tutee.config.tables import Table
from tutee.data.augment.draws import Role, ViewGroup
from tutee.evaluation.health import Symptom
from tutee.methods.assessment import Findings, Panel
from tutee.methods.base import LOCAL_VIEW_SETTINGS, Loss, Method, Sum
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.stage import Context, Flow, Network, Stage
from tutee.system.errors import InputError

PROJECTIONS = "projections"
_NORMAL = 1.05  # SIGReg of standard normal values.
_COLLAPSED = 0.40  # SIGReg of zeros, for each image of the batch.
_ALL_ALIKE = {"blur": (0.5, 0.5, 0.5), "solarise": (0.2, 0.2, 0.2)}
_SMALL_PROJECTOR = {"embedding_dim": 256, "hidden_dim": 512, "out_dim": 64, "directions": 256, "sigreg_weight": 0.05}


class LejepaOptions(Section):
    """LeJEPA's projector and its two terms."""

    embedding_dim: Count = 512
    """Width of the projector's first, linear layer."""
    hidden_dim: Count = 2048
    """Width of its two hidden layers."""
    out_dim: Count = 512
    """Width of the projection."""
    head_batch_norm: bool = True
    """BatchNorm in the projector, over all views of one micro-batch; otherwise LayerNorm."""
    global_views: Count = 2
    """Views of the full size."""
    directions: Count = 1024
    """Random directions along which each step tests the batch."""
    sigreg_weight: Share = 0.05
    """SIGReg's share of the loss. It pulls harder in a larger batch."""


def random_directions(noise: np.ndarray, width: int) -> np.ndarray:
    """(width, count) unit columns, from twice as many uniform numbers, by Box and Muller's transform."""
    radius, angle = noise.reshape(2, width, -1)
    normal = np.sqrt(-2 * np.log1p(-radius)) * np.cos(2 * np.pi * angle)
    return normal / np.linalg.norm(normal, axis=0)


def quadrature(like: Tensor) -> tuple[Tensor, Tensor]:
    """The knots from 0 to 3, and their weights: the trapezoid rule's, doubled for symmetry, times a normal's."""
    knots = torch.linspace(0, 3, 17, dtype=like.dtype, device=like.device)
    return knots, (3 / 8 - 3 / 16 * (knots % 3 == 0).to(like.dtype)) * (-knots.square() / 2).exp()


def epps_pulley(z: Tensor, directions: Tensor) -> Tensor:
    """(views, directions): how far the (views, images, width) projections are from a standard normal along each."""
    knots, weights = quadrature(z)
    angles = (z @ directions)[..., None] * knots
    errors = (angles.cos().mean(1) - (-knots.square() / 2).exp()).square() + angles.sin().mean(1).square()
    return z.shape[1] * errors @ weights


def invariance(z: Tensor, global_views: int) -> Tensor:
    """The mean squared distance of every view from the centre of its image's global ones."""
    return (z - z[:global_views].mean(0)).square().mean()


class _Projector(Stage):
    """All views go through it together, as its BatchNorm needs."""

    def forward(self, flow: Flow, context: Context) -> Flow:
        together = torch.cat([flow[size] for size in ("global", "local") if size in flow])
        return super().forward({PROJECTIONS: together}, context)


class Lejepa(Method[LejepaOptions]):
    """One network, with no teacher, predictor or stopped gradient."""

    name = "lejepa"
    Options = LejepaOptions
    coupled = (PROJECTIONS,)
    shown_options = ("out_dim", "directions", "sigreg_weight")

    @classmethod
    def defaults(cls, scale: Scale) -> Table:
        if scale.imagenet:
            options: Table = {"head_batch_norm": True}
            rate = 2.5e-4
            drop_path = 0.1
        else:
            options = {"head_batch_norm": scale.batch_norm and not scale.pretrained} | _SMALL_PROJECTOR
            rate = scale.adamw_lr(8e-3, 2.5e-4)
            drop_path = 0.0
        adamw = {"lr": rate, "final_lr": 5e-7, "weight_decay": 5e-4 if scale.family == "resnet" else 0.05}

        if scale.small or scale.one_size:
            crops = 0
        elif scale.images < 100_000:
            crops = 2
        else:
            crops = 6
        local = round_size((scale.size[0] * 98 / 224, scale.size[1] * 98 / 224), scale.multiple)
        views: Table = {"area": (0.3, 1.0), "local_crops": crops, "local_size": local, "local_area": (0.05, 0.3)}
        if not scale.small:
            views |= _ALL_ALIKE
        return {
            "method": options,
            "backbone": {"drop_path": drop_path},
            "views": views,
            "optimizer": scale.optimizer_settings(adamw),
        }

    @classmethod
    def recipes(cls) -> dict[str, Table]:
        crops = {"area": (0.3, 1.0), "local_crops": 6, "local_size": (98, 98), "local_area": (0.05, 0.3)}
        return {
            "lejepa-vit-large": {
                "method": LejepaOptions().model_dump(),
                "backbone": {"name": "vit_large_patch14_224", "drop_path": 0.1},
                "data": IMAGENET_DATA,
                "views": IMAGENET_SIZE | IMAGENET_COLOUR | _ALL_ALIKE | crops,
                "train": {"epochs": 100, "batch_size": 512},
                "optimizer": {"name": "adamw", "lr": 2.5e-4, "final_lr": 5e-7, "weight_decay": 0.05},
            }
        }

    @classmethod
    def panels(cls, settings: Settings, findings: Findings) -> Sequence[Panel]:
        levels = {"normal": _NORMAL, "collapsed": _COLLAPSED * settings.train.batch_size}
        return [
            Panel("Invariance", "How far an image's views lie from their centre.", {"invariance_loss": "invariance"}),
            Panel("SIGReg", "How far the batch is from a standard normal.", {"sigreg": "statistic"}, levels),
        ]

    def ignored_settings(self) -> set[str]:
        return super().ignored_settings() - LOCAL_VIEW_SETTINGS

    def build(self, backbone: Adaptor) -> None:
        if self.options.global_views + self.settings.views.local_crops < 2:
            raise InputError("lejepa needs two views or more; raise method.global_views or views.local_crops")
        options = self.options
        layers: list[nn.Module] = [nn.Linear(backbone.width, options.embedding_dim)]
        for inputs in (options.embedding_dim, options.hidden_dim):
            norm = nn.BatchNorm1d(options.hidden_dim) if options.head_batch_norm else nn.LayerNorm(options.hidden_dim)
            layers += [nn.Linear(inputs, options.hidden_dim), norm, nn.ReLU()]
        projector = nn.Sequential(*layers, nn.Linear(options.hidden_dim, options.out_dim))
        self.student = Network([*backbone.stages(), _Projector("projector", {"projector": projector})])

    def views(self) -> Sequence[ViewGroup]:
        both: tuple[Role, ...] = ("first", "second")
        local: tuple[Role, ...] = ("local",)
        count = self.options.global_views
        groups = [
            ViewGroup("global", (both * math.ceil(count / 2))[:count]),
            ViewGroup("local", local * self.settings.views.local_crops),
        ]
        return [group for group in groups if group.roles]

    def directions(self, context: Context) -> np.ndarray:
        options = self.options
        return random_directions(
            context.shared("directions", 2 * options.out_dim * options.directions), options.out_dim
        )

    def batch_loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        images = len(context)
        share = self.options.sigreg_weight
        z = output[PROJECTIONS].unflatten(0, (-1, images))
        sigreg = epps_pulley(z, context.tensor(self.directions(context), z.dtype)).mean()
        terms = {
            "invariance_loss": (1 - share) * invariance(z, self.options.global_views),
            "sigreg_loss": share * sigreg,
        }
        return Loss(
            {name: Sum(x * images, images) for name, x in terms.items()}, {"sigreg": Sum(sigreg * images, images)}
        )

    def symptom(self, metrics: Mapping[str, float]) -> Symptom | None:
        if metrics["sigreg"] < max(0.9 * _COLLAPSED * self.settings.train.batch_size, 3 * _NORMAL):
            return None
        return Symptom(
            f"the projections do not spread (SIGReg {metrics['sigreg']:.1f})",
            "a higher method.sigreg_weight, or --set method.head_batch_norm=true",
        )
