"""What transformers' image processors do to a picture, from their configuration and each class's own defaults."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from tutee.data.images.pixels import PixelFormat
from tutee.data.preprocess import Preprocessing
from tutee.system.errors import InputError


class Moments(NamedTuple):
    """The mean and the deviation of each channel."""

    mean: tuple[float, ...]
    std: tuple[float, ...]


HALVES = Moments((0.5,) * 3, (0.5,) * 3)
IMAGENET = Moments(IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)
CLIP = Moments(OPENAI_CLIP_MEAN, OPENAI_CLIP_STD)
_CONVNEXT_SQUASHES_FROM = 384


class Processor(NamedTuple):
    """What one class does where its configuration is silent."""

    resample: Image.Resampling
    moments: Moments
    size: int
    square: bool
    """Whether a bare number is both sides, or else the shorter one."""
    crop_size: int | None = None


_BILINEAR = Image.Resampling.BILINEAR
_BICUBIC = Image.Resampling.BICUBIC
PROCESSORS = {
    "ViT": Processor(_BILINEAR, HALVES, 224, square=True),
    "DeiT": Processor(_BICUBIC, HALVES, 256, square=True, crop_size=224),
    "Bit": Processor(_BICUBIC, CLIP, 224, square=False, crop_size=224),
    "CLIP": Processor(_BICUBIC, CLIP, 224, square=False, crop_size=224),
    "Siglip": Processor(_BICUBIC, HALVES, 224, square=False),
    "ConvNext": Processor(_BICUBIC, HALVES, 384, square=False),
    "Segformer": Processor(_BILINEAR, IMAGENET, 512, square=True),
    "DINOv3ViT": Processor(_BILINEAR, IMAGENET, 224, square=True),
}
"""The processors that tutee follows, by the start of the class's name."""


class _Size(NamedTuple):
    """What a picture is resized to."""

    sides: tuple[int, int]
    keeps_shape: bool = False
    """Whether only the shorter side is fixed. Both of `sides` are then that length."""


class _Geometry(NamedTuple):
    """A resize, and the centre crop after it."""

    resized: _Size
    cropped: tuple[int, int]


def read_processor(
    name: str, stored: Mapping[str, Any], usual: str, moments: Moments, native: Any, channels: int
) -> Preprocessing:
    """Return the preprocessing that the `stored` configuration of a model's image processor describes.

    `usual` is the processor of the model's family. If the configuration is empty, the family's `moments` and the
    model's `native` size are used.
    """
    kind = _processor_kind(name, stored, usual)
    processor = PROCESSORS[kind]
    if stored:
        geometry = _geometry(name, kind, stored, native)
        moments = processor.moments
    else:
        geometry = _native_geometry(name, native)

    resample = stored.get("resample")
    if resample is None:
        resample = processor.resample
    moments = _moments(stored, moments, channels)
    return Preprocessing(
        size=geometry.cropped,
        mean=moments.mean,
        std=moments.std,
        crop_pct=_crop_share(name, geometry),
        interpolation=Image.Resampling(resample).name.lower(),
        crop_mode="center" if geometry.resized.keeps_shape else "squash",
        pixel_format=PixelFormat(channels),
        rounds_down=True,
    )


def _processor_kind(name: str, stored: Mapping[str, Any], usual: str) -> str:
    """Return the processor's key in `PROCESSORS`."""
    stated = stored.get("image_processor_type") or stored.get("feature_extractor_type") or usual
    kind = stated.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
    if kind not in PROCESSORS:
        raise InputError(f"{name} has the image processor {stated}; tutee follows those of {', '.join(PROCESSORS)}")
    return kind


def _parse_size(name: str, size: Any, square: bool) -> _Size:
    """Read a size that is a number, a pair or a table. `square` says whether a number is both sides."""
    if isinstance(size, int):
        return _Size((size, size), keeps_shape=not square)
    if not isinstance(size, Mapping):
        return _Size((size[0], size[1]))
    given = {key: side for key, side in size.items() if side}
    if given.keys() == {"height", "width"}:
        return _Size((given["height"], given["width"]))
    if given.keys() == {"shortest_edge"}:
        shorter = given["shortest_edge"]
        return _Size((shorter, shorter), keeps_shape=True)
    raise InputError(f"{name}'s image processor resizes to {given}, which tutee cannot follow")


def _native_geometry(name: str, native: Any) -> _Geometry:
    size = _parse_size(name, native, square=True)
    return _Geometry(size, size.sides)


def _geometry(name: str, kind: str, stored: Mapping[str, Any], native: Any) -> _Geometry:
    processor = PROCESSORS[kind]
    crop_size = stored.get("crop_size") or processor.crop_size
    crops = crop_size and stored.get("do_center_crop", processor.crop_size is not None)
    if not stored.get("do_resize", True):  # It takes pictures that have the model's size already.
        if crops:
            raise InputError(f"{name}'s image processor crops without resizing, which tutee cannot follow")
        return _native_geometry(name, native)

    if stored.get("size"):
        size = _parse_size(name, stored["size"], stored.get("default_to_square", processor.square))
    else:
        # SigLIP takes a bare number as the shorter side, but its own default is a square.
        size = _parse_size(name, processor.size, square=processor.square or kind == "Siglip")

    if kind == "ConvNext":
        return _convnext_geometry(size.sides, stored.get("crop_pct") or 224 / 256)
    if crops:
        return _Geometry(size, _parse_size(name, crop_size, square=True).sides)
    return _Geometry(size, size.sides)


def _convnext_geometry(sides: tuple[int, int], crop_pct: float) -> _Geometry:
    """ConvNeXt's processor states the size after its crop, and does not crop at large sizes."""
    if sides[0] >= _CONVNEXT_SQUASHES_FROM:
        return _Geometry(_Size(sides), sides)
    shorter = int(sides[0] / crop_pct)
    return _Geometry(_Size((shorter, shorter), keeps_shape=True), sides)


def _crop_share(name: str, geometry: _Geometry) -> float:
    """Return the `crop_pct` from which timm, which rounds down, gets these very sizes."""
    pairs = list(zip(geometry.cropped, geometry.resized.sides, strict=True))
    share = min(kept / side for kept, side in pairs)
    if any(math.floor(kept / share) < side for kept, side in pairs):
        share = math.nextafter(share, 0)
    if share > 1 or any(math.floor(kept / share) != side for kept, side in pairs):
        raise InputError(
            f"{name}'s image processor cuts {geometry.cropped} from {geometry.resized.sides} pixels, and tutee takes "
            "only crops that keep the same share of both sides"
        )
    return share


def _moments(stored: Mapping[str, Any], usual: Moments, channels: int) -> Moments:
    """Return the mean and deviation on the scale from 0 to 1, whatever factor the processor gives 8-bit values."""
    mean = _for_each_channel(stored.get("image_mean"), usual.mean, channels)
    std = _for_each_channel(stored.get("image_std"), usual.std, channels)
    if not stored.get("do_normalize", True):
        mean = (0.0,) * channels
        std = (1.0,) * channels
    elif len(mean) != channels:
        mean = (0.5,) * channels
        std = (0.5,) * channels

    white = 255.0
    if stored.get("do_rescale", True):
        white *= stored.get("rescale_factor", 1 / 255)
    if math.isclose(white, 1):
        return Moments(mean, std)
    return Moments(tuple(value / white for value in mean), tuple(value / white for value in std))


def _for_each_channel(stated: Any, usual: tuple[float, ...], channels: int) -> tuple[float, ...]:
    """A processor may state nothing, one number for all channels, or a number for each."""
    if stated is None:
        stated = usual
    values = tuple(float(value) for value in np.atleast_1d(stated))
    if len(values) == 1:
        return values * channels
    return values
