"""Small pictures of a user's images, and of masks over them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from tutee.data.augment.render_mask import pick
from tutee.data.images.pixels import PixelFormat, to_unit
from tutee.data.sources.source import Source
from tutee.runs.pictures import as_rgb
from tutee.runs.report.gallery import data_uri

_COLOURS = (
    "1f77b4 ff7f0e 2ca02c d62728 9467bd 8c564b e377c2 ffe119 17becf 000075 aec7e8 ffbb78 98df8a ff9896 c5b0d5 "
    "800000 f032e6 808000 008080 a9a9a9"
)


class Shown(NamedTuple):
    """One picture of a report."""

    picture: str
    path: str
    caption: str


def class_colours(count: int) -> list[str]:
    return [f"#{colour}" for colour in itertools.islice(itertools.cycle(_COLOURS.split()), count)]


def viewable(source: Source, number: int, reading: PixelFormat, side: int) -> Image.Image:
    pixels = reading.conform(reading.samples(source.read(number, reading)))
    step = max(1, max(pixels.shape[:2]) // (4 * side))
    unit = as_rgb(to_unit(torch.from_numpy(pixels[None, ::step, ::step].copy())))[0]
    image = Image.fromarray(unit.mul(255).round().byte().permute(1, 2, 0).numpy())
    image.thumbnail((side, side), Image.Resampling.LANCZOS)
    return image


def shown(source: Source, number: int, reading: PixelFormat, caption: str) -> Shown:
    return Shown(data_uri(viewable(source, number, reading, 160), 160), source.path(number), caption)


def masks_over(image: Image.Image, masks: Sequence[np.ndarray], classes: int) -> list[str]:
    """The image, and each mask laid over it. Unlabelled pixels stay as they are."""
    colours = np.array([list(bytes.fromhex(colour[1:])) for colour in class_colours(classes)])
    pixels, pictures = np.array(image), [image]
    for mask in masks:
        small = pick(mask, (image.height, image.width))
        laid = np.where(small[..., None] < 0, pixels, 0.45 * pixels + 0.55 * colours[small])
        pictures.append(Image.fromarray(laid.astype(np.uint8)))
    return [data_uri(picture, max(image.size)) for picture in pictures]
