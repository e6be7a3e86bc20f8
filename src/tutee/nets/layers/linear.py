"""Matrix products through oneDNN, on the processors where torch's default is slow.

torch multiplies through MKL, which leaves AVX-512 unused on AMD's processors. oneDNN, which torch already uses for
convolutions, does use it. The choice follows the processor and the shapes and never a clock, so a run repeats.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# Below these, copying into oneDNN's tensors costs more than it gains.
_LEAST_PRODUCTS = 2**23
_LEAST_WIDTH = 64


@functools.cache
def onednn_is_faster() -> bool:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return False
    try:
        with Path("/proc/cpuinfo").open() as description:
            return torch.backends.cpu.get_cpu_capability() == "AVX512" and "AuthenticAMD" in description.read(512)
    except OSError:
        return False


class _OtherLayout(torch.autograd.Function):
    """Converts to or from oneDNN's tensors. Unlike torch's conversions, it keeps no input for the backward pass."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        if x.is_mkldnn:
            return x.to_dense()
        return x.to_mkldnn()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _OtherLayout.forward(context, gradients[0])


def goes_through_onednn(x: Tensor, weight: Tensor) -> bool:
    return (
        not torch.compiler.is_compiling()
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and x.numel() * len(weight) >= _LEAST_PRODUCTS
        and min(weight.shape) >= _LEAST_WIDTH
        and not torch.is_autocast_enabled("cpu")
        and onednn_is_faster()
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, up to rounding."""
    if goes_through_onednn(x, weight):
        if not (torch.is_grad_enabled() and any(own is not None and own.requires_grad for own in (x, weight, bias))):
            return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")  # It copies nothing.
        rows = _OtherLayout.apply(x.reshape(-1, x.shape[-1]))
        return _OtherLayout.apply(F.linear(rows, weight.contiguous(), bias)).view(*x.shape[:-1], -1)
    return F.linear(x, weight, bias)


class _Linear(nn.Linear):
    """A linear layer that multiplies through `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def is_bare(layer: nn.Module) -> bool:
    """Whether a layer is no more than its weight and bias, so that a short cut may use those in its place."""
    hooked = getattr(layer, "_forward_hooks", None) or getattr(layer, "_forward_pre_hooks", None)
    return type(layer) in (nn.Linear, _Linear, nn.Conv2d) and not hooked


def use_fast_products(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear and onednn_is_faster():
            module.__class__ = _Linear
