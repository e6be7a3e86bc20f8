"""A backbone and a head that give each pixel of an image of any size its class."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from tutee.data.masks.code import MaskCode
from tutee.data.masks.files import NAMES_FILE
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.windows import Windows
from tutee.data.workers import PREFETCH, check_shared_memory, in_workers
from tutee.nets.backbones.families import adaptor_for
from tutee.nets.backbones.levels import dense_levels, levels_in
from tutee.nets.layers.linear import use_fast_products
from tutee.nets.segmentation_head import enlarged
from tutee.nets.stage import Context, Network
from tutee.system.devices import inference_is_fast, inferring
from tutee.system.errors import InputError, TrainingError, UnreadableImage, some

WINDOWS_AT_ONCE = 4
_ENLARGED_VALUES = 2**25


class Windowed(NamedTuple):
    """One image, ready for a segmenter."""

    number: int
    shape: tuple[int, int]
    crops: Tensor
    classes: Tensor | None
    """Its mask."""


@dataclass
class WindowedImages(Dataset[Windowed | InputError]):
    """Some images of a source, with their masks if there is a `code`."""

    source: Source
    numbers: np.ndarray
    preprocessing: Preprocessing
    windows: Windows
    code: MaskCode | None = None
    workers: int = 0
    strict: bool = True
    """Whether a value that is no class is an error, or counts as unlabelled."""
    unreadable: dict[str, str] = field(default_factory=dict)

    def classes(self, number: int, shape: tuple[int, int]) -> np.ndarray:
        """Of an image's mask."""
        assert self.code
        path, limit = self.source.path(number), self.preprocessing.pixel_format
        classes, strangers = self.code.classes_of(self.source.read_mask(number, limit))
        if classes.shape != shape:
            raise InputError(
                f"{path} is {shape[0]}x{shape[1]} and its mask is {classes.shape[0]}x{classes.shape[1]}; a mask needs "
                "its image's size. Correct it, or leave the image out with --exclude"
            )
        if strangers and self.strict and self.code.labels and strangers[0].isdecimal():
            raise InputError(
                f"the mask of {path} numbers its classes, and the model's have names ({some(self.code.labels)}); "
                f"name each number on a line of {NAMES_FILE} beside the masks"
            )
        if strangers and self.strict:
            raise InputError(
                f"the mask of {path} has {some(strangers)}, which no training mask has; add training "
                f"images of that class, or give --ignore {strangers[0]}"
            )
        return classes

    def __getitem__(self, number: int) -> Windowed | InputError:
        try:
            picture = self.source.read(number, self.preprocessing.pixel_format)
            classes = torch.from_numpy(self.classes(number, picture.size)) if self.code else None
            return Windowed(
                number, picture.size, torch.from_numpy(self.windows.crops(picture, self.preprocessing)), classes
            )
        except InputError as error:  # Raised in a worker, it would come back wrapped in a traceback.
            return error

    def __iter__(self) -> Iterator[Windowed]:
        numbers, count = self.numbers.tolist(), 0
        workers, reading = min(self.workers, len(numbers) // 8), self.preprocessing.pixel_format
        window = math.prod(self.windows.size) * reading.channels * (1 if reading.dtype == "uint8" else 4)
        check_shared_memory(workers * PREFETCH * window)  # The least, as an image may take several windows.
        for number, found in zip(numbers, in_workers(self, numbers, workers), strict=True):
            if isinstance(found, UnreadableImage):
                self.unreadable[self.source.path(number)] = str(found)
            elif isinstance(found, InputError):
                raise found
            else:
                count += 1
                yield found
        if numbers and not count:
            path, reason = next(iter(self.unreadable.items()))
            raise InputError(f"no image of {self.source.location} can be used; {path}: {reason}")

    def check(self) -> None:
        """Refuse bad masks before any costly work."""
        if not sum(image.classes is not None and bool((image.classes >= 0).any()) for image in self):
            raise InputError(f"every pixel of the masks of {self.source.location} is unlabelled; see --ignore")


class Segmenter(nn.Module):
    """Called on normalised windows, it gives logits of their size. `head` is set once it is fitted."""

    head: nn.Module

    def __init__(self, model: Any, preprocessing: Preprocessing, windows: Windows, fast: bool = True) -> None:
        super().__init__()
        if fast := fast and inference_is_fast.get():
            use_fast_products(model)
        self.preprocessing, self.windows = preprocessing, windows
        backbone = adaptor_for(model)(model, windows.size, fast=fast)
        self.levels = dense_levels(backbone, preprocessing.pixel_format.channels)
        self.network = Network(self.levels.stages).eval()
        self._context = Context(0, 0, np.arange(1), torch.device("cpu"))  # Only training draws from it.

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    def _features(self, images: Tensor) -> list[Tensor]:
        return levels_in(self.network({"x": images}, self._context), "x")

    def forward(self, images: Tensor) -> Tensor:
        return enlarged(self.head(*self._features(images)), self.windows.size)

    @torch.no_grad()
    def features(self, crops: Tensor) -> list[Tensor]:
        with inferring((like := next(self.network.parameters())).device):
            found = [level.to(like.dtype) for level in self._features(self.preprocessing.inputs(crops, like))]
        if not all(level.sum().isfinite() for level in found):
            raise TrainingError("the model gives features that are not finite")
        return found

    @torch.no_grad()
    def segment(self, crops: Tensor, shape: tuple[int, int]) -> tuple[np.ndarray, np.ndarray]:
        """Each pixel's class and confidence, from the window whose centre is nearest."""
        classes, confidence = np.empty(shape, np.int16), np.empty(shape, np.float16)
        each = (logits for some in crops.split(WINDOWS_AT_ONCE) for logits in self.head(*self.features(some)).float())
        for box, logits in zip(self.windows.boxes(shape), each, strict=True):
            top, winner, total = (logits.new_full(box.shape, value) for value in (-torch.inf, 0, -torch.inf))
            at_once = max(1, _ENLARGED_VALUES // top.numel())
            for first in range(0, len(logits), at_once):
                full = enlarged(logits[None, first : first + at_once], box.shape)[0]
                best, which = full.max(0)
                top, winner = top.maximum(best), torch.where(best > top, which + first, winner)
                total = total.logaddexp(full.logsumexp(0))
            classes[box.own] = winner[box.inner].cpu().numpy()
            confidence[box.own] = (top - total)[box.inner].exp().cpu().numpy()
        return classes, confidence
