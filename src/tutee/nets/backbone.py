"""Choosing a model's adaptor, and building the backbone that a run trains."""

from typing import Any

from torch import nn

from tutee.errors import InputError
from tutee.nets.adaptor import Adaptor, Size
from tutee.nets.architecture import Architecture
from tutee.nets.convnext import ConvNeXtAdaptor
from tutee.nets.mit import MiTAdaptor
from tutee.nets.resnet import ResNetAdaptor
from tutee.nets.swin import SwinAdaptor
from tutee.nets.vit import ViTAdaptor

ADAPTORS: tuple[type[Adaptor], ...] = (ViTAdaptor, ResNetAdaptor, SwinAdaptor, MiTAdaptor, ConvNeXtAdaptor, Adaptor)
EXAMPLES = {"vit": "plain ViTs (vit_mini, vit_small_patch16_224, ...)", "mit": "MiT (mit_b0 to mit_b5)"}


def adaptor_for(model: Any) -> type[Adaptor]:
    return next(adaptor for adaptor in ADAPTORS if adaptor.accepts(model))


def check_size(architecture: Architecture, size: Size, setting: str) -> None:
    multiple = adaptor_for(architecture.sketch).multiple(architecture.sketch)
    if size[0] % multiple[0] or size[1] % multiple[1]:
        nearest = (max(1, round(side / step)) * step for side, step in zip(size, multiple, strict=True))
        raise InputError(
            f"{setting} {size[0]}x{size[1]} is not a multiple of the backbone's {multiple[0]}x{multiple[1]} patch; "
            f"try {'x'.join(map(str, nearest))}"
        )


def fitted(architecture: Architecture, size: Size, channels: int) -> Architecture:
    """The architecture for images of this size and number of channels."""
    sketch = architecture.sketch
    return architecture.with_args(adaptor_for(sketch).size_args(sketch, size) | {"in_chans": channels})


def has_batch_norm(model: nn.Module) -> bool:
    return any(getattr(module, "running_mean", None) is not None for module in model.modules())
