"""Choosing a model's adaptor, and building the backbone that a run trains."""

from typing import Any

from torch import nn

from tutee.nets.backbones.adaptor import Adaptor, Size
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.convnext import ConvNeXtAdaptor
from tutee.nets.backbones.eva import EvaAdaptor
from tutee.nets.backbones.hybrid import HybridAdaptor
from tutee.nets.backbones.mit import MiTAdaptor
from tutee.nets.backbones.resnet import ResNetAdaptor
from tutee.nets.backbones.swin import SwinAdaptor
from tutee.nets.backbones.vit import ViTAdaptor
from tutee.system.errors import InputError

ADAPTORS: tuple[type[Adaptor], ...] = (
    ViTAdaptor,
    EvaAdaptor,
    HybridAdaptor,
    ResNetAdaptor,
    SwinAdaptor,
    MiTAdaptor,
    ConvNeXtAdaptor,
    Adaptor,
)
EXAMPLES = {
    "vit": "plain ViTs (vit_mini, vit_small_patch16_224, ...)",
    "eva": "ViTs with rotary positions (vit_small_patch16_dinov3, ...)",
    "hybrid": "vit_mini_stem",
    "mit": "MiT (mit_b0 to mit_b5)",
}


def adaptor_for(model: Any) -> type[Adaptor]:
    return next(adaptor for adaptor in ADAPTORS if adaptor.accepts(model))


def check_size(architecture: Architecture, size: Size, setting: str) -> None:
    multiple = adaptor_for(architecture.meta_model).multiple(architecture.meta_model)
    if size[0] % multiple[0] or size[1] % multiple[1]:
        nearest = (max(1, round(side / step)) * step for side, step in zip(size, multiple, strict=True))
        raise InputError(
            f"{setting} {size[0]}x{size[1]} is not a multiple of the backbone's {multiple[0]}x{multiple[1]} patch; "
            f"try {'x'.join(map(str, nearest))}"
        )


def fitted(architecture: Architecture, size: Size, channels: int) -> Architecture:
    """The architecture for images of this size and number of channels."""
    meta_model = architecture.meta_model
    return architecture.with_args(adaptor_for(meta_model).size_args(meta_model, size) | {"in_chans": channels})


def has_batch_norm(model: nn.Module) -> bool:
    return any(getattr(module, "running_mean", None) is not None for module in model.modules())
