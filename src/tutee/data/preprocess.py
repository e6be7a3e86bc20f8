"""How a trained backbone wants its images: resized, perhaps centre-cropped, and normalised, as timm does it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from tutee.config.settings import Settings
from tutee.data.augment import render_host
from tutee.data.images.picture import Picture, Pixels, full_scale
from tutee.data.images.pixels import PixelFormat, to_unit
from tutee.data.sources.blocks import fits_in_cache
from tutee.data.sources.source import Source
from tutee.data.workers import PREFETCH, check_shared_memory, in_workers
from tutee.system.devices import sent
from tutee.system.errors import UnreadableImage

_MOST_RESIZED = 64  # Times the crop's area.


@dataclass(frozen=True)
class Preprocessing:
    """The steps from a decoded image to a backbone's input, outside training."""

    size: tuple[int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    crop_pct: float = 0.875
    interpolation: str = "bicubic"
    crop_mode: str = "center"
    pixel_format: PixelFormat = PixelFormat()  # noqa: RUF009 - frozen, so safe to share
    rounds_down: bool = False
    """Where the centre lies between two pixels, transformers cuts from the lower one, and timm from the even one."""

    @classmethod
    def of(cls, settings: Settings) -> "Preprocessing":
        data, views = settings.data, settings.views
        mode = "squash" if views.fit == "squash" else "center"
        return cls(views.size, data.mean, data.std, views.eval_crop, "bicubic", mode, PixelFormat.of(data))

    def showing_all(self, size: tuple[int, int]) -> "Preprocessing":
        """The same, but with the whole picture squashed to `size`."""
        return replace(self, size=size, crop_pct=1.0, crop_mode="squash")

    @property
    def resized(self) -> tuple[int, int]:
        """The size that an image is scaled to cover, before the centre is cut out."""
        return math.floor(self.size[0] / self.crop_pct), math.floor(self.size[1] / self.crop_pct)

    def crop(self, picture: Picture) -> Pixels:
        """A decoded image as (*size, C), not yet normalised."""
        pixels = self.pixel_format.conform(self.pixel_format.samples(picture))
        height, width, channels = pixels.shape
        target = self.resized
        if self.crop_mode == "squash":
            size = target[0], target[1]
        elif target[0] == target[1]:
            short = min(height, width)
            size = int(target[0] * height / short), int(target[0] * width / short)
        else:
            ratio = min(height / target[0], width / target[1])
            size = round(height / ratio), round(width / ratio)
        whole = math.floor if self.rounds_down else round
        top, left = whole((size[0] - self.size[0]) / 2), whole((size[1] - self.size[1]) / 2)
        if math.prod(size) > _MOST_RESIZED * math.prod(self.size):
            corners = np.array([left, top, left + self.size[1], top + self.size[0]])
            return self._resized_box(pixels, corners * np.tile([width / size[1], height / size[0]], 2))
        if size != (height, width):
            if pixels.dtype == np.uint8 and channels in (1, 3):
                image = Image.fromarray(pixels if channels == 3 else pixels[..., 0])
                pixels = np.array(image.resize(size[::-1], Image.Resampling[self.interpolation.upper()]))
                pixels = pixels.reshape(*size, channels)
            else:
                pixels = render_host.resize_antialiased(pixels, size)
        return pixels[top : top + self.size[0], left : left + self.size[1]]

    def _resized_box(self, pixels: Pixels, corners: np.ndarray) -> Pixels:
        """The same crop of a long strip, without enlarging all that is then cut away."""
        left, top, right, bottom = np.minimum(corners, np.tile(pixels.shape[1::-1], 2)).tolist()
        method, bands = Image.Resampling[self.interpolation.upper()], map(Image.fromarray, np.moveaxis(pixels, 2, 0))
        return np.stack(
            [np.array(band.resize(self.size[::-1], method, (left, top, right, bottom))) for band in bands], 2
        )

    def normalise(self, images: Tensor) -> Tensor:
        """(N, C, H, W) from 0..1 to the network's input."""
        moments = sent(torch.tensor([self.mean, self.std], dtype=images.dtype), images.device)
        # Spread over a row of pixels: broadcasting three values at a time is four times slower on the CPU.
        mean, std = moments[:, None, None].repeat(1, 1, images.shape[-1], 1).permute(0, 3, 1, 2)
        return (images - mean).div_(std)

    def inputs(self, crops: Tensor, like: Tensor) -> Tensor:
        """(N, H, W, C) crops as the network's input, in the type and on the device of `like`."""
        return self.normalise(to_unit(sent(crops, like.device), like.dtype))

    def folded(self) -> tuple[list[float], list[float]]:
        """Mean and deviation for samples that were only divided by their type's full scale."""
        if self.pixel_format.range is None:
            return list(self.mean), list(self.std)
        black, white = (value / full_scale(self.pixel_format.dtype) for value in self.pixel_format.range)
        return [black + mean * (white - black) for mean in self.mean], [std * (white - black) for std in self.std]


class Crops(NamedTuple):
    """A batch of evaluation crops."""

    numbers: np.ndarray
    """The images that could be read."""
    pixels: Tensor
    """(N, H, W, C)"""
    unreadable: dict[str, str]


class _CropReader(Dataset[Crops]):
    """Makes one batch of crops, in a worker."""

    def __init__(self, source: Source, preprocessing: Preprocessing, prefetches: bool) -> None:
        self.source, self.preprocessing, self.prefetches = source, preprocessing, prefetches

    def __getitem__(self, numbers: Any) -> Crops:
        kept, crops, unreadable = [], [], {}
        if self.prefetches:
            self.source.prefetch(numbers)
        for number in numbers.tolist():
            try:
                picture = self.source.read(number, self.preprocessing.pixel_format)
                crops.append(self.preprocessing.crop(picture))
                kept.append(number)
            except UnreadableImage as error:
                unreadable[self.source.path(number)] = str(error)
        return Crops(
            np.array(kept, np.int64), torch.from_numpy(np.stack(crops)) if crops else torch.empty(0), unreadable
        )


def read_crops(source: Source, numbers: np.ndarray, preprocessing: Preprocessing, workers: int = 0) -> Iterator[Crops]:
    """Evaluation crops of the images `numbers`, in order, in batches sized to the images."""
    batch_size = min(256, max(2, 32 * 224**2 // math.prod(preprocessing.size)))
    batches = [numbers[start : start + batch_size] for start in range(0, len(numbers), batch_size)]
    workers, reading = min(workers, max(len(batches) - 1, 0)), preprocessing.pixel_format
    image_bytes = math.prod(preprocessing.size) * reading.channels * (1 if reading.dtype == "uint8" else 4)
    check_shared_memory(min(len(batches), workers * PREFETCH + 1) * batch_size * image_bytes if workers else 0)
    in_sequence = bool((np.diff(numbers) > 0).all())
    prefetches = source.is_remote and 4 * len(numbers) > len(source) and (in_sequence or fits_in_cache(source))
    return in_workers(_CropReader(source, preprocessing, prefetches), batches, workers)
