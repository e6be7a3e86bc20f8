"""The memory layout of convolutions."""

from typing import Any

import torch
from torch import Tensor, nn

from tutee.nets.layers.opaque import known_modules


def _crashes_channels_last(module: nn.Module) -> bool:
    """Whether torch 2.14's CPU kernel corrupts memory for this layer. RepVGG and its relatives begin with one."""
    return (
        isinstance(module, nn.Conv2d)
        and module.kernel_size == (1, 1)
        and max(module.stride) > 1
        and module.in_channels < 16
    )


def _contiguous(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Tensor]:
    return (inputs[0].contiguous(),)


def guard_fragile_convolutions(model: nn.Module) -> None:
    for module in filter(_crashes_channels_last, model.modules()):
        module.register_forward_pre_hook(_contiguous)


def use_channels_last(model: nn.Module) -> None:
    """Let convolutions take images in the layout that they arrive in. On MPS, BatchNorm's backward pass fails in it."""
    for module in known_modules(model):
        if isinstance(module, nn.Conv2d) and not (module.weight.is_mps or _crashes_channels_last(module)):
            module.weight.data = module.weight.data.to(memory_format=torch.channels_last)
