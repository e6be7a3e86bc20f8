"""The head and the loss for fine-tuning a detector."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tutee.config.settings import Count
from tutee.data.augment.draws import Geometry
from tutee.data.boxes.boxes import Boxes, mirrored, transposed
from tutee.data.boxes.reading import BoxReader
from tutee.data.images.picture import Picture
from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.backbones.levels import dense_levels
from tutee.nets.box_head import BoxHead, box_losses
from tutee.nets.stage import Network
from tutee.tasks.boxes.truth import padded, window_targets
from tutee.tasks.objective import Losses, Objective, with_dense_head

_UNIT = (1, 1)


class BoxTargets(NamedTuple):
    """Gives each view the boxes that it shows."""

    reader: BoxReader
    classes: Sequence[str]
    most_boxes: int

    def read(self, number: int, picture: Picture) -> Boxes:
        return self.reader.read(number, picture.size, picture.orientation).boxes

    def render(self, target: Boxes, geometry: Geometry) -> np.ndarray:
        top, left, height, width = geometry[:4]
        targets = window_targets(target, self.classes, (slice(top, top + height), slice(left, left + width)))
        corners = targets[:, :4]
        for _ in range(geometry.turns):  # Each is a quarter turn against the clock.
            corners = mirrored(transposed(corners), _UNIT, across=False, down=True)
        targets[:, :4] = mirrored(corners, _UNIT, geometry.flip, geometry.vertical_flip)
        return padded(targets, self.most_boxes)


class BoxLoss(Objective):
    """The quality focal loss of the classes, and the generalised IoU of the boxes."""

    task = "detection"

    classes: tuple[str, ...]
    depths: tuple[str, ...] | None = None
    most_boxes: Count
    """In any training image."""
    usual_boxes: Count
    """The loss is divided by this for each image, so that a batch without objects weighs no more than others."""

    def supervision(self, images: Source, pixel_format: PixelFormat) -> BoxTargets:
        return BoxTargets(BoxReader(images), self.classes, self.most_boxes)

    def network(self, backbone: Adaptor, channels: int) -> Network:
        levels = dense_levels(backbone, channels, training=True, depths=self.depths)
        return with_dense_head(levels, BoxHead(levels.widths, len(self.classes)))

    def losses(self, output: Tensor, targets: Tensor) -> Losses:
        return Losses(box_losses(output, targets), self.usual_boxes * len(targets), {})
