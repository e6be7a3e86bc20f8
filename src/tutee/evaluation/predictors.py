"""A fitted backbone and head as one module."""

from typing import Any

import torch
from torch import nn

from tutee.data.preprocess import Preprocessing
from tutee.evaluation.segmenter import Segmenter
from tutee.model_io.fitted_folder import Head
from tutee.nets.segmentation_head import SegmentationHead


def classifier(backbone: nn.Module, head: Head) -> nn.Module:
    """Normalised images to logits."""
    classes, width = head.state["weight"].shape
    layer = nn.Linear(width, classes, device="meta")
    layer.load_state_dict(head.state, assign=True)
    return nn.Sequential(backbone, layer).eval()


def segmenter(backbone: Any, preprocessing: Preprocessing, head: Head, fast: bool = True) -> Segmenter:
    assert head.task.windows
    model = Segmenter(backbone, preprocessing, head.task.windows, fast)
    with torch.device("meta"):
        model.head = SegmentationHead(model.levels.widths, len(head.task.classes), len(head.state["mix.bias"]))
    model.head.load_state_dict(head.state, assign=True)
    return model.to(model.device).eval()
