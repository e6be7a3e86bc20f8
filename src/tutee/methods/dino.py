"""DINO (Caron et al. 2021): a student matches the centred, sharpened distribution of its own moving average."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tutee.config.settings import Count, NonNegative, Positive, Section, Share
from tutee.data.draws import Role, ViewGroup
from tutee.evaluation.health import Symptom
from tutee.methods.base import Loss, Method, Sum
from tutee.nets.adaptor import Adaptor
from tutee.nets.heads import DinoHead
from tutee.nets.stage import Context, Flow


class DinoOptions(Section):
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


class Dino(Method[DinoOptions]):
    name = "dino"
    Options = DinoOptions
    exported = "teacher"

    def build(self, backbone: Adaptor) -> None:
        o = self.options
        widths = (backbone.width, o.hidden_dim, o.hidden_dim, o.bottleneck_dim)
        head = DinoHead(
            widths, o.out_dim, batch_norm=o.head_batch_norm, learn_gain=not o.norm_last_layer, fast=backbone.fast
        )
        self.student = backbone.network(head=head)
        self.teacher = self.student.moving_average()
        self.state["center"] = torch.zeros(o.out_dim)

    def views(self) -> Sequence[ViewGroup]:
        local: tuple[Role, ...] = ("local",)
        groups = ViewGroup("global", ("first", "second")), ViewGroup("local", local * self.settings.views.local_crops)
        return [group for group in groups if group.roles]

    def teacher_input(self, views: Flow, context: Context) -> Flow:
        return {"global": self.normalise(views["global"])}

    def passes(self, flow: Flow) -> list[Flow]:
        return [{size: crops} for size, crops in flow.items()]

    def teacher_temperature(self, step: int) -> float:
        o = self.options
        progress = min(1.0, step / (o.temperature_warmup_epochs * self.timeline.steps_per_epoch))
        return o.teacher_temperature + progress * (
            (o.final_teacher_temperature or o.teacher_temperature) - o.teacher_temperature
        )

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        images, raw = len(context), target["global"]
        q = torch.softmax((raw - self.state["center"]) / self.teacher_temperature(context.step), -1)
        q = q.unflatten(0, (2, images))
        pairs = 2 * (1 + self.settings.views.local_crops)
        terms = {}
        for size, logits in output.items():
            s = logits.unflatten(0, (-1, images)) / self.options.student_temperature  # (views, images, out_dim)
            if self.settings.runtime.fast:
                # Cross-entropy is linear in q, so each student view meets the sum of its targets once.
                total = -((q.flip(0) if size == "global" else q.sum(0)) * s.log_softmax(-1)).sum()
            else:
                different = [(t, v) for t in range(2) for v in range(len(s)) if size == "local" or t != v]
                total = sum((-(q[t] * s[v].log_softmax(-1)).sum() for t, v in different), s.new_zeros(()))
            terms[f"{size}_loss"] = Sum(total / pairs, images)
        if "global" not in output:
            return Loss(terms)
        entropy = -(q * q.clamp_min(1e-30).log()).sum()
        sums = {"center": raw.sum(0), "teacher_entropy": entropy, "prototype_use": q.sum((0, 1))}
        return Loss(terms, {name: Sum(total, len(raw)) for name, total in sums.items()})

    def held(self, step: int) -> tuple[str, ...]:
        frozen = step < self.options.freeze_last_layer_epochs * self.timeline.steps_per_epoch
        return ("head.last_layer.",) if frozen else ()

    def update(self, statistics: Mapping[str, Tensor]) -> None:
        self.state["center"].lerp_(statistics["center"], 1 - self.options.center_momentum)

    def signs(self, statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"teacher_batch_entropy": torch.special.entr(statistics["prototype_use"]).sum()}

    def symptom(self, metrics: Mapping[str, float]) -> Symptom | None:
        """Centring keeps the batch's entropy up, and sharpening keeps each image's down."""
        o, one, batch = self.options, metrics["teacher_entropy"], metrics["teacher_batch_entropy"]
        if batch < 0.2 * math.log(min(o.out_dim, self.settings.train.batch_size)):
            return Symptom(
                f"the teacher sends all images to the same few prototypes (batch entropy {batch:.2f})",
                "--set method.center_momentum=0.9" if o.center_momentum > 0.9 else "a lower --lr",
            )
        if batch - one >= 0.02:
            return None
        remedies = ["--set method.head_batch_norm=true"] * (not o.head_batch_norm)
        if max(o.teacher_temperature, o.final_teacher_temperature or 0) > 0.7 * o.student_temperature:
            remedies = [f"--set method.teacher_temperature={0.4 * o.student_temperature:g}"]
        return Symptom(
            f"the teacher gives every image the same distribution (entropy {one:.2f} of {math.log(o.out_dim):.2f})",
            " or ".join([*remedies, "a lower --lr"]),
        )
