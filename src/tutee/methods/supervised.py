"""Fine-tuning on labels or on masks. `tutee fit --finetune` fills in the options from the data."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.nn import functional as F

from tutee.config.defaults import Scale
from tutee.config.settings import BelowOne, Section
from tutee.config.tables import Table
from tutee.data.augment.draws import ViewGroup
from tutee.data.augment.views import MASK
from tutee.data.masks.code import MaskCode
from tutee.methods.base import LABEL, Loss, Method, Sum
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.backbones.levels import carried_levels, dense_levels, levels_in
from tutee.nets.segmentation_head import HIDDEN, SegmentationHead, loss_size, pixel_loss
from tutee.nets.stage import Context, Flow, Network, Stage


class SupervisedOptions(Section):
    """What both tasks need to know of the labels."""

    weights: tuple[float, ...]
    """Each class's weight in the loss."""
    labels_checksum: int = 0
    """So that a run does not resume on other labels."""


Own = TypeVar("Own", bound=SupervisedOptions)


class _Supervised(Method[Own]):
    """One view of each image goes through the whole backbone and a new head."""

    keeps_heads = True

    @classmethod
    def defaults(cls, scale: Scale) -> Table:
        rate = (3e-4 if scale.batch_norm else 5e-5) * math.sqrt(scale.batch_size / 32) * 256 / scale.batch_size
        optimizer = scale.optimizer_settings({"lr": float(f"{rate:.3g}"), "weight_decay": 0.05})
        return {
            "backbone": {"trained_blocks": "all"},
            "views": {"area": (0.5, 1.0), "grey": 0.0, "blur": 0.0, "solarise": 0.0},
            "optimizer": optimizer | {"head_lr_factor": 10.0 if scale.batch_norm else 40.0, "layer_decay": 0.9},
            "monitor": {"select": False, "health_images": 0, "mask_images": 0, "report": False},
        }

    def views(self) -> Sequence[ViewGroup]:
        return [ViewGroup("image", ("first",))]

    def class_weights(self, like: Tensor) -> Tensor:
        return like.new_tensor(self.options.weights)


class ClassifyOptions(SupervisedOptions):
    """The classes, and the loss."""

    classes: tuple[str, ...]
    smoothing: BelowOne = 0.1
    """The share of each label that is spread over all classes."""


class Classify(_Supervised[ClassifyOptions]):
    """Cross-entropy through a linear layer."""

    name = "classify"
    Options = ClassifyOptions

    @classmethod
    def supervision(cls, options: ClassifyOptions) -> Sequence[str]:
        return options.classes

    def build(self, backbone: Adaptor) -> None:
        head = nn.Linear(backbone.width, len(self.options.classes))
        for weight in head.parameters():  # So the first steps send no noise into the backbone.
            nn.init.zeros_(weight)
        self.student = backbone.network(head=head)

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        logits, labels = output["image"], output[LABEL].long()
        losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=self.options.smoothing)
        accuracy = Sum((logits.argmax(1) == labels).to(logits.dtype).sum(), len(labels))
        weighted = (losses * self.class_weights(logits)[labels]).sum()
        return Loss({"class_loss": Sum(weighted, len(labels))}, {"train_accuracy": accuracy})


class SegmentOptions(SupervisedOptions):
    """The masks' classes."""

    code: MaskCode


class _DenseHead(Stage):
    """Reads the levels that were carried along."""

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        return self.chain[0](x, *args)

    def run(self, stream: str, flow: Flow) -> Flow:
        return {stream: self.compute(*levels_in(flow, stream))}

    def forward(self, flow: Flow, context: Context) -> Flow:
        return {name: x for name, x in super().forward(flow, context).items() if name not in carried_levels(flow)}


class Segment(_Supervised[SegmentOptions]):
    """Cross-entropy at each labelled pixel."""

    name = "segment"
    Options = SegmentOptions
    trains_pooled = False

    @classmethod
    def supervision(cls, options: SegmentOptions) -> MaskCode:
        return options.code

    def build(self, backbone: Adaptor) -> None:
        levels = dense_levels(backbone, self.settings.data.channels, training=True)
        head = SegmentationHead(levels.widths, len(self.options.code.values), HIDDEN)
        self.student = Network([*levels.stages, _DenseHead("head", {"head": head})])

    def loss(self, output: Flow, target: Flow, context: Context) -> Loss:
        logits = output["image"]
        classes = F.interpolate(output[MASK][:, None], loss_size(self.settings.views.size), mode="nearest-exact")[:, 0]
        # Unlabelled pixels count in the divisor, which is then the same in every micro-batch.
        return Loss(
            {"pixel_loss": Sum(pixel_loss(logits, classes.long(), self.class_weights(logits)), classes.numel())}
        )
