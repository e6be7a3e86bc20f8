"""Giving each pixel of an image of any size its class, window by window."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tutee.data.images.picture import Picture
from tutee.data.preprocess import Preprocessing
from tutee.data.survey import Survey
from tutee.data.windows import Box, Windows
from tutee.features.backbone import Backbone
from tutee.features.extractor import Extractor
from tutee.features.input_size import nearest_size, size_step
from tutee.features.network import DENSE, FeatureNetwork
from tutee.nets.layers.resizing import bilinear
from tutee.tasks.windowed import Windowed, WindowedImages, by_image, inputs_of

_ENLARGED_VALUES = 2**25


class PixelClasses(NamedTuple):
    """Two arrays of an image's height and width."""

    classes: np.ndarray
    confidence: np.ndarray


def choose_windows(
    backbone: Backbone, survey: Survey, size_was_asked: bool, shrink: int | None, fitted: object | None
) -> Windows:
    """Return the windows for segmenting such images. A model that is a segmenter already keeps its own."""
    own = getattr(fitted, "windows", None)
    if isinstance(own, Windows) and not (size_was_asked or shrink):
        return own
    architecture = backbone.weights.architecture
    size = backbone.size if size_was_asked else None
    windows = Windows.choose(survey.typical_size, size_step(architecture), size, shrink)
    return windows.model_copy(update={"size": nearest_size(architecture, windows.size)})


def segment(extractor: Extractor, head: nn.Module, images: WindowedImages) -> Iterator[tuple[Windowed, PixelClasses]]:
    """Yield each readable image with its classes. Only a few windows' features are held at a time."""
    for image, logits in by_image(extractor, images, head.to(extractor.placement.device)):
        yield image, stitch(itertools.chain.from_iterable(logits), images.windows.boxes(image.shape), image.shape)


@torch.no_grad()
def stitch(logits: Iterable[Tensor], boxes: list[Box], shape: tuple[int, int]) -> PixelClasses:
    """Join the windows' (classes, h, w) logits. Each pixel is taken from the window whose centre is nearest."""
    classes = np.empty(shape, np.int16)
    confidence = np.empty(shape, np.float16)
    for box, window in zip(boxes, logits, strict=True):
        winner, probability = _likeliest(window.float(), box.shape)
        classes[box.own] = winner[box.inner].cpu().numpy()
        confidence[box.own] = probability[box.inner].cpu().numpy()
    return PixelClasses(classes, confidence)


def _likeliest(logits: Tensor, shape: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return each pixel's class and its probability at this size. A few classes are enlarged at a time."""
    highest = logits.new_full(shape, -torch.inf)
    winner = logits.new_zeros(shape)
    log_total = logits.new_full(shape, -torch.inf)
    at_once = max(1, _ENLARGED_VALUES // highest.numel())
    for first in range(0, len(logits), at_once):
        some = bilinear(logits[None, first : first + at_once], shape)[0]
        best, place = some.max(0)
        winner = torch.where(best > highest, place + first, winner)
        highest = highest.maximum(best)
        log_total = log_total.logaddexp(some.logsumexp(0))
    return winner, (highest - log_total).exp()


class Segmenter(nn.Module):
    """A timm model and a head, for `tutee.load` and ONNX. It takes normalised windows to logits of their size."""

    def __init__(self, backbone: nn.Module, head: nn.Module, preprocessing: Preprocessing, windows: Windows) -> None:
        super().__init__()
        self.features = FeatureNetwork(backbone, preprocessing, DENSE, fast=False)
        self.head = head
        self.preprocessing = preprocessing
        self.windows = windows

    def forward(self, images: Tensor) -> Tensor:
        return bilinear(self.head(*self.features(images)), self.windows.size)

    def segment(self, picture: Picture) -> PixelClasses:
        inputs = inputs_of(picture, self.windows, self.preprocessing, next(self.parameters()))
        logits = (window for some in inputs for window in self.head(*self.features(some)))
        return stitch(logits, self.windows.boxes(picture.size), picture.size)
