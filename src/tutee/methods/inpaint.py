"""Inpainting, as in Megatron-LM: the network sees a picture with holes, and paints them in."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from torch import Tensor

from tutee.config.settings import BelowOne, Count, Positive, Section, Size
from tutee.data.draws import ViewGroup
from tutee.errors import InputError
from tutee.evaluation.image_quality import neighbour_fill, psnr, ssim
from tutee.methods import masks
from tutee.methods.base import Loss, Method, Sum, Validation
from tutee.nets.adaptor import Adaptor
from tutee.nets.decoders import EncoderNorm, ScalePainter, TokenPainter
from tutee.nets.mit import MiTAdaptor
from tutee.nets.stage import Context, Flow, Network
from tutee.nets.vit import ViTAdaptor


class InpaintOptions(Section):
    mask: Literal["walk", "row"] = "walk"
    """Hide the patches that a random walk reaches, or the last ones in reading order."""
    mask_factor: Positive = 1.0
    """Steps of the walk, or hidden patches of a row mask, as a share of all patches."""
    mask_patch: Size = (16, 16)
    """The pixels of one patch of the mask."""
    decoder_dim: Count = 768
    """Width of MiT's decoder."""
    decoder_dropout: BelowOne = 0.1
    """Its channel dropout."""


def hole_error(painted: Tensor, images: Tensor, holes: Tensor) -> Sum:
    """Summed over channels, and counted by position."""
    return Sum(((painted - images).square() * holes).sum(), holes.sum(), holes.numel())


def quality(painted: Tensor, images: Tensor, holes: Tensor) -> dict[str, Sum]:
    error, pictures = hole_error(painted, images, holes), len(images)
    sums = {"hole_loss": error, "mse": Sum(error.total, images.numel())}
    if min(images.shape[2:]) >= 11:
        sums["holes_ssim"] = Sum(ssim(painted * holes, images * holes).sum(), pictures)
        sums["composite_ssim"] = Sum(ssim(painted.where(holes, images), images).sum(), pictures)
    return sums


class Inpaint(Method[InpaintOptions]):
    name = "inpaint"
    Options = InpaintOptions
    families = ("vit", "mit")
    keeps_decoder = True
    trains_pooled = False

    @classmethod
    def backbone_args(cls, family: str) -> dict[str, Any]:
        return {"class_token": False, "global_pool": "avg", "fc_norm": False} if family == "vit" else {}

    def build(self, backbone: Adaptor) -> None:
        o, (height, width), channels = self.options, self.settings.views.size, self.settings.data.channels
        if height % o.mask_patch[0] or width % o.mask_patch[1]:
            raise InputError(
                f"the image size {height}x{width} is not a multiple of method.mask_patch {list(o.mask_patch)}"
            )
        self.grid = height // o.mask_patch[0], width // o.mask_patch[1]
        self.count = int(o.mask_factor * math.prod(self.grid))
        if not self.count or (o.mask == "row" and o.mask_factor >= 1):
            raise InputError(
                f"a {o.mask} mask with method.mask_factor {o.mask_factor:g} hides "
                f"{'every' if self.count else 'no'} patch; try 0.5"
            )
        if isinstance(backbone, ViTAdaptor):
            self.student = Network([*backbone.encoder(), EncoderNorm(backbone), TokenPainter(backbone, channels)])
        else:
            assert isinstance(backbone, MiTAdaptor)
            painter = ScalePainter(backbone.widths, o.decoder_dim, channels, o.decoder_dropout, backbone.fast)
            self.student = Network([*backbone.encoder(scales=True), painter])

    def views(self) -> Sequence[ViewGroup]:
        return [ViewGroup("image", ("first",))]

    def holes(self, context: Context) -> Tensor:
        """(images, 1, H, W), true where hidden."""
        if self.options.mask == "walk":
            hidden = masks.walk_mask(context.uniform("mask", 2 + self.count), self.grid)
        else:
            hidden = masks.row_mask(len(context), self.grid, self.count)
        height, width = self.options.mask_patch
        return context.tensor(hidden)[:, None].repeat_interleave(height, 2).repeat_interleave(width, 3)

    def student_input(self, views: Flow, guide: Flow, context: Context) -> Flow:
        images, holes = views["image"], self.holes(context)
        return {"image": self.normalise(images * ~holes), "_images": images, "_holes": holes}

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        return Loss({"hole_loss": hole_error(output["image"], output["_images"], output["_holes"])})

    def paint(self, images: Tensor, holes: Tensor, context: Context) -> Tensor:
        return self.student({"image": self.normalise(images * ~holes)}, context)["image"].clamp(0, 1)

    def validate(self, images: Tensor, context: Context) -> Validation:
        holes = self.holes(context)
        painted = self.paint(images, holes, context)
        sums = quality(painted, images, holes) | {
            "neighbours": hole_error(neighbour_fill(images, holes), images, holes)
        }
        return Validation(
            sums, {"original": images, "masked": images * ~holes, "composite": painted.where(holes, images)}
        )

    def scores(self, means: Mapping[str, float]) -> dict[str, float]:
        scores, channels = dict(means), self.settings.data.channels
        scores["holes_psnr"] = scores["composite_psnr"] = psnr(scores.pop("mse"))  # One mean over all pixels.
        scores["hole_pixels_psnr"] = psnr(scores["hole_loss"] / channels)
        scores["neighbour_fill_psnr"] = psnr(scores.pop("neighbours") / channels)
        return scores
