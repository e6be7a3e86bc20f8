"""A convolutional backbone of tutee's under torchvision's Faster R-CNN: python examples/detection.py RUN"""

import sys
from collections import OrderedDict

import timm
import torch
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import FeaturePyramidNetwork


class Pyramid(torch.nn.Module):
    out_channels = 256

    def __init__(self, run):
        super().__init__()
        self.body = timm.create_model(
            f"local-dir:{run}/backbone", pretrained=True, features_only=True, out_indices=(-4, -3, -2, -1)
        )
        self.fpn = FeaturePyramidNetwork(self.body.feature_info.channels(), self.out_channels)

    def forward(self, images):
        return self.fpn(OrderedDict((str(number), level) for number, level in enumerate(self.body(images))))


def detector(run, classes, **options):
    backbone = Pyramid(run)
    anchors = AnchorGenerator(((32,), (64,), (128,), (256,)), ((0.5, 1.0, 2.0),) * 4)
    config = backbone.body.pretrained_cfg
    moments = {"image_mean": config["mean"], "image_std": config["std"]}
    return FasterRCNN(backbone, classes + 1, rpn_anchor_generator=anchors, **moments, **options)


if __name__ == "__main__":
    boxes = {"boxes": torch.tensor([[10.0, 10, 60, 80]]), "labels": torch.tensor([1])}
    print(detector(sys.argv[1], classes=1, min_size=128)([torch.rand(3, 128, 128)], [boxes]))
