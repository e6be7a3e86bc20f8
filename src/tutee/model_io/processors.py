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

Moments = tuple[tuple[float, ...], tuple[float, ...]]
HALVES: Moments = (0.5,) * 3, (0.5,) * 3
IMAGENET: Moments = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
CLIP: Moments = OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
_CONVNEXT_SQUASHES_FROM = 384


class Processor(NamedTuple):
    """What one class does where its configuration is silent."""

    resample: Image.Resampling
    moments: Moments
    size: int
    square: bool
    """Whether a bare number is both sides, or else the shorter one."""
    crop_size: int | None = None


_BILINEAR, _BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC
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
"""By the start of the class's name."""


class _Size(NamedTuple):
    """What a picture is resized to."""

    sides: tuple[int, int]
    keeps_shape: bool = False
    """Then `sides` are twice the shorter one."""


class _Geometry(NamedTuple):
    """A resize, and the centre crop after it."""

    resized: _Size
    cropped: tuple[int, int]


def _size(name: str, size: Any, square: bool) -> _Size:
    if isinstance(size, int):
        return _Size((size, size), not square)
    if not isinstance(size, Mapping):
        return _Size((size[0], size[1]))
    given = {key: side for key, side in size.items() if side}
    if given.keys() == {"height", "width"}:
        return _Size((given["height"], given["width"]))
    if given.keys() == {"shortest_edge"}:
        return _Size((given["shortest_edge"],) * 2, True)
    raise InputError(f"{name}'s image processor resizes to {given}, which tutee cannot follow")


def _geometry(name: str, kind: str, stored: Mapping[str, Any], native: Any) -> _Geometry:
    processor = PROCESSORS[kind]
    crop_size = stored.get("crop_size") or processor.crop_size
    crops = crop_size and stored.get("do_center_crop", processor.crop_size is not None)
    if not stored.get("do_resize", True):  # It takes pictures that have the model's size already.
        if crops:
            raise InputError(f"{name}'s image processor crops without resizing, which tutee cannot follow")
        own = _size(name, native, square=True)
        return _Geometry(own, own.sides)
    square = stored.get("default_to_square", processor.square)
    size = _size(name, stored["size"], square) if stored.get("size") else None
    size = size or _Size((processor.size,) * 2, not processor.square and kind != "Siglip")
    if kind == "ConvNext":
        if size.sides[0] >= _CONVNEXT_SQUASHES_FROM:
            return _Geometry(_Size(size.sides), size.sides)
        shorter = int(size.sides[0] / (stored.get("crop_pct") or 224 / 256))
        return _Geometry(_Size((shorter, shorter), True), size.sides)
    if crops:
        return _Geometry(size, _size(name, crop_size, square=True).sides)
    return _Geometry(size, size.sides)


def _crop_share(name: str, geometry: _Geometry) -> float:
    """timm's `crop_pct`, from which rounding down gives these very sizes."""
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
    """On the scale from 0 to 1, whatever factor the processor gives 8-bit values."""
    given = (stored.get("image_mean"), stored.get("image_std"))
    stated = (np.atleast_1d(default if x is None else x).tolist() for x, default in zip(given, usual, strict=True))
    mean, std = (tuple(map(float, x * channels if len(x) == 1 else x)) for x in stated)
    if len(mean) != channels:
        mean, std = (0.5,) * channels, (0.5,) * channels
    if not stored.get("do_normalize", True):
        mean, std = (0.0,) * channels, (1.0,) * channels
    white = 255 * (stored.get("rescale_factor", 1 / 255) if stored.get("do_rescale", True) else 1)
    if math.isclose(white, 1):
        return mean, std
    return tuple(x / white for x in mean), tuple(x / white for x in std)


def _kind(name: str, stored: Mapping[str, Any], usual: str) -> str:
    stated = stored.get("image_processor_type") or stored.get("feature_extractor_type") or usual
    kind = stated.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
    if kind not in PROCESSORS:
        raise InputError(f"{name} has the image processor {stated}; tutee follows those of {', '.join(PROCESSORS)}")
    return kind


def read_processor(
    name: str, stored: Mapping[str, Any], usual: str, moments: Moments, native: Any, channels: int
) -> Preprocessing:
    """`usual` is the family's processor. Without a configuration, its `moments` and the model's `native` size stand."""
    kind = _kind(name, stored, usual)
    if stored:
        geometry, moments = _geometry(name, kind, stored, native), PROCESSORS[kind].moments
    else:
        geometry = _geometry(name, kind, {"do_resize": False, "do_center_crop": False}, native)
    resample = stored["resample"] if stored.get("resample") is not None else PROCESSORS[kind].resample
    return Preprocessing(
        geometry.cropped,
        *_moments(stored, moments, channels),
        crop_pct=_crop_share(name, geometry),
        interpolation=Image.Resampling(resample).name.lower(),
        crop_mode="center" if geometry.resized.keeps_shape else "squash",
        pixel_format=PixelFormat(channels),
        rounds_down=True,
    )
