"""The head and the loss for fine-tuning a segmenter."""

from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from tutee.data.augment import render_mask
from tutee.data.augment.draws import Geometry
from tutee.data.images.picture import Picture
from tutee.data.images.pixels import PixelFormat
from tutee.data.masks.code import MaskCode
from tutee.data.sources.source import Source
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.backbones.levels import dense_levels
from tutee.nets.segmentation_head import HIDDEN, SegmentationHead, loss_size, pixel_loss
from tutee.nets.stage import Network
from tutee.system.devices import sent_like
from tutee.system.errors import UnreadableImage
from tutee.tasks.objective import Losses, Objective, with_dense_head


class MaskTargets(NamedTuple):
    """Gives each view the classes of its pixels."""

    source: Source
    code: MaskCode
    pixel_format: PixelFormat

    def read(self, number: int, picture: Picture) -> np.ndarray:
        classes, _ = self.code.classes_of(self.source.read_mask(number, self.pixel_format))
        if classes.shape != picture.size:
            raise UnreadableImage("its mask has another size")
        return classes

    def render(self, target: np.ndarray, geometry: Geometry) -> np.ndarray:
        return render_mask.render(target, geometry)


class PixelCrossEntropy(Objective):
    """Cross-entropy at each labelled pixel."""

    task = "segmentation"

    code: MaskCode
    weights: tuple[float, ...]
    """Each class's weight in the loss."""

    def supervision(self, images: Source, pixel_format: PixelFormat) -> MaskTargets:
        return MaskTargets(images, self.code, pixel_format)

    def network(self, backbone: Adaptor, channels: int) -> Network:
        levels = dense_levels(backbone, channels, training=True)
        head = SegmentationHead(levels.widths, len(self.code.values), HIDDEN)
        return with_dense_head(levels, head)

    def losses(self, output: Tensor, targets: Tensor) -> Losses:
        size = loss_size((targets.shape[1], targets.shape[2]))
        classes = F.interpolate(targets[:, None], size, mode="nearest-exact")[:, 0]
        loss = pixel_loss(output, classes.long(), sent_like(self.weights, output))
        # Unlabelled pixels count in the divisor, which is then the same in every micro-batch.
        return Losses({"pixel_loss": loss}, classes.numel(), {})
