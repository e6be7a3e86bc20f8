"""From image numbers to the views that a method asked for."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from tutee.config.settings import Settings, Views
from tutee.data.augment import render_host, render_plain
from tutee.data.augment.draws import Draws, Geometry, ViewGroup
from tutee.data.augment.render_device import colour_batch
from tutee.data.images.picture import Picture, Pixels, Reduction
from tutee.data.images.pixels import PixelFormat, to_unit
from tutee.data.shrunk import Shrunk
from tutee.data.sources.source import Source
from tutee.system import keyed
from tutee.system.errors import TrainingError, UnreadableImage

InputPath = Literal["plain", "host", "device"]
TRUTH = "_truth"
"""The entry among the views that holds what the first view should be answered with."""
_REPLACEMENTS = 100
_KEPT_BYTES = 128 * 2**20  # A set that decodes to no more than this is decoded once in each process.


def input_path(settings: Settings, device: torch.device) -> InputPath:
    """Choose where the colour work happens. OpenCV's is for 8-bit grey and RGB, so others take the batched code."""
    if not settings.runtime.fast:
        return "plain"
    ordinary = settings.data.dtype == "uint8" and settings.data.channels in (1, 3)
    return "host" if device.type == "cpu" and ordinary else "device"


@dataclass
class Batch:
    """Views of some images, as they travel to the device."""

    pixels: dict[str, Tensor] = field(default_factory=dict)
    """For each group: (images, views, H, W, C), in uint8 or in float32 from 0 to 1."""
    colour: dict[str, np.ndarray] = field(default_factory=dict)
    """For each group whose colour work is still to do: (images, views, 8) draws."""
    largest_sigma: float = 0.0
    unreadable: dict[str, str] = field(default_factory=dict)
    carried: dict[str, Tensor] = field(default_factory=dict)
    """What is known of each image beside its pixels, such as a stored target: (images, ...)."""

    def pin_memory(self) -> "Batch":
        self.pixels = {name: pixels.pin_memory() for name, pixels in self.pixels.items()}
        self.carried = {name: values.pin_memory() for name, values in self.carried.items()}
        return self

    def views(self, rows: slice, dtype: torch.dtype, compiled: bool = False) -> dict[str, Tensor]:
        """Return the finished views of some rows as (views * images, C, H, W) from 0 to 1, view by view."""
        finished = {name: values[rows].to(dtype) for name, values in self.carried.items()}
        for name, pixels in self.pixels.items():
            images = to_unit(pixels[rows].transpose(0, 1).flatten(0, 1), dtype)
            if name in self.colour:
                draws = self.colour[name][rows].swapaxes(0, 1).reshape(len(images), -1)
                images = colour_batch(images, draws, self.largest_sigma, compiled)
            if images.is_mps:  # See `use_channels_last`.
                images = images.contiguous()
            finished[name] = images
        return finished


class Supervision(Protocol):
    """The targets of a source's images, such as their classes, masks or boxes."""

    def read(self, number: int, picture: Picture) -> Any:
        """Return an image's target, or raise UnreadableImage."""

    def render(self, target: Any, geometry: Geometry) -> np.ndarray:
        """Return the target of one view, in a shape that is the same for all."""


class PerImage(NamedTuple):
    """Targets that hold for every view of an image."""

    values: np.ndarray

    def read(self, number: int, picture: Picture) -> np.ndarray:
        return np.asarray(self.values[number])

    def render(self, target: np.ndarray, geometry: Geometry) -> np.ndarray:
        return target


class _Sample(NamedTuple):
    """An image that was read for one row of a batch."""

    number: int
    picture: Picture
    target: Any


@dataclass(frozen=True)
class ViewMaker:
    """Decodes images and renders their views, each from its own key."""

    source: Source
    groups: Sequence[ViewGroup]
    views: Views
    pixel_format: PixelFormat
    seed: int
    path: InputPath
    shrink: int | None = None
    carried: Mapping[str, Tensor] = field(default_factory=dict)
    """Values that travel with each image, with one row for each of the source's."""
    supervision: Supervision | None = None
    partners: np.ndarray | None = None
    """(images, choices) numbers, one of which is drawn for the views that show a partner."""
    _kept: dict[int, Picture] = field(default_factory=dict, init=False, repr=False)

    @property
    def dtype(self) -> type[np.generic]:
        return np.uint8 if self.pixel_format.dtype == "uint8" and self.path != "plain" else np.float32

    def shapes(self, images: int) -> dict[str, tuple[int, ...]]:
        """Return the shape of each group's views for this many images."""
        channels = self.pixel_format.channels
        return {group.name: (images, len(group.roles), *group.size(self.views), channels) for group in self.groups}

    def make(self, numbers: np.ndarray, epoch: int) -> Batch:
        """Render the views that these images have in this epoch."""
        keys = keyed.key(self.seed, "views", epoch, numbers)
        draws = {group.name: Draws(group, self.views, keys) for group in self.groups}
        pixels = {name: np.empty(shape, self.dtype) for name, shape in self.shapes(len(numbers)).items()}
        batch = Batch(largest_sigma=self.views.blur_sigma[1])
        render = self._render_plain if self.path == "plain" else self._render_crop
        shown = []
        targets = []
        for row, number in enumerate(numbers.tolist()):
            reduction = functools.partial(self._most_reduction, draws, row)
            sample = self._read_or_replace(number, keys[row : row + 1], reduction, batch.unreadable)
            shown.append(sample.number)
            partner = self._partner(sample, keys[row : row + 1], reduction, batch.unreadable)
            for group in self.groups:
                for view in range(len(group.roles)):
                    picture = partner if view == group.partner else sample.picture
                    pixels[group.name][row, view] = render(picture, draws[group.name], row, view)
            if self.supervision:
                first_view = draws[self.groups[0].name].geometry(row, *sample.picture.size)[0]
                targets.append(self.supervision.render(sample.target, first_view))

        for name, drawn in draws.items():
            if self.path == "host":
                views = pixels[name].reshape(-1, *pixels[name].shape[2:])
                render_host.colour(views, np.concatenate(drawn.colour))
            elif self.path == "device":
                batch.colour[name] = drawn.colour
            batch.pixels[name] = torch.from_numpy(pixels[name])
        batch.carried = {name: values[shown] for name, values in self.carried.items()}
        if targets:
            batch.carried[TRUTH] = torch.from_numpy(np.stack(targets))
        return batch

    def _render_crop(self, picture: Picture, drawn: Draws, row: int, view: int) -> Pixels:
        """Return a view's crop. Its colour is changed later, for many at once."""
        return render_host.crop(picture.pixels, picture.size, drawn.crop(row, view, *picture.size))

    def _render_plain(self, picture: Picture, drawn: Draws, row: int, view: int) -> Pixels:
        """Return a finished view."""
        image = to_unit(torch.from_numpy(picture.pixels[None]), torch.float64)[0]
        rendered = render_plain.render(image, drawn.crop(row, view, *picture.size), drawn.colour[row, view].tolist())
        return rendered.permute(1, 2, 0).numpy()

    def _partner(self, sample: _Sample, key: keyed.Keys, reduction: Reduction, unreadable: dict[str, str]) -> Picture:
        """Return the partner that the key picks. The image itself stands in for one that cannot be read."""
        if self.partners is None:
            return sample.picture
        choices = self.partners[sample.number]
        number = int(choices[int(keyed.key(key, "partner")[0]) % len(choices)])
        if number == sample.number:
            return sample.picture
        try:
            return self._picture(number, reduction)
        except UnreadableImage as error:
            unreadable[self.source.path(number)] = str(error)
            return sample.picture

    def _most_reduction(self, draws: dict[str, Draws], row: int, height: int, width: int) -> float:
        """Return the factor by which a row's image may be shrunk before one of its crops must be enlarged."""
        if self.path == "plain" or min(height, width) < 2 * min(self.views.size):
            return 1
        crops = [crop for drawn in draws.values() for crop in drawn.geometry(row, height, width)]
        return min(min(crop.height / crop.size[0], crop.width / crop.size[1]) for crop in crops)

    def _read_or_replace(
        self, number: int, key: keyed.Keys, reduction: Reduction, unreadable: dict[str, str]
    ) -> _Sample:
        """Read an image. One that cannot be read is added to `unreadable`, and replaced by one that its key picks."""
        for attempt in range(_REPLACEMENTS):
            try:
                picture = self._picture(number, reduction)
                return _Sample(number, picture, self.supervision and self.supervision.read(number, picture))
            except UnreadableImage as error:
                path = self.source.path(number)
                unreadable[path] = str(error)
                number = int(keyed.key(key, "replacement", attempt)[0]) % len(self.source)
        raise TrainingError(
            f"{_REPLACEMENTS} images in a row could not be read; the last was {path}: {unreadable[path]}"
        )

    def _picture(self, number: int, reduction: Reduction) -> Picture:
        if number in self._kept:
            return self._kept[number]
        picture = self._decode(number, reduction)
        # So small an image is never reduced, and thus serves any crop.
        is_small = max(picture.size) < 2 * min(self.views.size)
        if is_small and self.path != "plain" and picture.pixels.nbytes * len(self.source) <= _KEPT_BYTES:
            self._kept[number] = picture
        return picture

    def _decode(self, number: int, reduction: Reduction) -> Picture:
        if self.shrink:
            return Shrunk(self.source, self.pixel_format, self.shrink).read(number)
        picture = self.source.read(number, self.pixel_format, reduction)
        pixels = self.pixel_format.conform(self.pixel_format.samples(picture))
        return Picture(pixels, picture.size, orientation=picture.orientation)
