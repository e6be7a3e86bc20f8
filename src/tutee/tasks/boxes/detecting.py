"""Finding the objects in an image of any size, window by window."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms

from tutee.data.boxes.boxes import areas, clipped
from tutee.data.images.picture import Picture
from tutee.data.preprocess import Preprocessing
from tutee.data.windows import Box, PaddedWindows
from tutee.evaluation.box_matching import Found
from tutee.features.network import FeatureNetwork, FeatureSpec
from tutee.tasks.windowed import inputs_of

LEAST_CONFIDENCE = 0.02
"""Answers below this are never given, whatever the threshold."""
SAME_OBJECT = 0.55
"""The IoU above which two answers of a class are taken for one object."""
MOST_CANDIDATES = 5000
"""In one window."""


class Detections(NamedTuple):
    """What a detector found in one image, down to `LEAST_CONFIDENCE`."""

    found: Found
    size: tuple[int, int]
    orientation: int


def flattened(output: Tensor) -> tuple[Tensor, Tensor]:
    """Return a head's (rows, points, 4) corners and its (rows, points, classes) confidences."""
    points = output.flatten(1, 2)
    return points[..., :4], points[..., 4:].sigmoid()


def _in_window(corners: Tensor, confidences: Tensor, box: Box, size: tuple[int, int]) -> Found:
    """Return the candidates whose centres are this window's own, in the image's pixels."""
    best, places = confidences.flatten().topk(min(MOST_CANDIDATES, confidences.numel()))
    places = places[best >= LEAST_CONFIDENCE]
    rows, columns = box.seen
    shares = corners[places // confidences.shape[1]].double().numpy()
    pixels = clipped(shares * (box.shape[::-1] * 2) + [columns.start, rows.start] * 2, size)
    found = Found((places % confidences.shape[1]).numpy(), pixels, best[: len(places)].double().numpy())

    across, down = (pixels[:, :2] + pixels[:, 2:]).T / 2
    rows, columns = box.own
    is_own = (rows.start <= down) & (down < rows.stop) & (columns.start <= across) & (across < columns.stop)
    return found.take(is_own & (areas(pixels) > 0))


@torch.no_grad()
def joined(outputs: Iterable[Tensor], boxes: list[Box], size: tuple[int, int]) -> Found:
    """Turn a head's outputs for an image's windows, a few at a time, into one answer for each object."""
    windows = itertools.chain.from_iterable(zip(*flattened(output.float().cpu()), strict=True) for output in outputs)
    parts = [_in_window(*window, box, size) for window, box in zip(windows, boxes, strict=True)]
    found = Found(*map(np.concatenate, zip(*parts, strict=True)))
    classes, corners, confidences = map(torch.from_numpy, found)
    return found.take(batched_nms(corners, confidences, classes, SAME_OBJECT).numpy())


class Detector(nn.Module):
    """A timm model and a head, for `tutee.load` and ONNX. It takes normalised windows to corners and confidences."""

    def __init__(self, backbone: nn.Module, head: nn.Module, preprocessing: Preprocessing, spec: FeatureSpec) -> None:
        super().__init__()
        self.features = FeatureNetwork(backbone, preprocessing, spec, fast=False)
        self.head = head
        self.preprocessing = preprocessing

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return flattened(self.head(*self.features(images)))

    def detect(self, picture: Picture, windows: PaddedWindows) -> Detections:
        inputs = inputs_of(picture, windows, self.preprocessing, next(self.parameters()))
        outputs = (self.head(*self.features(some)) for some in inputs)
        return Detections(joined(outputs, windows.boxes(picture.size), picture.size), picture.size, picture.orientation)
