"""DINO (Caron et al. 2021): a student matches the centred, sharpened distribution of its own moving average."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tutee.config.defaults import Scale, round_size
from tutee.config.presets import IMAGENET_COLOUR, IMAGENET_DATA, IMAGENET_SIZE
from tutee.config.settings import Count, NonNegative, Positive, Section, Settings, Share
from tutee.config.tables import Table
from tutee.data.augment.draws import Role, ViewGroup
from tutee.evaluation.health import Symptom
from tutee.methods.assessment import Findings, Panel
from tutee.methods.base import LOCAL_VIEW_SETTINGS, Loss, Method, Sum
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.heads import PrototypeHead
from tutee.nets.stage import Context, Flow


class DinoOptions(Section):
    """DINO's head, temperatures and centre."""

    hidden_dim: Count = 2048
    """Width of the head's two hidden layers."""
    bottleneck_dim: Count = 256
    """Width of its normalised bottleneck."""
    out_dim: Count = 65536
    """Number of prototypes."""
    head_batch_norm: bool = False
    """BatchNorm in the head; it sees the crops of each size apart."""
    norm_last_layer: bool = True
    """Fix the last layer's gain at 1."""
    freeze_last_layer_epochs: NonNegative = 1.0
    """The optimiser passes over the last layer for this long."""
    student_temperature: Positive = 0.1
    """Of the student's softmax."""
    teacher_temperature: Positive = 0.04
    """Of the teacher's softmax; lower than the student's, which sharpens the target."""
    final_teacher_temperature: Positive | None = None
    """Where the teacher's temperature rises to; constant if absent."""
    temperature_warmup_epochs: Positive = 30.0
    """How long that takes."""
    center_momentum: Share = 0.9
    """Momentum of the centre; 1 turns centring off."""


def default_prototypes(scale: Scale) -> int:
    """The published number at ImageNet's scale, and otherwise a power of two near one for every 16 images."""
    if scale.imagenet:
        return 65536
    return min(16384, max(1024, 2 ** int(math.log2(scale.images / 16))))


def default_local_size(scale: Scale) -> tuple[int, int]:
    """The size of the local views, in the published proportion to the global ones."""
    return round_size((scale.size[0] * 96 / 224, scale.size[1] * 96 / 224), scale.multiple)


def class_loss(logits: Tensor, q: Tensor, same_views: bool) -> Tensor:
    """The cross-entropy, summed over images and over pairs of different views.

    `logits` and the teacher's probabilities `q` are (views, images, prototypes). The loss is linear in q, so each of
    the student's views meets the sum of its targets once.
    """
    targets = q.flip(0) if same_views else q.sum(0)
    return -(targets * logits.log_softmax(-1)).sum()


def _plain_class_loss(logits: Tensor, q: Tensor, same_views: bool) -> Tensor:
    """The plain twin of `class_loss`, pair by pair."""
    total = logits.new_zeros(())
    for teacher_view in range(len(q)):
        for student_view in range(len(logits)):
            if same_views and teacher_view == student_view:
                continue
            total = total + -(q[teacher_view] * logits[student_view].log_softmax(-1)).sum()
    return total


class Dino(Method[DinoOptions]):
    """Two global views and any number of local ones, classified over learnt prototypes."""

    name = "dino"
    Options = DinoOptions
    exported = "teacher"
    shown_options = ("hidden_dim", "bottleneck_dim", "out_dim")

    @classmethod
    def defaults(cls, scale: Scale) -> Table:
        adamw = {
            "lr": scale.adamw_lr(3e-3, 5e-4),
            "final_lr": 1e-6,
            "weight_decay": 0.04,
            "final_weight_decay": scale.between(0.04, 0.4),
        }
        head = {"hidden_dim": 2048, "bottleneck_dim": 256}
        if scale.small:
            head = {"hidden_dim": 512, "bottleneck_dim": 128}
        drop_path = 0.0
        if scale.family not in ("resnet", "other") and not scale.small:
            drop_path = 0.1

        if scale.small or scale.one_size:
            local_crops = 0
        elif scale.images < 100_000:
            local_crops = 4
        else:
            local_crops = 8
        return {
            "method": {
                **head,
                "out_dim": default_prototypes(scale),
                # Without it the head's outputs start out alike, and a short run never recovers.
                "head_batch_norm": scale.batch_norm and not scale.imagenet,
                "freeze_last_layer_epochs": round(min(1.0, scale.epochs / 100), 4),
            },
            "backbone": {"drop_path": drop_path},
            "views": {"area": (0.4, 1.0), "local_size": default_local_size(scale), "local_crops": local_crops},
            "optimizer": scale.optimizer_settings(adamw) | {"clip": 3.0},
        }

    @classmethod
    def recipes(cls) -> dict[str, Table]:
        crops = {"area": (0.4, 1.0), "local_crops": 8, "local_size": (96, 96)}
        return {
            "dino-vit-small": {
                "method": {
                    "hidden_dim": 2048,
                    "bottleneck_dim": 256,
                    "out_dim": 65536,
                    "head_batch_norm": False,
                    "freeze_last_layer_epochs": 1.0,
                },
                "backbone": {"name": "vit_small_patch16_224", "drop_path": 0.1},
                "teacher": {"momentum": 0.996, "final_momentum": 1.0},
                "data": IMAGENET_DATA,
                "views": IMAGENET_SIZE | IMAGENET_COLOUR | crops,
                "train": {"epochs": 100, "batch_size": 512},
                "optimizer": {
                    "name": "adamw",
                    "lr": 5e-4,
                    "final_lr": 1e-6,
                    "warmup": 10 / 100,
                    "weight_decay": 0.04,
                    "final_weight_decay": 0.4,
                    "clip": 3.0,
                },
            }
        }

    @classmethod
    def panels(cls, settings: Settings, findings: Findings) -> Sequence[Panel]:
        return [
            Panel(
                "Teacher entropy",
                "The gap is what the teacher knows about each image. Collapse closes it.",
                {"teacher_batch_entropy": "of the batch", "teacher_entropy": "of one image"},
                {"uniform": math.log(settings.method["out_dim"])},
            )
        ]

    def ignored_settings(self) -> set[str]:
        ignored = super().ignored_settings() - LOCAL_VIEW_SETTINGS
        if not self.options.final_teacher_temperature:
            ignored.add("method.temperature_warmup_epochs")
        return ignored

    def build(self, backbone: Adaptor) -> None:
        options = self.options
        widths = (backbone.width, options.hidden_dim, options.hidden_dim, options.bottleneck_dim)
        head = PrototypeHead(
            widths,
            options.out_dim,
            batch_norm=options.head_batch_norm,
            learn_gain=not options.norm_last_layer,
            fast=backbone.fast,
        )
        self.student = backbone.network(head=head)
        self.teacher = self.student.moving_average()
        self.state["center"] = torch.zeros(options.out_dim)

    def views(self) -> Sequence[ViewGroup]:
        local: tuple[Role, ...] = ("local",)
        groups = ViewGroup("global", ("first", "second")), ViewGroup("local", local * self.settings.views.local_crops)
        return [group for group in groups if group.roles]

    def teacher_input(self, views: Flow, context: Context) -> Flow:
        return {"global": self.normalise(views["global"])}

    def passes(self, flow: Flow) -> list[Flow]:
        return [{size: crops} for size, crops in flow.items()]

    def teacher_temperature(self, step: int) -> float:
        options = self.options
        progress = min(1.0, step / (options.temperature_warmup_epochs * self.timeline.steps_per_epoch))
        final = options.final_teacher_temperature or options.teacher_temperature
        return options.teacher_temperature + progress * (final - options.teacher_temperature)

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        images = len(context)
        raw = target["global"]
        q = torch.softmax((raw - self.state["center"]) / self.teacher_temperature(context.step), -1)
        q = q.unflatten(0, (2, images))
        pairs = 2 * (1 + self.settings.views.local_crops)
        cross_entropy = class_loss if self.settings.runtime.fast else _plain_class_loss
        terms = {}
        for size, logits in output.items():
            scaled = logits.unflatten(0, (-1, images)) / self.options.student_temperature  # (views, images, out_dim)
            total = cross_entropy(scaled, q, same_views=size == "global")
            terms[f"{size}_loss"] = Sum(total / pairs, images)
        if "global" not in output:
            return Loss(terms)
        entropy = -(q * q.clamp_min(1e-30).log()).sum()
        sums = {"center": raw.sum(0), "teacher_entropy": entropy, "prototype_use": q.sum((0, 1))}
        return Loss(terms, {name: Sum(total, len(raw)) for name, total in sums.items()})

    def frozen_parameters(self, step: int) -> tuple[str, ...]:
        if step < self.options.freeze_last_layer_epochs * self.timeline.steps_per_epoch:
            return ("head.last_layer.",)
        return ()

    def update(self, statistics: Mapping[str, Tensor]) -> None:
        self.state["center"].lerp_(statistics["center"], 1 - self.options.center_momentum)

    def extra_metrics(self, statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"teacher_batch_entropy": torch.special.entr(statistics["prototype_use"]).sum()}

    def symptom(self, metrics: Mapping[str, float]) -> Symptom | None:
        """Centring keeps the batch's entropy up, and sharpening keeps each image's down."""
        options = self.options
        one = metrics["teacher_entropy"]
        batch = metrics["teacher_batch_entropy"]
        if batch < 0.2 * math.log(min(options.out_dim, self.settings.train.batch_size)):
            return Symptom(
                f"the teacher sends all images to the same few prototypes (batch entropy {batch:.2f})",
                "--set method.center_momentum=0.9" if options.center_momentum > 0.9 else "a lower --lr",
            )
        if batch - one >= 0.02:
            return None
        remedies = []
        if max(options.teacher_temperature, options.final_teacher_temperature or 0) > 0.7 * options.student_temperature:
            remedies.append(f"--set method.teacher_temperature={0.4 * options.student_temperature:g}")
        elif not options.head_batch_norm:
            remedies.append("--set method.head_batch_norm=true")
        uniform = math.log(options.out_dim)
        return Symptom(
            f"the teacher gives every image the same distribution (entropy {one:.2f} of {uniform:.2f})",
            " or ".join([*remedies, "a lower --lr"]),
        )
