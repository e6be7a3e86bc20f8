"""Reading images as windows, and running a head on those."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from tutee.data.images.picture import Picture
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.windows import Windows
from tutee.data.workers import PREFETCH, check_shared_memory, in_workers
from tutee.features.crops import none_readable
from tutee.features.extractor import Extractor
from tutee.system.errors import InputError, UnreadableImage

WINDOWS_AT_ONCE = 4
_IMAGES_PER_WORKER = 8

Output = TypeVar("Output")


class Masks(Protocol):
    """Gives the mask of an image of some shape."""

    def read(self, number: int, shape: tuple[int, ...]) -> np.ndarray: ...


class Windowed(NamedTuple):
    """One image, ready for an extractor."""

    number: int
    shape: tuple[int, int]
    crops: Tensor
    mask: Tensor | None
    orientation: int

    @property
    def classes(self) -> np.ndarray:
        """The mask, of an image that was read with one."""
        assert self.mask is not None
        return self.mask.numpy()


@dataclass
class WindowedImages(Dataset[Windowed | InputError]):
    """Some images of a source, with their masks if `masks` is given."""

    source: Source
    numbers: np.ndarray
    preprocessing: Preprocessing
    windows: Windows
    workers: int = 0
    unreadable: dict[str, str] = field(default_factory=dict)
    masks: Masks | None = None

    def __getitem__(self, number: int) -> Windowed | InputError:
        try:
            picture = self.source.read(number, self.preprocessing.pixel_format)
            mask = None
            if self.masks:
                mask = torch.from_numpy(self.masks.read(number, picture.size))
            crops = torch.from_numpy(self.windows.crops(picture, self.preprocessing))
        except InputError as error:  # Raised in a worker, it would come back wrapped in a traceback.
            return error
        return Windowed(number, picture.size, crops, mask, picture.orientation)

    def __iter__(self) -> Iterator[Windowed]:
        numbers = self.numbers.tolist()
        workers = min(self.workers, len(numbers) // _IMAGES_PER_WORKER)
        # This is the least that the workers need, as an image may take several windows.
        check_shared_memory(workers * PREFETCH * self._window_bytes())
        any_read = False
        for number, found in zip(numbers, in_workers(self, numbers, workers), strict=True):
            if isinstance(found, UnreadableImage):
                self.unreadable[self.source.path(number)] = str(found)
            elif isinstance(found, InputError):
                raise found
            else:
                any_read = True
                yield found
        if numbers and not any_read:
            raise none_readable(self.source, self.unreadable)

    def _window_bytes(self) -> int:
        pixel_format = self.preprocessing.pixel_format
        sample_bytes = 1 if pixel_format.dtype == "uint8" else 4
        return math.prod(self.windows.size) * pixel_format.channels * sample_bytes


class _SomeWindows(NamedTuple):
    image: Windowed
    pixels: Tensor


def by_image(
    extractor: Extractor, images: WindowedImages, head: Callable[..., Output]
) -> Iterator[tuple[Windowed, Iterator[Output]]]:
    """Yield each readable image with the head's outputs for its windows, a few of which are held at a time."""
    batches = (_SomeWindows(image, crops) for image in images for crops in image.crops.split(WINDOWS_AT_ONCE))
    for _, of_one_image in itertools.groupby(extractor.stream(batches), key=lambda found: found[0].image.number):
        first = next(of_one_image)
        yield first[0].image, (head(*features) for _, features in itertools.chain([first], of_one_image))


def inputs_of(picture: Picture, windows: Windows, preprocessing: Preprocessing, like: Tensor) -> Iterator[Tensor]:
    """Yield a picture's normalised windows, a few at a time."""
    for crops in torch.from_numpy(windows.crops(picture, preprocessing)).split(WINDOWS_AT_ONCE):
        yield preprocessing.inputs(crops, like)
