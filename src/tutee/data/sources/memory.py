"""Images that are not files: held in memory, made up from a seed, or handed over in a torch Dataset."""

import io
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import tifffile

from tutee.config.limits import USUAL, Limits
from tutee.data.images.picture import Picture, Pixels, Reduction
from tutee.data.images.pixels import as_picture
from tutee.data.sources.index import Column, Index, Listed
from tutee.data.sources.source import Source, is_dataset
from tutee.system.errors import InputError, UnreadableImage

logger = logging.getLogger(__name__)

_IMAGE_KEYS = ("image", "img", "pixel_values", "images", "jpg", "png")
_LABEL_KEYS = ("label", "labels", "fine_label", "class", "target", "cls")


def _numbered(count: int, labels: Sequence[Any] | None = None) -> Index:
    index = Listed((str(number), 2**20) for number in range(count))  # The size is only a guess.
    if labels is not None:
        index.columns["label"] = Column.of(map(str, labels))
    return index


def as_tiff(pixels: Pixels) -> bytes:
    """Return any (H, W, C) array as a file that the decoder reads back unchanged."""
    buffer = io.BytesIO()
    if pixels.shape[2] == 1:
        tifffile.imwrite(buffer, pixels[..., 0], photometric="minisblack", metadata=None)
    else:
        tifffile.imwrite(buffer, pixels, photometric="minisblack", planarconfig="contig", metadata=None)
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
        self.size = size
        self.channels = channels
        self.seed = seed

    def content(self, number: int, limits: Limits) -> bytes:
        random = np.random.default_rng([self.seed, number])
        blobs = [cv2.resize(random.uniform(0, 215, (5, 5)), self.size[::-1]) for _ in range(self.channels)]
        grain = random.uniform(0, 40, (*self.size, 1))
        return as_tiff((np.stack(blobs, 2) + grain).astype(np.uint8))


class _Item(NamedTuple):
    """One item of a Dataset."""

    image: Any
    target: Any


class FromDataset(Source):
    """A torch Dataset. Its items are images, (image, label) pairs, or mappings with "image" and "label"."""

    def __init__(self, dataset: Any, labelled: bool, name: str = "dataset") -> None:
        if not _has_numbered_items(dataset):
            raise InputError(f"{name} must be a path, or a Dataset that has a length and items by number")
        self.dataset = dataset
        labels = self._labels() if labelled else None
        super().__init__(name, _numbered(len(dataset), labels))
        self._has_masks = labelled and np.ndim(self._item(0).target) > 1

    def log_what_is_unread(self) -> None:
        if self._has_masks:
            logger.info(f"The masks of {self.location} are not read; for segmentation, give images and masks as files.")

    def _item(self, number: int) -> _Item:
        item = self.dataset[number]
        if isinstance(item, tuple | list):
            return _Item(item[0], item[1] if len(item) > 1 else None)
        if not hasattr(item, "keys"):
            return _Item(item, None)
        image = _first_value(item, _IMAGE_KEYS)
        if image is None:
            raise InputError(f"the Dataset's items have the keys {', '.join(map(str, item))}; call the image 'image'")
        return _Item(image, _first_value(item, _LABEL_KEYS))

    def _labels(self) -> list[Any] | None:
        """Return each item's label, or None if the items have no targets or have masks."""
        if not _is_one_value(self._item(0).target):
            return None
        # torchvision's data sets list their labels, which saves decoding every image.
        targets = getattr(self.dataset, "targets", None)
        if targets is None or len(targets) != len(self.dataset):
            targets = [self._item(number).target for number in range(len(self.dataset))]
        class_names = getattr(self.dataset, "classes", None)
        return [_label_of(target, class_names) for target in targets]

    def read(self, number: int, limits: Limits = USUAL, reduction: Reduction | None = None) -> Picture:
        try:
            return as_picture(self._item(number).image, limits)
        except OSError as error:
            raise UnreadableImage(str(error)) from None

    def content(self, number: int, limits: Limits) -> bytes:
        return as_tiff(self.read(number).pixels)


def _has_numbered_items(dataset: Any) -> bool:
    if not (hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")):
        return False
    if isinstance(dataset, Mapping) and 0 not in dataset:
        return False
    return len(dataset) > 0


def _first_value(item: Any, keys: Sequence[str]) -> Any:
    return next((item[key] for key in keys if key in item), None)


def _is_one_value(target: Any) -> bool:
    if isinstance(target, str | int | float):
        return True
    return hasattr(target, "shape") and math.prod(target.shape) == 1


def _label_of(target: Any, class_names: Sequence[str] | None) -> Any:
    label = target.item() if hasattr(target, "item") else target
    if class_names and isinstance(label, int):
        return class_names[label]
    return label


def handed_over(images: Any, name: str, labelled: bool) -> Source | None:
    """Return a torch Dataset as a source, or None for anything else, such as a path."""
    if is_dataset(images):
        return FromDataset(images, labelled, name=name)
    return None
