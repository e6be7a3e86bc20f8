"""The head and the loss for fine-tuning a classifier."""

import zlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.config.settings import BelowOne
from tutee.data.augment.views import PerImage
from tutee.data.images.pixels import PixelFormat
from tutee.data.sources.source import Source
from tutee.evaluation.solver import class_weights
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.stage import Network
from tutee.system.devices import sent_like
from tutee.tasks.objective import Losses, Objective, with_linear_head


class CrossEntropy(Objective):
    """Cross-entropy through a linear layer."""

    task = "classification"

    classes: tuple[str, ...]
    weights: tuple[float, ...]
    """Each class's weight in the loss."""
    smoothing: BelowOne = 0.1
    """The share of each label that is spread over all classes."""

    @classmethod
    def for_labels(cls, labels: np.ndarray, classes: Sequence[str]) -> "CrossEntropy":
        weights = class_weights(torch.from_numpy(labels), len(classes)).double().numpy().round(4)
        return cls(classes=tuple(classes), weights=weights.tolist(), labels_checksum=zlib.crc32(labels.tobytes()))

    def supervision(self, images: Source, pixel_format: PixelFormat) -> PerImage:
        return PerImage(images.labels(self.classes))

    def network(self, backbone: Adaptor, channels: int) -> Network:
        return with_linear_head(backbone, len(self.classes))

    def losses(self, output: Tensor, targets: Tensor) -> Losses:
        labels = targets.long()
        each = F.cross_entropy(output, labels, reduction="none", label_smoothing=self.smoothing)
        loss = (each * sent_like(self.weights, output)[labels]).sum()
        hits = (output.argmax(1) == labels).to(output.dtype).sum()
        return Losses({"class_loss": loss}, len(labels), {"train_accuracy": hits})
