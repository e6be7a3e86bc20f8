"""What the methods that reconstruct hidden patches share, whether as pixels or as a teacher's features."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.config.defaults import Scale, is_small
from tutee.config.limits import MOST_BLOCKS
from tutee.config.presets import GEOMETRY_ONLY, IMAGENET_DATA, IMAGENET_SIZE
from tutee.config.settings import Count, Section, Settings
from tutee.config.tables import Table
from tutee.data.augment.draws import ViewGroup
from tutee.methods import masks
from tutee.methods.assessment import Findings, Panel, Verdict
from tutee.methods.base import Loss, Method, Sum, Validation
from tutee.methods.frozen_teacher import FROZEN_GRID, FrozenTeacher
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.backbones.vit import VISIBLE, ViTAdaptor, take
from tutee.nets.decoders import FEATURES, WANTED, Bridge, EncoderNorm, patch_decoder, patchify, unpatchify, xavier
from tutee.nets.stage import Context, Flow, Network, Stage
from tutee.system.errors import InputError


class MaskedOptions(Section):
    """What is hidden, what is reconstructed, and the decoder."""

    mask_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """Share of the patches that is hidden."""
    target: Literal["pixels", "ema", "teacher"] = "pixels"
    """What to reconstruct: pixels, the EMA encoder's features, or those of `--teacher` (a DINO or CLIP model)."""
    normalise_pixels: bool = True
    """Standardise each target patch by its own mean and deviation."""
    decoder_dim: Count = 512
    """Width of the decoder."""
    decoder_depth: Annotated[int, Field(gt=0, le=MOST_BLOCKS)] = 8
    """Its number of blocks."""
    decoder_heads: Count = 16
    """Its number of attention heads."""


Own = TypeVar("Own", bound=MaskedOptions)

PUBLISHED_TRAINING: Table = {
    "views": IMAGENET_SIZE | {"area": (0.2, 1.0)},
    "train": {"epochs": 800, "batch_size": 4096},
    "optimizer": {"name": "adamw", "lr": 1.5e-4, "betas": (0.9, 0.95), "warmup": 40 / 800, "weight_decay": 0.05},
}


def reconstruction_defaults(scale: Scale) -> Table:
    adamw = {"lr": scale.adamw_lr(1.6e-2, 1.5e-4), "betas": (0.9, 0.95), "weight_decay": 0.05}
    return {
        "views": GEOMETRY_ONLY | {"area": (0.6 if scale.small else 0.2, 1.0)},
        "optimizer": scale.optimizer_settings(adamw) | {"warmup": 0.05},
    }


def reconstruction_verdict(findings: Findings, better: bool, figures: str) -> Verdict:
    """kNN accuracy says little about these methods, so they are judged by their reconstruction."""
    advice = "judge its features with `tutee eval --probe finetune`"
    if findings.faded:
        advice = "its pooled feature barely varies, so use it only after fine-tuning"
    images = "held-out" if findings.held_out else "training"
    details = f"on {images} images {figures}; {advice}."
    if not better:
        return Verdict("unsure", f"It does not reconstruct better than its baseline yet: {details}")
    return Verdict("unsure" if findings.faded else "good", f"It learnt to reconstruct: {details}")


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.mean(-1, keepdim=True), (x.var(-1, keepdim=True) + 1e-6).sqrt()


def standardise(x: Tensor) -> Tensor:
    mean, deviation = moments(x)
    return (x - mean) / deviation


class Masked(Method[Own]):
    """What MAE and HPM share: everything but the choice of the mask."""

    families = ("vit", "eva")
    trains_pooled = False
    shown_options: ClassVar[tuple[str, ...]] = ("target", "decoder_dim")
    decoders: tuple[str, ...] = ("decoder",)

    @classmethod
    def default_backbone(cls, images: int, size: tuple[int, int]) -> str:
        if is_small(size):
            return "vit_mini"
        if images < 500_000:
            return "vit_small_patch16_224"
        return "vit_base_patch16_224"

    @classmethod
    def defaults(cls, scale: Scale) -> Table:
        if scale.imagenet:
            decoder = {"decoder_dim": 512, "decoder_depth": 8, "decoder_heads": 16}
        elif scale.small:
            decoder = {"decoder_dim": 64, "decoder_depth": 2, "decoder_heads": 2}
        else:
            decoder = {"decoder_dim": 256, "decoder_depth": 4, "decoder_heads": 8}
        momentum = scale.momentum(0.999)
        return reconstruction_defaults(scale) | {
            "method": decoder | {"target": "teacher" if scale.frozen_teacher else "pixels"},
            "teacher": {
                "ramp": "linear",
                "ramp_epochs": round(min(100.0, scale.epochs), 4),
                "momentum": momentum,
                "final_momentum": round(1 - (1 - momentum) / 10, 6),
            },
        }

    @classmethod
    def recipes(cls) -> dict[str, Table]:
        return {
            f"{cls.name}-vit-base": {
                "method": {"decoder_dim": 512, "decoder_depth": 8, "decoder_heads": 16},
                "backbone": {"name": "vit_base_patch16_224"},
                "teacher": {"momentum": 0.999, "final_momentum": 0.9999, "ramp": "linear", "ramp_epochs": 100.0},
                "data": IMAGENET_DATA,
                **PUBLISHED_TRAINING,
            }
        }

    @classmethod
    def panels(cls, settings: Settings, findings: Findings) -> Sequence[Panel]:
        series = {"reconstruction_loss": "decoder", "mean_prediction_loss": "predicting the mean"}
        return [Panel("Reconstruction", "Error on the hidden patches. Lower is better.", series)]

    @classmethod
    def verdict(cls, findings: Findings) -> Verdict | None:
        ours = findings.scores.get("reconstruction_loss")
        theirs = findings.scores.get("mean_prediction_loss")
        if not (ours and theirs):
            return None
        figures = f"the loss is {ours:.3f}, against {theirs:.3f} for predicting the mean"
        return reconstruction_verdict(findings, ours < 0.98 * theirs, figures)

    def ignored_settings(self) -> set[str]:
        ignored = super().ignored_settings()
        if self.options.target != "pixels":
            ignored.add("method.normalise_pixels")
        return ignored

    def build(self, backbone: Adaptor) -> None:
        assert isinstance(backbone, ViTAdaptor)
        options = self.options
        self.grid = backbone.grid
        self.patch = backbone.patch
        self.patches = math.prod(self.grid)
        self.extra = backbone.model.num_prefix_tokens
        self.hidden = self.patches - self.visible_count()
        if not 1 < self.hidden < self.patches:
            raise InputError(
                f"method.mask_ratio {options.mask_ratio} hides {self.hidden} of {self.patches} patches; "
                "use a larger size or smaller patches"
            )
        if options.decoder_dim % options.decoder_heads:
            raise InputError(
                f"method.decoder_dim {options.decoder_dim} is not a multiple of "
                f"method.decoder_heads {options.decoder_heads}"
            )
        if not self.settings.backbone.init:
            _start_as_published(backbone.model)
        backbone.fix_positions(sine=not self.settings.backbone.init)

        self.frozen = None
        if options.target == "teacher":
            self.frozen = FrozenTeacher.with_grid(self.pretrained_teacher(), self.settings, self.grid)
            values = self.frozen.grid_width
        elif options.target == "ema":
            values = backbone.model.embed_dim
        else:
            values = math.prod(self.patch) * self.settings.data.channels
        encoder = [*backbone.encoder(), EncoderNorm(backbone)]
        stages = [*encoder, Bridge(backbone, options.decoder_dim, self.decoders)]
        for stream in self.decoders:
            stages += patch_decoder(
                backbone,
                stream,
                options.decoder_dim,
                options.decoder_depth,
                options.decoder_heads,
                values,
                average=stream != "decoder",
            )
        self.student = Network(stages)

        teacher = self.averaged(stages, len(encoder))
        for stage in teacher:
            if isinstance(stage, EncoderNorm):
                stage.keep_features = options.target == "ema"
        if self.frozen:
            teacher = [*self.frozen.stages, *teacher]
        if teacher:
            self.teacher = Network(teacher, "teacher")

    def visible_count(self) -> int:
        return masks.visible_count(self.patches, self.options.mask_ratio)

    def averaged(self, stages: list[Stage], encoder: int) -> list[Stage]:
        """The EMA teacher's stages."""
        if self.options.target != "ema":
            return []
        return [stage.as_teacher() for stage in stages[:encoder]]

    def mask(self, guide: Flow, context: Context) -> Tensor:
        """(images, patches), true where hidden."""
        return context.tensor(masks.random_mask(context.uniform("mask", self.patches), self.options.mask_ratio))

    def views(self) -> Sequence[ViewGroup]:
        return [ViewGroup("image", ("first",))]

    def teacher_input(self, views: Flow, context: Context) -> Flow:
        flow = {}
        if self.options.target == "ema" or self.guides:
            flow["image"] = self.normalise(views["image"])
        if self.frozen:
            flow |= self.frozen.input(views["image"])
        return flow

    def student_input(self, views: Flow, guide: Flow, context: Context) -> Flow:
        order = self.mask(guide, context).int().argsort(dim=1, stable=True)  # Visible first, each in reading order.
        visible = order[:, : -self.hidden]
        hidden = order[:, -self.hidden :]
        images = self.normalise(views["image"])
        flow = {"image": images, VISIBLE: visible, WANTED: hidden + self.extra}
        if self.options.target == "pixels":
            flow["_pixels"] = take(patchify(images, self.patch), hidden)
        return flow

    def patch_losses(self, output: Flow, target: Flow) -> tuple[Tensor, Tensor]:
        """(images, hidden) reconstruction losses, and those of predicting the mean."""
        if self.options.target == "pixels":
            wanted = output["_pixels"]
            if self.options.normalise_pixels:
                wanted = standardise(wanted)
            return (output["decoder"] - wanted).square().mean(-1), wanted.square().mean(-1)
        features = target[FROZEN_GRID].flatten(1, 2) if self.frozen else target[FEATURES]
        wanted = F.normalize(take(features, output[WANTED] - self.extra), dim=-1)

        def distance(guess: Tensor) -> Tensor:
            return (F.normalize(guess, dim=-1) - wanted).square().sum(-1)

        return distance(output["decoder"]), distance(wanted.mean(1, keepdim=True))

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        return self.score(*self.patch_losses(output, target), output)

    def score(self, losses: Tensor, of_mean: Tensor, output: Flow) -> Loss:
        count = losses.numel()
        return Loss(
            {"reconstruction_loss": Sum(losses.sum(), count)}, {"mean_prediction_loss": Sum(of_mean.sum(), count)}
        )

    def validate(self, images: Tensor, context: Context) -> Validation:
        views = {"image": images}
        target = {}
        if self.teacher:
            target = self.teacher(self.teacher_input(views, context), context)
        output = self.student(self.student_input(views, {}, context), context)  # No guide: a plain random mask.
        return self.review(images, output, target, context)

    def review(self, images: Tensor, output: Flow, target: Flow, context: Context) -> Validation:
        loss = self.loss(output, target, context)
        pictures = {"original": images, "masked": self.with_patches(images, output[WANTED] - self.extra, 0.5)}
        if self.options.target == "pixels":
            predicted = output["decoder"]
            if self.options.normalise_pixels:
                mean, deviation = moments(output["_pixels"])
                predicted = predicted * deviation + mean
            scale = predicted.new_tensor(self.settings.data.std).repeat(math.prod(self.patch))
            shift = predicted.new_tensor(self.settings.data.mean).repeat(math.prod(self.patch))
            pictures["reconstruction"] = self.with_patches(
                images, output[WANTED] - self.extra, predicted * scale + shift
            )
        return Validation(loss.terms | loss.statistics, pictures)

    def with_patches(self, images: Tensor, numbers: Tensor, values: Any) -> Tensor:
        """The images with some patches replaced."""
        patches = patchify(images, self.patch)
        return unpatchify(
            patches.scatter(1, numbers[..., None].expand(-1, -1, patches.shape[2]), values), self.grid, self.patch
        )


def _start_as_published(model: Any) -> None:
    xavier(model)
    nn.init.xavier_uniform_(model.patch_embed.proj.weight.view(model.embed_dim, -1))
    if model.cls_token is not None:
        nn.init.normal_(model.cls_token, std=0.02)
