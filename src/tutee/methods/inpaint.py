"""Inpainting, as in Megatron-LM: the network sees a picture with holes, and paints them in."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.config.defaults import Scale, is_small
from tutee.config.settings import BelowOne, Count, NonNegative, Positive, Section, Settings, Size
from tutee.config.tables import Table
from tutee.data.augment.draws import ViewGroup
from tutee.data.images.picture import Pixels, full_scale
from tutee.data.images.pixels import PixelFormat, as_picture, to_unit
from tutee.evaluation.image_quality import neighbour_fill, psnr, ssim
from tutee.methods import masks
from tutee.methods.assessment import Findings, Panel, Verdict
from tutee.methods.base import Loss, Method, Sum, Validation
from tutee.methods.masked import PUBLISHED_TRAINING, reconstruction_defaults, reconstruction_verdict, standardise
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.backbones.mit import MiTAdaptor
from tutee.nets.backbones.vit import ViTAdaptor
from tutee.nets.decoders import SKETCH, EncoderNorm, ScalePainter, Sketcher, TokenPainter
from tutee.nets.layers.pooling import average_pool
from tutee.nets.stage import Context, Flow, Network, Stage
from tutee.system.errors import InputError

_SKETCH_SIDE = 8


class InpaintOptions(Section):
    """The holes, and MiT's decoder."""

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
    sketch_weight: NonNegative = 0.0
    """Weight of a term in which the pooled feature alone must give a thumbnail of the image."""


def hole_error(painted: Tensor, images: Tensor, holes: Tensor) -> Sum:
    """Summed over channels, and counted by position."""
    return Sum(((painted - images).square() * holes).sum(), holes.sum(), holes.numel())


def sketch_of(images: Tensor) -> Tensor:
    """Return each image's thumbnail as a row. It is standardised, so that brightness does not outweigh shape."""
    return standardise(average_pool(images, (_SKETCH_SIDE, _SKETCH_SIDE)).flatten(1))


def quality(painted: Tensor, images: Tensor, holes: Tensor) -> dict[str, Sum]:
    error = hole_error(painted, images, holes)
    pictures = len(images)
    sums = {"hole_loss": error, "mse": Sum(error.total, images.numel())}
    if min(images.shape[2:]) >= 11:
        sums["holes_ssim"] = Sum(ssim(painted * holes, images * holes).sum(), pictures)
        sums["composite_ssim"] = Sum(ssim(painted.where(holes, images), images).sum(), pictures)
    return sums


class Inpaint(Method[InpaintOptions]):
    """The squared error of the painted pixels. A loaded run fills the holes of a user's own pictures."""

    name = "inpaint"
    Options = InpaintOptions
    families = ("vit", "mit")
    trains_pooled = False
    standardises = False  # A hole must be exactly zero.
    shown_options = ("mask", "decoder_dim")
    inference = ("inpaint",)

    @classmethod
    def default_backbone(cls, images: int, size: tuple[int, int]) -> str:
        if min(size) < 32:
            return "vit_mini"
        if images < 100_000 or is_small(size):
            return "mit_b0"
        return "mit_b3"

    @classmethod
    def defaults(cls, scale: Scale) -> Table:
        mask_patch = (math.gcd(16, scale.size[0]), math.gcd(16, scale.size[1]))
        if scale.family == "vit" or scale.small:
            mask_patch = scale.multiple

        if scale.width >= 512:
            decoder_dim = 768
        elif scale.small:
            decoder_dim = 128
        else:
            decoder_dim = 256
        mask_factor = 0.25 if scale.options.get("mask") == "row" else 1.0
        options: Table = {"mask_patch": mask_patch, "mask_factor": mask_factor, "decoder_dim": decoder_dim}
        # The decoder paints from the finer scales, so without this term the pooled feature drifts to a constant.
        options["sketch_weight"] = 0.0 if scale.pretrained or scale.imagenet else 0.1
        return reconstruction_defaults(scale) | {"method": options}

    @classmethod
    def recipes(cls) -> dict[str, Table]:
        """The published code fixes no optimiser, so it takes MAE's."""
        own = {
            "method": {"mask_patch": (16, 16), "decoder_dim": 768, "sketch_weight": 0.0},
            "backbone": {"name": "mit_b3"},
        }
        return {"inpaint-mit-b3": own | PUBLISHED_TRAINING}

    @classmethod
    def panels(cls, settings: Settings, findings: Findings) -> Sequence[Panel]:
        meaning = "PSNR of the hole pixels, in dB. Higher is better."
        baseline = {"averaging neighbours": findings.scores.get("neighbour_fill_psnr")}
        return [Panel("Inpainting", meaning, {"val_hole_pixels_psnr": "painted"}, baseline)]

    @classmethod
    def verdict(cls, findings: Findings) -> Verdict | None:
        ours = findings.scores.get("hole_pixels_psnr")
        theirs = findings.scores.get("neighbour_fill_psnr")
        if not (ours and theirs):
            return None
        figures = f"holes reach {ours:.2f} dB, against {theirs:.2f} dB for averaging neighbours"
        return reconstruction_verdict(findings, ours > theirs, figures)

    def ignored_settings(self) -> set[str]:
        ignored = super().ignored_settings()
        if isinstance(self.student.stages[-1], TokenPainter):
            ignored |= {"method.decoder_dim", "method.decoder_dropout"}
        return ignored

    @classmethod
    def backbone_args(cls, family: str) -> dict[str, Any]:
        if family == "vit":
            return {"class_token": False, "global_pool": "avg", "fc_norm": False}
        return {}

    def build(self, backbone: Adaptor) -> None:
        options = self.options
        height, width = self.settings.views.size
        channels = self.settings.data.channels
        if height % options.mask_patch[0] or width % options.mask_patch[1]:
            raise InputError(
                f"the image size {height}x{width} is not a multiple of method.mask_patch {list(options.mask_patch)}"
            )
        self.grid = height // options.mask_patch[0], width // options.mask_patch[1]
        self.count = int(options.mask_factor * math.prod(self.grid))
        if not self.count or (options.mask == "row" and options.mask_factor >= 1):
            raise InputError(
                f"a {options.mask} mask with method.mask_factor {options.mask_factor:g} hides "
                f"{'every' if self.count else 'no'} patch; try 0.5"
            )
        painter: Stage
        if isinstance(backbone, ViTAdaptor):
            stages = [*backbone.encoder(), EncoderNorm(backbone)]
            painter = TokenPainter(backbone, channels)
        else:
            assert isinstance(backbone, MiTAdaptor)
            stages = backbone.encoder(scales=True)
            painter = ScalePainter(
                backbone.widths, options.decoder_dim, channels, options.decoder_dropout, backbone.fast
            )
        if options.sketch_weight:
            stages.append(Sketcher(backbone.width, channels * _SKETCH_SIDE**2))
        self.student = Network([*stages, painter])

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
        images = views["image"]
        holes = self.holes(context)
        return {"image": self.normalise(images * ~holes), "_images": images, "_holes": holes}

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        terms = {"hole_loss": hole_error(output["image"], output["_images"], output["_holes"])}
        if SKETCH in output:
            # An image counts by its holes here too. With another count, every step would need its passes twice.
            errors = (output[SKETCH] - sketch_of(output["_images"])).square().mean(1)
            total = self.options.sketch_weight * (errors * output["_holes"].sum((1, 2, 3))).sum()
            terms["sketch_loss"] = replace(terms["hole_loss"], total=total)
        return Loss(terms)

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
        scores = dict(means)
        channels = self.settings.data.channels
        scores["holes_psnr"] = scores["composite_psnr"] = psnr(scores.pop("mse"))  # One mean over all pixels.
        scores["hole_pixels_psnr"] = psnr(scores["hole_loss"] / channels)
        scores["neighbour_fill_psnr"] = psnr(scores.pop("neighbours") / channels)
        return scores

    @torch.no_grad()
    def inpaint(self, image: Any, mask: Any) -> Pixels:
        """Fill the pixels where `mask` is not zero, and return an (H, W, C) array of the image's own type.

        The fill is painted at the run's image size and enlarged. All other pixels stay as they are.
        """
        pixels = as_picture(image).pixels
        hidden = _marked(as_picture(mask).pixels)
        pixel_format = PixelFormat.of(self.settings.data)
        if pixels.shape[2] in (2, 4) and pixel_format.channels in (1, 3) and not pixel_format.bands:
            return np.concatenate([self.inpaint(pixels[..., :-1], hidden), pixels[..., -1:]], 2)  # Alpha stays.
        if hidden.shape != pixels.shape[:2]:
            raise InputError(
                f"the mask is {hidden.shape[0]}x{hidden.shape[1]} and the image {pixels.shape[0]}x{pixels.shape[1]}"
            )
        fill = self._paint_at_any_size(pixel_format.conform(pixels), hidden)
        return _filled(pixels, hidden, fill, pixel_format)

    def _paint_at_any_size(self, pixels: Pixels, hidden: np.ndarray) -> np.ndarray:
        """Return the painting of the whole image as an (H, W, C) array from 0 to 1."""
        size = self.settings.views.size
        weight = next(self.student.parameters())
        unit = to_unit(torch.from_numpy(pixels[None]), weight.dtype).to(weight.device)
        known = torch.from_numpy(~hidden)[None, None].to(weight)
        # What is under the mask must not leak into its border, and the network has only seen whole patches hidden.
        small = F.interpolate(unit * known, size, mode="area") / F.interpolate(known, size, mode="area").clamp_min(1e-6)
        holes = F.interpolate(F.adaptive_max_pool2d(1 - known, self.grid), size) > 0
        painted = self.paint(small, holes, Context(0, 0, np.arange(1), weight.device))
        enlarged = F.interpolate(painted, hidden.shape, mode="bicubic", antialias=True).clamp(0, 1)
        return enlarged[0].permute(1, 2, 0).cpu().numpy()


def _marked(mask: Pixels) -> np.ndarray:
    """Return (H, W), true where the user's mask marks a pixel.

    In a mask with alpha, that is what is painted in colour, or else what is painted at all.
    """
    marks = mask.astype(bool)
    if marks.shape[2] not in (2, 4):
        return marks.max(2)
    painted = marks[..., -1]
    coloured = (marks[..., :-1] & marks[..., -1:]).max(2)
    if coloured.any() or painted.all():
        return coloured
    return painted


def _filled(pixels: Pixels, hidden: np.ndarray, fill: np.ndarray, pixel_format: PixelFormat) -> Pixels:
    """Return a copy of the image with `fill`, which runs from 0 to 1, in place of its hidden pixels."""
    value_range = (0.0, full_scale(pixels.dtype))
    if pixel_format.range and pixels.dtype != np.uint8:
        value_range = pixel_format.range
    black, white = value_range
    fill = black + fill * (white - black)

    bands = list(pixel_format.bands or range(pixels.shape[2]))
    if len(bands) == 1:
        fill = fill.mean(2, keepdims=True)
    if pixels.dtype.kind != "f":
        fill = np.rint(fill)
    filled = pixels.copy()
    filled[..., bands] = np.where(hidden[..., None], fill, pixels[..., bands])
    return filled
