"""How a trained backbone wants its images: resized, perhaps centre-cropped, and normalised, as timm does it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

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

_MOST_RESIZED = 64  # An image is resized whole only up to this many times the crop's area.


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
        """Return the preprocessing that suits a backbone which was trained under these settings."""
        data = settings.data
        views = settings.views
        mode = "squash" if views.fit == "squash" else "center"
        return cls(settings.input_size, data.mean, data.std, views.eval_crop, "bicubic", mode, PixelFormat.of(data))

    def showing_all(self, size: tuple[int, int]) -> "Preprocessing":
        """Return the same steps, but with the whole picture squashed to `size`."""
        return replace(self, size=size, crop_pct=1.0, crop_mode="squash")

    @property
    def resized(self) -> tuple[int, int]:
        """The size that an image is scaled to cover, before the centre is cut out."""
        return math.floor(self.size[0] / self.crop_pct), math.floor(self.size[1] / self.crop_pct)

    def crop(self, picture: Picture) -> Pixels:
        """Return a decoded image as (*size, C), not yet normalised."""
        pixels = self.pixel_format.conform(self.pixel_format.samples(picture))
        scaled = self._scaled_size(pixels.shape[0], pixels.shape[1])
        to_whole = math.floor if self.rounds_down else round
        top = to_whole((scaled[0] - self.size[0]) / 2)
        left = to_whole((scaled[1] - self.size[1]) / 2)
        if math.prod(scaled) > _MOST_RESIZED * math.prod(self.size):
            return self._crop_of_strip(pixels, scaled, top, left)
        return self._resize(pixels, scaled)[top : top + self.size[0], left : left + self.size[1]]

    def _scaled_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the size that an image is scaled to. The rounding is torchvision's for a square, and else timm's."""
        to_cover = self.resized
        if self.crop_mode == "squash":
            return to_cover
        if to_cover[0] == to_cover[1]:
            shorter = min(height, width)
            return int(to_cover[0] * height / shorter), int(to_cover[0] * width / shorter)
        ratio = min(height / to_cover[0], width / to_cover[1])
        return round(height / ratio), round(width / ratio)

    @property
    def _resampling(self) -> Image.Resampling:
        return Image.Resampling[self.interpolation.upper()]

    def _resize(self, pixels: Pixels, size: tuple[int, int]) -> Pixels:
        height, width, channels = pixels.shape
        if size == (height, width):
            return pixels
        if pixels.dtype != np.uint8 or channels not in (1, 3):
            return render_host.resize_antialiased(pixels, size)
        image = Image.fromarray(pixels if channels == 3 else pixels[..., 0])
        return np.array(image.resize(size[::-1], self._resampling)).reshape(*size, channels)

    def _crop_of_strip(self, pixels: Pixels, scaled: tuple[int, int], top: int, left: int) -> Pixels:
        """Return the same crop of a long strip, without enlarging all that would then be cut away."""
        height, width, _ = pixels.shape
        down = height / scaled[0]
        across = width / scaled[1]
        box = (
            min(left * across, width),
            min(top * down, height),
            min((left + self.size[1]) * across, width),
            min((top + self.size[0]) * down, height),
        )
        bands = [Image.fromarray(band) for band in np.moveaxis(pixels, 2, 0)]
        return np.stack([np.array(band.resize(self.size[::-1], self._resampling, box)) for band in bands], 2)

    def normalise(self, images: Tensor) -> Tensor:
        """Turn (N, C, H, W) images from 0 to 1 into the network's input."""
        moments = sent(torch.tensor([self.mean, self.std], dtype=images.dtype), images.device)
        # Spread over a row of pixels: broadcasting three values at a time is four times slower on the CPU.
        mean, std = moments[:, None, None].repeat(1, 1, images.shape[-1], 1).permute(0, 3, 1, 2)
        return (images - mean).div_(std)

    def inputs(self, crops: Tensor, like: Tensor) -> Tensor:
        """Turn (N, H, W, C) crops into the network's input, in the type and on the device of `like`."""
        return self.normalise(to_unit(sent(crops, like.device), like.dtype))

    def folded(self) -> tuple[list[float], list[float]]:
        """Return the mean and the deviation for samples that were only divided by their type's full scale."""
        if self.pixel_format.range is None:
            return list(self.mean), list(self.std)
        black, white = (value / full_scale(self.pixel_format.dtype) for value in self.pixel_format.range)
        span = white - black
        return [black + mean * span for mean in self.mean], [std * span for std in self.std]


class Crops(NamedTuple):
    """A batch of evaluation crops."""

    numbers: np.ndarray
    """The images that could be read."""
    pixels: Tensor
    """(N, H, W, C)"""
    unreadable: dict[str, str]
    """Why the others could not be read, by their paths."""


class _CropReader(Dataset[Crops]):
    """Makes one batch of crops, in a worker."""

    def __init__(self, source: Source, preprocessing: Preprocessing, prefetches: bool) -> None:
        self.source = source
        self.preprocessing = preprocessing
        self.prefetches = prefetches

    def __getitem__(self, numbers: np.ndarray) -> Crops:
        if self.prefetches:
            self.source.prefetch(numbers)
        read = []
        crops = []
        unreadable = {}
        for number in numbers.tolist():
            try:
                picture = self.source.read(number, self.preprocessing.pixel_format)
                crops.append(self.preprocessing.crop(picture))
                read.append(number)
            except UnreadableImage as error:
                unreadable[self.source.path(number)] = str(error)
        pixels = torch.from_numpy(np.stack(crops)) if crops else torch.empty(0)
        return Crops(np.array(read, np.int64), pixels, unreadable)


def read_crops(source: Source, numbers: np.ndarray, preprocessing: Preprocessing, workers: int = 0) -> Iterator[Crops]:
    """Yield the evaluation crops of the images `numbers` in order, in batches that are sized to the images."""
    batch_size = min(256, max(2, 32 * 224**2 // math.prod(preprocessing.size)))
    batches = [numbers[start : start + batch_size] for start in range(0, len(numbers), batch_size)]
    workers = min(workers, max(len(batches) - 1, 0))
    if workers:
        in_flight = min(len(batches), workers * PREFETCH + 1)
        check_shared_memory(in_flight * batch_size * _crop_bytes(preprocessing))
    reader = _CropReader(source, preprocessing, _is_worth_prefetching(source, numbers))
    return in_workers(reader, batches, workers)


def _crop_bytes(preprocessing: Preprocessing) -> int:
    sample_bytes = 1 if preprocessing.pixel_format.dtype == "uint8" else 4
    return math.prod(preprocessing.size) * preprocessing.pixel_format.channels * sample_bytes


def _is_worth_prefetching(source: Source, numbers: np.ndarray) -> bool:
    """Whole blocks pay where a good part of their images is wanted, and where each block is fetched only once."""
    if not source.is_remote or 4 * len(numbers) <= len(source):
        return False
    in_sequence = bool((np.diff(numbers) > 0).all())
    return in_sequence or fits_in_cache(source)
