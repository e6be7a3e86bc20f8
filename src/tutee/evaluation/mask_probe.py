"""The segmentation probe: a linear head on a model's frozen levels, scored on held-out masks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from tutee.data.masks.survey import MaskSurvey
from tutee.data.preprocess import Preprocessing
from tutee.data.sources.source import Source
from tutee.data.windows import Windows
from tutee.evaluation.comparison import Role
from tutee.evaluation.cost import cost_of
from tutee.evaluation.dense_head import HeadFitter, WindowFeatures
from tutee.evaluation.iou import MaskPredictions, confusion, overlaps
from tutee.evaluation.replicas import on_devices
from tutee.evaluation.segmenter import Segmenter, Windowed, WindowedImages
from tutee.model_io.pretrained import Pretrained

Part = tuple[Source, np.ndarray]
"""A source, and those of its images that have masks and are used."""


@dataclass
class MaskProbe:
    """The images and masks, which are the same for every model."""

    train: Part
    val: Part | None
    masks: MaskSurvey
    seed: int
    device: torch.device
    workers: int
    aside: float = 0.0
    """The share of the training images that gives a score of its own, and that the head does not see."""
    devices: Sequence[torch.device] = ()
    """Those that share the backbone's passes, if there are several. The first is `device`."""
    unreadable: dict[str, str] = field(default_factory=dict)

    def images(self, held_out: bool = True) -> int:
        return len(self.train[1]) + (len(self.val[1]) if self.val and held_out else 0)

    def measure(
        self,
        role: Role,
        model: Pretrained,
        preprocessing: Preprocessing,
        windows: Windows,
        advance: Callable[[int], None],
        held_out: bool = True,
    ) -> MaskPredictions:
        channels, code = preprocessing.pixel_format.channels, self.masks.code
        segmenter = Segmenter(model.create(windows.size, channels).to(self.device), preprocessing, windows)

        def read(part: Part) -> WindowedImages:
            return WindowedImages(*part, preprocessing, windows, code, self.workers, False, self.unreadable)

        features = WindowFeatures.of(segmenter, read(self.train), advance, self.devices)
        segmenter.head, training = HeadFitter(features, self.masks, self.seed, self.device).probe(self.aside)
        cost = cost_of(model.architecture, windows.size, channels)._asdict()
        found = MaskPredictions(role=role, name=model.name, size=windows.size, **cost, training=training)

        def prepare(own: Any) -> Callable[[Windowed], np.ndarray]:
            return lambda image: own.segment(image.crops, image.shape)[0]

        scored = read(self.val) if self.val and held_out else ()
        for image, predicted in on_devices(segmenter, self.devices or [self.device], prepare, scored):
            assert image.classes is not None
            found.images.append(image.number)
            found.overlaps.append(overlaps(confusion(image.classes.numpy(), predicted, len(code.values))).tolist())
            advance(1)
        return found
