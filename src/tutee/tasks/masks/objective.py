"""The head and the loss for fine-tuning a segmenter."""

from typing import Any

from torch import Tensor
from torch.nn import functional as F

from tutee.data.masks.code import MaskCode
from tutee.nets.backbones.adaptor import Adaptor
from tutee.nets.backbones.levels import carried_levels, dense_levels, levels_in
from tutee.nets.segmentation_head import HIDDEN, SegmentationHead, loss_size, pixel_loss
from tutee.nets.stage import Context, Flow, Network, Stage
from tutee.tasks.objective import Losses, Objective


class _DenseHead(Stage):
    """Reads the grids that were carried along, and passes on only its own output."""

    def compute(self, x: Tensor, /, *args: Any) -> Any:
        return self.chain[0](x, *args)

    def run(self, stream: str, flow: Flow) -> Flow:
        return {stream: self.compute(*levels_in(flow, stream))}

    def forward(self, flow: Flow, context: Context) -> Flow:
        spent = carried_levels(flow)
        return {name: tensor for name, tensor in super().forward(flow, context).items() if name not in spent}


class PixelCrossEntropy(Objective):
    """Cross-entropy at each labelled pixel."""

    task = "segmentation"

    code: MaskCode
    weights: tuple[float, ...]
    """Each class's weight in the loss."""

    def supervision(self) -> MaskCode:
        return self.code

    def network(self, backbone: Adaptor, channels: int) -> Network:
        levels = dense_levels(backbone, channels, training=True)
        head = SegmentationHead(levels.widths, len(self.code.values), HIDDEN)
        return Network([*levels.stages, _DenseHead("head", {"head": head})])

    def losses(self, output: Tensor, targets: Tensor) -> Losses:
        size = loss_size((targets.shape[1], targets.shape[2]))
        classes = F.interpolate(targets[:, None], size, mode="nearest-exact")[:, 0]
        loss = pixel_loss(output, classes.long(), output.new_tensor(self.weights))
        # Unlabelled pixels count in the divisor, which is then the same in every micro-batch.
        return Losses({"pixel_loss": loss}, classes.numel(), {})
