"""Scoring an image of any size, window by window, and drawing its heat map."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.data.images.picture import Picture
from tutee.data.preprocess import Preprocessing
from tutee.data.windows import Box, Windows
from tutee.features.network import FeatureNetwork, FeatureSpec
from tutee.tasks.anomalies.bank import window_scores
from tutee.tasks.windowed import inputs_of


def _enlarged(maps: Tensor, size: Iterable[int]) -> Tensor:
    return F.interpolate(maps[:, None], tuple(size), mode="bilinear")[:, 0]


class Inspected(NamedTuple):
    """The (windows, h, w) scores of one image's patches."""

    maps: Tensor
    boxes: list[Box]
    size: tuple[int, int]

    @classmethod
    def of(cls, maps: Iterable[Tensor], windows: Windows, size: tuple[int, int]) -> "Inspected":
        return cls(torch.cat([some.float().cpu() for some in maps]), windows.boxes(size), size)

    @property
    def score(self) -> float:
        return float(window_scores(self.maps).max())

    def pixels(self) -> np.ndarray:
        """Return each pixel's score, from the window whose centre is nearest."""
        scores = np.empty(self.size, np.float32)
        for box, window in zip(self.boxes, self.maps, strict=True):
            scores[box.own] = _enlarged(window[None], box.shape)[0][box.inner].numpy()
        return scores


def heat_map(scores: np.ndarray, threshold: float) -> Image.Image:
    """Return an image whose indices rise with the score, and reach 128 at the threshold. Its palette colours them."""
    from matplotlib import colormaps  # Slow to import.

    squares = np.square(scores)
    image = Image.fromarray(np.ceil(255 * squares / (squares + threshold**2 + 1e-12)).astype(np.uint8))
    image.putpalette(colormaps["inferno"](np.arange(256), bytes=True)[:, :3].tobytes())
    return image


class Inspector(nn.Module):
    """A timm model and a bank, for `tutee.load` and ONNX. It takes normalised windows to their scores and maps."""

    def __init__(self, backbone: nn.Module, bank: nn.Module, preprocessing: Preprocessing, spec: FeatureSpec) -> None:
        super().__init__()
        self.features = FeatureNetwork(backbone, preprocessing, spec, fast=False)
        self.bank = bank
        self.preprocessing = preprocessing

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.bank(*self.features(images))
        return window_scores(maps), _enlarged(maps, images.shape[2:])

    def inspect(self, picture: Picture, windows: Windows) -> Inspected:
        inputs = inputs_of(picture, windows, self.preprocessing, next(self.parameters()))
        return Inspected.of((self.bank(*self.features(some)) for some in inputs), windows, picture.size)
