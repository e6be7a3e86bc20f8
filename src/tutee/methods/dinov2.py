"""DINOv2 (Oquab et al. 2023): DINO's class loss, the same loss on masked patches, and KoLeo.

Gram anchoring (Siméoni et al. 2025) also holds the similarities among an image's patches to an earlier backbone's.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional as F

from tutee.config.defaults import Scale, is_small
from tutee.config.presets import IMAGENET_COLOUR, IMAGENET_DATA, IMAGENET_SIZE
from tutee.config.settings import Area, Count, NonNegative, Positive, Section, Settings, Share
from tutee.config.tables import Table, merge
from tutee.data.augment.draws import Role, ViewGroup
from tutee.evaluation.health import Symptom
from tutee.methods.assessment import Findings, Panel
from tutee.methods.base import LOCAL_VIEW_SETTINGS, Loss, Method, Sum, WholeBatch
from tutee.methods.dino import class_loss, default_local_size, default_prototypes
from tutee.methods.masks import BatchMasks
from tutee.nets.backbones.adaptor import Adaptor, grid_of
from tutee.nets.backbones.vit import ViTAdaptor, hidden_in
from tutee.nets.heads import PrototypeHead
from tutee.nets.layers.cross_entropy import soft_cross_entropy
from tutee.nets.stage import PACKED, Context, Flow, Network, Stage
from tutee.system.errors import InputError

# The masked patches of a micro-batch: their places among all of its patches, their weights in the loss, and their
# logits. They are padded to a fixed count, with a weight of zero.
PLACES = PACKED + "places"
WEIGHTS = PACKED + "weights"
PATCHES = PACKED + "patches"

FEATURES = "_features"
GRID = grid_of("global")
ANCHOR = "_anchor"
Steps = Annotated[int, Field(ge=0)]
_EPOCH = 1250  # As the published code counts them, whatever the data.
_CROPS = {"area": (0.32, 1.0), "local_crops": 8, "local_area": (0.05, 0.32)}
_BLUR = {"blur": (0.0, 0.9, 0.5)}  # What the published code does, which is not what it says.


class Dinov2Options(Section):
    """DINOv2's heads, targets, masks and weights, and Gram anchoring."""

    hidden_dim: Count = 2048
    """Width of a head's two hidden layers."""
    bottleneck_dim: Count = 256
    """Width of its normalised bottleneck."""
    out_dim: Count = 65536
    """Number of prototypes."""
    patch_head: Literal["shared", "separate"] = "shared"
    """Whether the patches go through the class head or one of their own."""
    patch_bottleneck_dim: Count = 256
    """Of a separate patch head."""
    patch_out_dim: Count = 65536
    """Its prototypes."""
    freeze_last_layer_steps: Steps = _EPOCH
    """The heads' last layers have a rate of zero for this long."""
    targets: Literal["centering", "sinkhorn"] = "centering"
    """How the teacher is kept from using few prototypes: by a moving centre, or by Sinkhorn-Knopp over the batch."""
    center_momentum: Share = 0.9
    """Momentum of the centres."""
    student_temperature: Positive = 0.1
    """Of the student's softmax."""
    teacher_temperature: Positive = 0.04
    """Of the teacher's softmax, at first."""
    final_teacher_temperature: Positive = 0.07
    """Where it rises to."""
    temperature_warmup_steps: Count = 30 * _EPOCH
    """How long that takes."""
    masked_views: Share = 0.5
    """Share of the global views that are masked."""
    mask_ratio: Area = (0.1, 0.5)
    """Share of the patches that such a view hides."""
    patch_weight: NonNegative = 1.0
    """Weight of the masked patches' term."""
    koleo_weight: NonNegative = 0.1
    """Weight of the term that spreads the class features."""
    koleo_group: Annotated[int, Field(ge=2)] = 64
    """Most consecutive images of a batch among which each finds its nearest."""
    projection_lr_factor: NonNegative = 0.2
    """The patch projection's rate against that of the other embeddings."""
    gram_weight: NonNegative = 0.0
    """Weight of Gram anchoring, published as 2; 0 for none."""
    gram_anchor_step: Steps = 0
    """The anchor is the EMA teacher after this many steps; with 0, the starting weights."""
    gram_from: Steps = 0
    """The step at which anchoring begins."""
    gram_ramp_steps: Count = 1000
    """The steps that its weight takes to rise."""
    gram_local_weight: NonNegative = 0.5
    """What the weight of the local views' term falls to meanwhile."""
    gram_refresh_every: Count = 10_000
    """Steps after which the EMA teacher replaces the anchor."""
    gram_refreshes: Steps = 3
    """How often it does."""
    gram_zoom: Count = 2
    """The anchor sees each side this many times larger."""
    gram_clamp: Literal["none", "anchor", "both"] = "none"
    """Whose negative similarities count as zero."""


def sinkhorn_shift(
    logits: Sequence[Tensor], present: Sequence[Tensor | None], temperature: float, batch: WholeBatch
) -> Tensor:
    """What to add to logits / temperature so that their softmax is that of three rounds of Sinkhorn-Knopp."""

    def column_sums(part: Tensor, rows: Tensor | None, shift: Tensor | None) -> Tensor:
        scaled = part.to(torch.promote_types(part.dtype, torch.float32)) / temperature
        if shift is not None:
            scaled -= (scaled + shift).logsumexp(1, keepdim=True)
        if rows is not None:
            scaled.masked_fill_(~rows[:, None], -math.inf)
        return scaled.logsumexp(0)

    shift = None
    for _ in range(3):
        sums = batch.logsumexp([column_sums(*pair, shift) for pair in zip(logits, present, strict=True)])
        shift = -sums.masked_fill(sums == -math.inf, 0)  # A batch may have no masked patch at all.
    assert shift is not None
    return shift


def koleo(features: Tensor, group: int) -> Tensor:
    """Of (views, images, width) features: each view's mean of -log(the distance to the nearest other image)."""
    terms = []
    for x in F.normalize(features, dim=-1, eps=1e-8).tensor_split(-(-features.shape[1] // group), 1):
        itself = torch.eye(x.shape[1], dtype=torch.bool, device=x.device)
        nearest = (x @ x.mT).masked_fill(itself, -2).argmax(-1)
        distances = (x - x.gather(1, nearest[..., None].expand_as(x)) + 1e-8).norm(dim=-1)
        terms.append(-(distances + 1e-8).log() * (x.shape[1] > 1))
    return torch.cat(terms, 1).mean(1)


def resized_features(grid: Tensor, size: Sequence[int]) -> Tensor:
    return F.interpolate(grid.permute(0, 3, 1, 2), tuple(size), mode="bicubic").permute(0, 2, 3, 1)


def gram_loss(grid: Tensor, anchor: Tensor, clamp: str) -> Tensor:
    """For each (h, w, width) grid: the mean squared difference of its patches' cosines from the anchor's."""
    anchor = resized_features(anchor, grid.shape[1:3])
    our_patches = F.normalize(grid.flatten(1, 2), dim=-1)
    their_patches = F.normalize(anchor.flatten(1, 2), dim=-1)
    ours = our_patches @ our_patches.mT
    theirs = their_patches @ their_patches.mT
    if clamp == "both":
        ours = ours.relu()
    if clamp != "none":
        theirs = theirs.relu()
    return (ours - theirs).square().mean((1, 2))


class _Head(Stage):
    """Scores the class features, the masked patches, or both."""

    def __init__(self, name: str, head: PrototypeHead, classes: bool, patches: bool, keep_grid: bool) -> None:
        super().__init__(name, {name: head}, None if classes else "global")
        self.classes = classes
        self.patches = patches
        self.keep_grid = keep_grid

    def run(self, stream: str, flow: Flow) -> Flow:
        written = {}
        if self.classes:
            written[stream] = self.compute(flow[stream])
        if self.classes and stream == "global":
            written[FEATURES] = flow[stream].clone()
        if self.patches and stream == "global" and PLACES in flow:
            written[PATCHES] = self.compute(flow[GRID].flatten(0, 2).index_select(0, flow[PLACES]))
        return written

    def spent(self, stream: str) -> tuple[str, ...]:
        if self.patches and stream == "global" and not self.keep_grid:
            return (GRID,)
        return ()


def _default_options(scale: Scale) -> Table:
    if scale.imagenet:
        hidden_dim = 2048
    elif scale.small and not scale.pretrained:
        hidden_dim = 512
    else:
        hidden_dim = 1024
    bottleneck_dim = 128 if scale.small else 256
    prototypes = default_prototypes(scale)
    return {
        "hidden_dim": hidden_dim,
        "bottleneck_dim": bottleneck_dim,
        "out_dim": prototypes,
        "patch_bottleneck_dim": bottleneck_dim,
        "patch_out_dim": prototypes,
        "gram_ramp_steps": min(1000, math.ceil(scale.steps / 20)),
        # New heads give every image nearly the same logits. A centre takes a long run to undo that.
        "targets": "centering" if scale.imagenet and not scale.pretrained else "sinkhorn",
        "freeze_last_layer_steps": min(_EPOCH, scale.steps // 100),
        "final_teacher_temperature": scale.between(0.04, 0.07),
        "temperature_warmup_steps": min(30 * _EPOCH, math.ceil(0.3 * scale.steps)),
        "projection_lr_factor": scale.between(1.0, 0.2),
        # Early on, KoLeo does most to tell the images apart.
        "koleo_weight": scale.between(0.3, 0.1) if scale.small and not scale.pretrained else 0.1,
    }


def _default_views(scale: Scale) -> Table:
    views = _CROPS | {"local_size": default_local_size(scale)}
    if not scale.small:
        views |= _BLUR
    elif not scale.pretrained:
        views["area"] = (0.5, 1.0)
    if scale.small or scale.images < 100_000:
        views["local_crops"] = 0
    return views


def _default_optimizer(scale: Scale) -> Table:
    adamw = {
        "lr": scale.between(3e-3, 2e-3),
        "scaling": "sqrt",
        "final_lr": 1e-6,
        "weight_decay": 0.04,
        "final_weight_decay": scale.between(0.04, 0.4),
    }
    if scale.pretrained:
        adamw["lr"] = scale.between(4e-4, 2e-4)
    optimizer = scale.optimizer_settings(adamw) | {"clip": 3.0, "clip_by": "network"}
    if scale.imagenet:
        optimizer |= {"layer_decay": 0.9, "warmup_from_zero": True}
    return optimizer


class Dinov2(Method[Dinov2Options]):
    """A student on masked global views and on local ones matches its moving average on the unmasked global ones."""

    name = "dinov2"
    Options = Dinov2Options
    families = ("vit", "eva", "hybrid")
    exported = "teacher"
    coupled = (FEATURES,)
    has_kinks = True
    shown_options = ("targets", "patch_head", "out_dim")

    @classmethod
    def default_backbone(cls, images: int, size: tuple[int, int]) -> str:
        # A plain ViT's class token needs a far longer run to beat raw pixels.
        return "vit_mini_stem" if is_small(size) else "vit_small_patch16_224"

    @classmethod
    def defaults(cls, scale: Scale) -> Table:
        return {
            "method": _default_options(scale),
            "teacher": {"momentum": scale.momentum(0.992)},
            "backbone": {"drop_path": 0.3 if scale.imagenet else 0.0},
            "views": _default_views(scale),
            "optimizer": _default_optimizer(scale),
        }

    @classmethod
    def recipes(cls) -> dict[str, Table]:
        method = Dinov2Options().model_dump(
            include={"hidden_dim", "bottleneck_dim", "out_dim", "targets", "freeze_last_layer_steps"}
            | {"final_teacher_temperature", "temperature_warmup_steps", "projection_lr_factor"}
            | {"patch_bottleneck_dim", "patch_out_dim"}
        )
        optimizer = {
            "name": "adamw",
            "scaling": "sqrt",
            "final_lr": 1e-6,
            "weight_decay": 0.04,
            "warmup_from_zero": True,
        }
        both = {
            "method": method,
            "data": IMAGENET_DATA,
            "views": IMAGENET_SIZE | IMAGENET_COLOUR | _CROPS | _BLUR,
            "optimizer": optimizer | {"clip": 3.0, "clip_by": "network"},
        }
        heads = {"patch_head": "separate", "bottleneck_dim": 384, "out_dim": 131072, "patch_out_dim": 131072}
        # The published rates are for a batch of 1,024, and so twice these.
        short = {
            "backbone": {"name": "vit_large_patch16_224", "args": {"init_values": 1e-5}, "drop_path": 0.3},
            "teacher": {"momentum": 0.992},
            "views": {"local_size": (96, 96)},
            "train": {"steps": 100 * _EPOCH, "batch_size": 2048},
            "optimizer": {"lr": 2e-3, "warmup": 10 / 100, "layer_decay": 0.9, "final_weight_decay": 0.4},
        }
        long = {
            "method": heads | {"targets": "sinkhorn", "koleo_group": 32},
            "backbone": {"name": "vit_large_patch14_swiglu", "drop_path": 0.4},
            "teacher": {"momentum": 0.994},
            "views": {"local_size": (98, 98)},
            "train": {"steps": 500 * _EPOCH, "batch_size": 3072},
            "optimizer": {"lr": 1e-4, "warmup": 80 / 500, "layer_decay": 1.0, "final_weight_decay": 0.2},
        }
        return {"dinov2-short": merge(both, short), "dinov2-long": merge(both, long)}

    @classmethod
    def panels(cls, settings: Settings, findings: Findings) -> Sequence[Panel]:
        entropy = {"teacher_batch_entropy": "of the batch", "teacher_entropy": "of one image"}
        uniform = math.log(settings.method["out_dim"])
        return [
            Panel(
                "Class terms",
                "Each falls as the student matches its teacher.",
                {"global_loss": "global", "local_loss": "local"},
            ),
            Panel(
                "Patch term",
                "It falls as masked patches are predicted from their surroundings.",
                {"patch_loss": "patches"},
            ),
            Panel("KoLeo term", "It falls as images move apart, and rises in a collapse.", {"koleo_loss": "KoLeo"}),
            Panel("Gram term", "How far the similarities among patches are from the anchor's.", {"gram_loss": "Gram"}),
            Panel(
                "Teacher entropy", "The gap is what the teacher knows about each image.", entropy, {"uniform": uniform}
            ),
        ]

    @classmethod
    def backbone_args(cls, family: str) -> dict[str, Any]:
        if family == "eva":
            return {"global_pool": "token"}  # timm's DINOv3 averages its patches.
        return {}

    def concerns(self) -> Sequence[str]:
        options = self.options
        steps = self.timeline.steps
        counts = {
            "freeze_last_layer_steps": options.freeze_last_layer_steps,
            "temperature_warmup_steps": options.temperature_warmup_steps,
        }
        if options.gram_weight:
            counts |= {"gram_from": options.gram_from, "gram_ramp_steps": options.gram_ramp_steps}
        found = [
            f"method.{name} = {count:,} is over the run's {steps:,} steps."
            for name, count in counts.items()
            if count > steps
        ]
        if self._averages:
            found.append("This backbone averages its patches, so the class terms act on that mean and not on a token.")
        return found

    def ignored_settings(self) -> set[str]:
        options = self.options
        idle: set[str] = set()
        if not options.gram_weight:
            idle |= {name for name in Dinov2Options.model_fields if name.startswith("gram_")} - {"gram_weight"}
        if options.patch_head == "shared":
            idle |= {"patch_bottleneck_dim", "patch_out_dim"}
        if options.targets == "sinkhorn":
            idle.add("center_momentum")
        return super().ignored_settings() - LOCAL_VIEW_SETTINGS | {f"method.{name}" for name in idle}

    def build(self, backbone: Adaptor) -> None:
        assert isinstance(backbone, ViTAdaptor)
        options = self.options
        settings = self.settings
        shared = options.patch_head == "shared"
        if options.gram_weight and options.gram_anchor_step > options.gram_from:
            raise InputError("method.gram_anchor_step must not come after method.gram_from")
        if options.gram_weight and not (options.gram_anchor_step or settings.backbone.init):
            raise InputError("Gram anchoring needs a trained anchor; give --init, or set method.gram_anchor_step")
        self.masks = BatchMasks(backbone.grid, 2 * settings.train.batch_size, options.masked_views, options.mask_ratio)
        self._averages = backbone.model.global_pool != "token" and backbone.family != "hybrid"
        self.summarises_targets = options.targets == "sinkhorn"
        backbone.level_drop_path(settings.backbone.drop_path)
        backbone.fix_register_positions(zero=not settings.backbone.init)

        def head(name: str, bottleneck: int, prototypes: int, classes: bool, patches: bool) -> Stage:
            widths = backbone.width, options.hidden_dim, options.hidden_dim, bottleneck
            scorer = PrototypeHead(widths, prototypes, batch_norm=False, learn_gain=True, fast=backbone.fast)
            return _Head(name, scorer, classes, patches, keep_grid=options.gram_weight > 0)

        stages = [
            *backbone.masked_stages("global"),
            head("head", options.bottleneck_dim, options.out_dim, True, shared),
        ]
        if not shared:
            stages.append(head("patch_head", options.patch_bottleneck_dim, options.patch_out_dim, False, True))
        self.student = Network(stages)
        self.teacher = Network([*self._anchor(backbone), *(stage.as_teacher() for stage in stages)], "teacher")
        if not self.summarises_targets:
            self.state = {
                "class_center": torch.zeros(options.out_dim),
                "patch_center": torch.zeros(options.out_dim if shared else options.patch_out_dim),
            }

    def _anchor(self, backbone: ViTAdaptor) -> list[Stage]:
        if not self.options.gram_weight:
            return []
        size = backbone.size[0] * self.options.gram_zoom, backbone.size[1] * self.options.gram_zoom
        anchor = type(backbone)(backbone.model, size, fast=backbone.fast, prefix="anchor")
        stages = [stage.as_teacher() for stage in anchor.stages(grid=True)]
        for stage in stages:
            stage.only = ANCHOR
            stage.beside = stage.name.replace("anchor", "backbone", 1)
        return stages

    def views(self) -> Sequence[ViewGroup]:
        both: tuple[Role, ...] = ("first", "second")
        local: tuple[Role, ...] = ("local",)
        groups = [ViewGroup("global", both), ViewGroup("local", local * self.settings.views.local_crops)]
        if self.options.gram_weight:
            groups.append(ViewGroup("anchor", both, "global", self.options.gram_zoom))
        return [group for group in groups if group.roles]

    def phase(self, step: int) -> Hashable:
        """Whether the anchor is in use."""
        return self.options.gram_weight > 0 and step >= self.options.gram_from

    def _masked(self, context: Context, like: Tensor) -> Flow:
        hidden = self.masks.of(context)
        places = np.flatnonzero(hidden)
        weights = 1 / hidden.sum(1)[places // hidden.shape[1]]
        padding = 0, max(0, self.masks.room(len(hidden)) - len(places))
        return {
            hidden_in("global"): context.tensor(hidden),
            PLACES: context.tensor(np.pad(places, padding)),
            WEIGHTS: context.tensor(np.pad(weights, padding), like.dtype),
        }

    def teacher_input(self, views: Flow, context: Context) -> Flow:
        masked = self._masked(context, views["global"])
        flow = {"global": self.normalise(views["global"]), PLACES: masked[PLACES], WEIGHTS: masked[WEIGHTS]}
        if self.phase(context.step):
            flow[ANCHOR] = self.normalise(views["anchor"])
        return flow

    def student_input(self, views: Flow, guide: Flow, context: Context) -> Flow:
        crops = {size: self.normalise(views[size]) for size in ("global", "local") if size in views}
        return crops | self._masked(context, views["global"])

    def passes(self, flow: Flow) -> list[Flow]:
        """The global pass comes last, since only it uses the mask token."""
        global_pass = {name: x for name, x in flow.items() if name != "local"}
        if "local" not in flow:
            return [global_pass]
        return [{"local": flow["local"]}, global_pass]

    def coupled_input(self, flow: Flow) -> Flow:
        return {name: flow[name] for name in ("global", hidden_in("global"))}

    def teacher_temperature(self, step: int) -> float:
        options = self.options
        progress = min(1.0, step / max(options.temperature_warmup_steps - 1, 1))
        return options.teacher_temperature + progress * (
            options.final_teacher_temperature - options.teacher_temperature
        )

    def anchoring(self, step: int) -> float:
        """How far Gram anchoring has set in, from 0 to 1."""
        if not self.phase(step):
            return 0.0
        progress = min(1.0, (step - self.options.gram_from) / self.options.gram_ramp_steps)
        return (1 - math.cos(math.pi * progress)) / 2

    def summarise_targets(self, targets: Sequence[Flow], batch: WholeBatch, step: int) -> Flow:
        temperature = self.teacher_temperature(step)
        return {
            "class_shift": sinkhorn_shift([t["global"] for t in targets], [None] * len(targets), temperature, batch),
            "patch_shift": sinkhorn_shift(
                [t[PATCHES] for t in targets], [t[WEIGHTS] > 0 for t in targets], temperature, batch
            ),
        }

    def shift(self, kind: str, target: Flow, step: int) -> Tensor:
        """The targets are softmax(logits / temperature + this)."""
        if self.summarises_targets:
            return target[f"{kind}_shift"]
        return self.state[f"{kind}_center"] / -self.teacher_temperature(step)

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        images = len(context)
        step = context.step
        scaled = target["global"] / self.teacher_temperature(step)
        q = (scaled + self.shift("class", target, step)).softmax(-1).unflatten(0, (2, images))

        totals = self._class_terms(output, q, step)
        statistics = {}
        if "global" in output:
            totals["patch"] = self._patch_term(output, target, step)
            statistics = self._statistics(target, q)
            if self.options.gram_weight:
                totals["gram"] = self._gram_term(output, target, q, step)
        return Loss({f"{name}_loss": Sum(total, images) for name, total in totals.items()}, statistics)

    def _class_terms(self, output: Flow, q: Tensor, step: int) -> dict[str, Tensor]:
        """The terms of the global and the local views, as far as this pass has them. `q` holds the targets."""
        images = q.shape[1]
        pairs = 2 + 2 * self.settings.views.local_crops
        weights = {"global": 1, "local": 1 + self.anchoring(step) * (self.options.gram_local_weight - 1)}
        terms = {}
        for size, weight in weights.items():
            if size in output:
                logits = output[size].unflatten(0, (-1, images)) / self.options.student_temperature
                terms[size] = weight / pairs * class_loss(logits, q, same_views=size == "global")
        return terms

    def _patch_term(self, output: Flow, target: Flow, step: int) -> Tensor:
        shift = self.shift("patch", target, step)
        temperatures = (self.options.student_temperature, self.teacher_temperature(step))
        total = soft_cross_entropy(
            output[PATCHES], target[PATCHES], shift, target[WEIGHTS], temperatures, self.settings.runtime.fast
        )
        return self.options.patch_weight / 2 * total

    def _gram_term(self, output: Flow, target: Flow, like: Tensor, step: int) -> Tensor:
        if not self.phase(step):
            return like.new_zeros(())
        gram = gram_loss(output[GRID], target[grid_of(ANCHOR)], self.options.gram_clamp)
        return self.options.gram_weight * self.anchoring(step) / 2 * gram.sum()

    def _statistics(self, target: Flow, q: Tensor) -> dict[str, Sum]:
        views = len(target["global"])
        found = {"teacher_entropy": Sum(torch.special.entr(q).sum(), views), "prototype_use": Sum(q.sum((0, 1)), views)}
        if self.state:
            present = (target[WEIGHTS] > 0).to(q.dtype)
            found["class_center"] = Sum(target["global"].sum(0), views)
            found["patch_center"] = Sum(present @ target[PATCHES], present.sum())
            found["masked_patches"] = Sum(present.sum(), views)
        return found

    def batch_loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        spread = koleo(output[FEATURES].unflatten(0, (2, len(context))), self.options.koleo_group).sum()
        return Loss({"koleo_loss": Sum(self.options.koleo_weight * spread * len(context), len(context))})

    def resting_parameters(self, step: int) -> tuple[str, ...]:
        if step < self.options.freeze_last_layer_steps:
            return ("head.last_layer.", "patch_head.last_layer.")
        return ()

    def rate_factor(self, name: str) -> float:
        """The last norm has the full rate, and the last block one step of decay less."""
        if name.startswith(("head.", "patch_head.")):
            return super().rate_factor(name)
        if name.startswith(("backbone.norm.", "backbone.fc_norm.")):
            return 1.0
        factor = self.settings.optimizer.layer_decay * self.block_rates.get(name, min(self.block_rates.values()))
        if name.startswith("backbone.patch_embed."):
            factor *= self.options.projection_lr_factor
        return factor

    def teacher_copies(self, step: int) -> Mapping[str, str]:
        options = self.options
        done = step + 1
        refreshes, rest = divmod(done - options.gram_from, options.gram_refresh_every)
        due = done == options.gram_anchor_step or (rest == 0 and 1 <= refreshes <= options.gram_refreshes)
        if options.gram_weight and due:
            return {"anchor.": "backbone."}
        return {}

    def update(self, statistics: Mapping[str, Tensor]) -> None:
        for name, center in self.state.items():
            # A batch without a masked patch leaves the patches' centre where it is.
            seen = statistics["masked_patches"].sign() if name == "patch_center" else 1
            center += (1 - self.options.center_momentum) * seen * (statistics[name] - center)

    def extra_metrics(self, statistics: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {"teacher_batch_entropy": torch.special.entr(statistics["prototype_use"]).sum()}

    def symptom(self, metrics: Mapping[str, float]) -> Symptom | None:
        one = metrics["teacher_entropy"]
        batch = metrics["teacher_batch_entropy"]
        if batch < 0.2 * math.log(min(self.options.out_dim, self.settings.train.batch_size)):
            finding = f"the teacher sends all images to the same few prototypes (batch entropy {batch:.2f})"
            return Symptom(finding, "--set method.targets=sinkhorn")
        if batch - one < 0.02:
            return Symptom(f"the teacher gives every image the same distribution (entropy {one:.2f})", "a lower --lr")
        return None
