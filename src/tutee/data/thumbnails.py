"""Small pictures of a user's images, and of masks over them, as a report embeds them."""

import base64
import io
import itertools
from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from tutee.data.augment.render_mask import pick
from tutee.data.images.pixels import PixelFormat, to_unit
from tutee.data.sources.source import Source

_COLOURS = (
    "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 ffe119 17becf 000075 aec7e8 ffbb78 98df8a ff9896 c5b0d5 "
    "800000 f032e6 808000 008080 a9a9a9"
)
_CARD_SIDE = 160
_LARGEST_PNG_SIDE = 32  # JPEG would smear a smaller picture.
_MASK_OPACITY = 0.55


def as_rgb(images: Tensor) -> Tensor:
    """Return (N, C, H, W) images with any number of bands as RGB: the first three, or the first as grey."""
    if images.shape[1] < 3:
        images = images[:, :1].expand(-1, 3, -1, -1)
    return images[:, :3].float().clamp(0, 1)


def data_uri(image: Image.Image, side: int) -> str:
    """Shrink the image to at most `side` pixels, and return it as the address of an <img>."""
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    kind = "png" if max(image.size) <= _LARGEST_PNG_SIDE else "jpeg"
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=85)
    return f"data:image/{kind};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def class_colours(count: int) -> list[str]:
    return [f"#{colour}" for colour in itertools.islice(itertools.cycle(_COLOURS.split()), count)]


def viewable(source: Source, number: int, pixel_format: PixelFormat, side: int) -> Image.Image:
    """Return one image of any depth as 8-bit RGB, of at most `side` pixels."""
    pixels = pixel_format.conform(pixel_format.samples(source.read(number, pixel_format)))
    step = max(1, max(pixels.shape[:2]) // (4 * side))
    unit = as_rgb(to_unit(torch.from_numpy(pixels[None, ::step, ::step].copy())))[0]
    image = Image.fromarray(unit.mul(255).round().byte().permute(1, 2, 0).numpy())
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    return image


def thumbnail(source: Source, number: int, pixel_format: PixelFormat) -> str:
    return data_uri(viewable(source, number, pixel_format, _CARD_SIDE), _CARD_SIDE)


def masks_over(image: Image.Image, masks: Sequence[np.ndarray], classes: int) -> list[str]:
    """Return the image, and each mask laid over it. Unlabelled pixels stay as they are."""
    colours = np.array([list(bytes.fromhex(colour[1:])) for colour in class_colours(classes)])
    pixels = np.array(image)
    pictures = [image]
    for mask in masks:
        small = pick(mask, (image.height, image.width))
        blended = (1 - _MASK_OPACITY) * pixels + _MASK_OPACITY * colours[small]
        pictures.append(Image.fromarray(np.where(small[..., None] < 0, pixels, blended).astype(np.uint8)))
    return [data_uri(picture, max(image.size)) for picture in pictures]
