"""Masked autoencoding (He et al. 2022): reconstruct hidden patches, as pixels or as a teacher's features."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.config.settings import Count, Section
from tutee.data.draws import ViewGroup
from tutee.errors import InputError
from tutee.methods import masks
from tutee.methods.base import Loss, Method, Sum, Validation
from tutee.nets.adaptor import Adaptor
from tutee.nets.decoders import FEATURES, WANTED, Bridge, EncoderNorm, patch_decoder, patchify, unpatchify, xavier
from tutee.nets.stage import Context, Flow, Network, Stage
from tutee.nets.vit import VISIBLE, ViTAdaptor, take
from tutee.pretrained.frozen import FROZEN_GRID, Frozen


class MaskedOptions(Section):
    mask_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.75
    """Share of the patches that is hidden."""
    target: Literal["pixels", "ema", "teacher"] = "pixels"
    """What to reconstruct: pixels, the EMA encoder's features, or those of `--teacher` (a DINO or CLIP model)."""
    normalise_pixels: bool = True
    """Standardise each target patch by its own mean and deviation."""
    decoder_dim: Count = 512
    """Width of the decoder."""
    decoder_depth: Count = 8
    """Its number of blocks."""
    decoder_heads: Count = 16
    """Its number of attention heads."""


class MaeOptions(MaskedOptions):
    mask: Literal["random", "block", "regular"] = "random"
    """Leave visible: random patches, one rectangle, or one patch of each 2x2 cell."""


Own = TypeVar("Own", bound=MaskedOptions)


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.mean(-1, keepdim=True), (x.var(-1, keepdim=True) + 1e-6).sqrt()


def standardise(x: Tensor) -> Tensor:
    mean, deviation = moments(x)
    return (x - mean) / deviation


class Masked(Method[Own]):
    """What MAE and HPM share: everything but the choice of the mask."""

    families = ("vit",)
    trains_pooled = False
    decoders: tuple[str, ...] = ("decoder",)

    def build(self, backbone: Adaptor) -> None:
        assert isinstance(backbone, ViTAdaptor)
        o, self.grid, self.patch = self.options, backbone.grid, backbone.patch
        self.patches, self.extra = math.prod(self.grid), backbone.model.num_prefix_tokens
        self.hidden = self.patches - self.visible_count()
        if not 1 < self.hidden < self.patches:
            raise InputError(
                f"method.mask_ratio {o.mask_ratio} hides {self.hidden} of {self.patches} patches; "
                "use a larger size or smaller patches"
            )
        if o.decoder_dim % o.decoder_heads:
            raise InputError(
                f"method.decoder_dim {o.decoder_dim} is not a multiple of method.decoder_heads {o.decoder_heads}"
            )
        if not self.settings.backbone.init:
            _start_as_published(backbone.model)
        backbone.fix_positions(sine=not self.settings.backbone.init)

        self.frozen = (
            Frozen.with_grid(self.pretrained_teacher(), self.settings, self.grid) if o.target == "teacher" else None
        )
        widths = {"pixels": math.prod(self.patch) * self.settings.data.channels, "ema": backbone.model.embed_dim}
        values = self.frozen.grid_width if self.frozen else widths[o.target]
        encoder = [*backbone.encoder(), EncoderNorm(backbone)]
        stages = [*encoder, Bridge(backbone, o.decoder_dim, self.decoders)]
        for stream in self.decoders:
            stages += patch_decoder(
                backbone, stream, o.decoder_dim, o.decoder_depth, o.decoder_heads, values, average=stream != "decoder"
            )
        self.student = Network(stages)
        averaged = self.averaged(stages, len(encoder))
        for stage in averaged:
            if isinstance(stage, EncoderNorm):
                stage.keep_features = o.target == "ema"
        teacher = [*(self.frozen.stages if self.frozen else ()), *averaged]
        self.teacher = Network(teacher, "teacher") if teacher else None

    def visible_count(self) -> int:
        return masks.visible_count(self.patches, self.options.mask_ratio)

    def averaged(self, stages: list[Stage], encoder: int) -> list[Stage]:
        """The EMA teacher's stages."""
        return [stage.as_teacher() for stage in stages[:encoder]] if self.options.target == "ema" else []

    def mask(self, guide: Flow, context: Context) -> Tensor:
        """(images, patches), true where hidden."""
        return context.tensor(masks.random_mask(context.uniform("mask", self.patches), self.options.mask_ratio))

    def views(self) -> Sequence[ViewGroup]:
        return [ViewGroup("image", ("first",))]

    def teacher_input(self, views: Flow, context: Context) -> Flow:
        averaged = {"image": self.normalise(views["image"])} if self.options.target == "ema" or self.guides else {}
        return averaged | (self.frozen.input(views["image"]) if self.frozen else {})

    def student_input(self, views: Flow, guide: Flow, context: Context) -> Flow:
        order = self.mask(guide, context).int().argsort(dim=1, stable=True)  # Visible first, each in reading order.
        visible, hidden = order[:, : -self.hidden], order[:, -self.hidden :]
        images = self.normalise(views["image"])
        flow = {"image": images, VISIBLE: visible, WANTED: hidden + self.extra}
        return flow | (
            {"_pixels": take(patchify(images, self.patch), hidden)} if self.options.target == "pixels" else {}
        )

    def patch_losses(self, output: Flow, target: Flow) -> tuple[Tensor, Tensor]:
        """(images, hidden) reconstruction losses, and those of predicting the mean."""
        if self.options.target == "pixels":
            wanted = standardise(output["_pixels"]) if self.options.normalise_pixels else output["_pixels"]
            return (output["decoder"] - wanted).square().mean(-1), wanted.square().mean(-1)
        features = target[FROZEN_GRID].flatten(1, 2) if self.frozen else target[FEATURES]
        wanted = F.normalize(take(features, output[WANTED] - self.extra), dim=-1)
        guesses = output["decoder"], wanted.mean(1, keepdim=True)
        predicted, mean = ((F.normalize(guess, dim=-1) - wanted).square().sum(-1) for guess in guesses)
        return predicted, mean

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        return self.score(*self.patch_losses(output, target), output)

    def score(self, losses: Tensor, of_mean: Tensor, output: Flow) -> Loss:
        count = losses.numel()
        return Loss(
            {"reconstruction_loss": Sum(losses.sum(), count)}, {"mean_prediction_loss": Sum(of_mean.sum(), count)}
        )

    def validate(self, images: Tensor, context: Context) -> Validation:
        views = {"image": images}
        target = self.teacher(self.teacher_input(views, context), context) if self.teacher else {}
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
            data = self.settings.data
            scale, shift = (
                predicted.new_tensor(values).repeat(math.prod(self.patch)) for values in (data.std, data.mean)
            )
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


class Mae(Masked[MaeOptions]):
    name = "mae"
    Options = MaeOptions

    def visible_count(self) -> int:
        o = self.options
        if o.mask == "regular" and (o.mask_ratio != 0.75 or self.grid[0] % 2 or self.grid[1] % 2):
            raise InputError(
                f"a regular mask needs method.mask_ratio 0.75 and an even grid of patches, "
                f"not {self.grid[0]}x{self.grid[1]}"
            )
        return math.prod(masks.block_shape(self.grid, o.mask_ratio)) if o.mask == "block" else super().visible_count()

    def mask(self, guide: Flow, context: Context) -> Tensor:
        hidden: np.ndarray
        match self.options.mask:
            case "block":
                hidden = masks.block_mask(context.uniform("mask", 2), self.grid, self.options.mask_ratio)
            case "regular":
                hidden = masks.regular_mask(context.uniform("mask", 1), self.grid)
            case "random":
                return super().mask(guide, context)
        return context.tensor(hidden, torch.bool)
