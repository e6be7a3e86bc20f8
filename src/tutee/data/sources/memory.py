"""Images that are not files: held in memory, made up from a seed, or handed over in a torch Dataset."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import tifffile

from tutee.config.limits import USUAL, Limits
from tutee.data.images.picture import Picture, Pixels, Reduction
from tutee.data.images.pixels import as_picture
from tutee.data.sources.index import Column, Index, Listed
from tutee.data.sources.source import Source
from tutee.system.errors import InputError, UnreadableImage

_IMAGE_KEYS = ("image", "img", "pixel_values", "images", "jpg", "png")
_LABEL_KEYS = ("label", "labels", "fine_label", "class", "target", "cls")


def _numbered(count: int, labels: Sequence[Any] | None = None) -> Index:
    index = Listed((str(number), 2**20) for number in range(count))  # The size is only a guess.
    if labels is not None:
        index.columns["label"] = Column.of(map(str, labels))
    return index


def as_tiff(pixels: Pixels) -> bytes:
    """Any array as a file that the decoder reads back unchanged."""
    buffer = io.BytesIO()
    bands = pixels.shape[2] > 1
    tifffile.imwrite(
        buffer,
        pixels if bands else pixels[..., 0],
        photometric="minisblack",
        planarconfig="contig" if bands else None,
        metadata=None,
    )
    return buffer.getvalue()


class Encoded(Source):
    """Image files that are held in memory."""

    def __init__(self, contents: Sequence[bytes]) -> None:
        super().__init__("image", _numbered(len(contents)))
        self.contents = contents

    def content(self, number: int, limits: Limits) -> bytes:
        return self.contents[number]


class Noise(Source):
    """Seeded uint8 images: random blobs of colour under a fine grain."""

    def __init__(self, count: int, size: tuple[int, int], channels: int, seed: int) -> None:
        super().__init__("random", _numbered(count))
        self.size, self.channels, self.seed = size, channels, seed

    def content(self, number: int, limits: Limits) -> bytes:
        random = np.random.default_rng([self.seed, number])
        planes = [cv2.resize(random.uniform(0, 215, (5, 5)), self.size[::-1]) for _ in range(self.channels)]
        return as_tiff((np.stack(planes, 2) + random.uniform(0, 40, (*self.size, 1))).astype(np.uint8))


class FromDataset(Source):
    """Items are images, (image, label) pairs, or mappings with "image" and "label"."""

    def __init__(self, dataset: Any, labelled: bool, name: str = "dataset") -> None:
        numbered = hasattr(dataset, "__getitem__") and not (isinstance(dataset, Mapping) and 0 not in dataset)
        if not (numbered and hasattr(dataset, "__len__") and len(dataset)):
            raise InputError(f"{name} must be a path, or a Dataset that has a length and items by number")
        self.dataset = dataset
        super().__init__(name, _numbered(len(dataset), self._labels() if labelled else None))
        if labelled and np.ndim(self._item(0)[1]) > 1:
            self.notify(f"The masks of {name} are not read; for segmentation, give images and masks as files.")

    def _item(self, number: int) -> tuple[Any, Any]:
        item = self.dataset[number]
        if isinstance(item, tuple | list):
            return item[0], item[1] if len(item) > 1 else None
        if not hasattr(item, "keys"):
            return item, None
        image, label = (next((item[key] for key in keys if key in item), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS))
        if image is None:
            raise InputError(f"the Dataset's items have the keys {', '.join(map(str, item))}; call the image 'image'")
        return image, label

    def _labels(self) -> list[Any] | None:
        first = self._item(0)[1]
        if (
            not isinstance(first, str | int | float) and math.prod(getattr(first, "shape", (0,))) != 1
        ):  # None, or a mask.
            return None
        # torchvision's data sets list their labels, which saves decoding every image.
        listed = getattr(self.dataset, "targets", None)
        if listed is None or len(listed) != len(self.dataset):
            listed = [self._item(number)[1] for number in range(len(self.dataset))]
        labels, names = (
            [label.item() if hasattr(label, "item") else label for label in listed],
            getattr(self.dataset, "classes", None),
        )
        return [names[label] if names and isinstance(label, int) else label for label in labels]

    def read(self, number: int, limits: Limits = USUAL, reduction: Reduction | None = None) -> Picture:
        try:
            return as_picture(self._item(number)[0], limits)
        except OSError as error:
            raise UnreadableImage(str(error)) from None

    def content(self, number: int, limits: Limits) -> bytes:
        return as_tiff(self.read(number).pixels)
