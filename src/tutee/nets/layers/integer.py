"""Linear layers in 8-bit integers, for inference on a CPU.

Each input channel is centred and scaled by the range that it showed on some images. A part of an outlying channel's
range moves into the weights (SmoothQuant, Xiao et al. 2023), so that it does not take the resolution of the others.
"""

import functools
import platform
from typing import Any, NamedTuple

import torch
from timm.layers import Mlp
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.nets.layers.opaque import Opaque, known_modules
from tutee.nets.layers.packed import is_exact_gelu
from tutee.system.devices import inference_is_fast

_ZERO = 128
_SHARED = 0.5  # With 0 each channel gets a range of its own, at the weights' cost. With 1 all share one.
_HEADROOM = 1.2  # Other images reach a little further than those that were measured.
_LEAST_WIDTH = 32


class _Range(NamedTuple):
    low: Tensor
    high: Tensor


@functools.cache
def _has_integer_kernels() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine().lower() in ("x86_64", "amd64")


def adds_up_in_32_bits() -> bool:
    """Without VNNI, an x86 processor adds pairs of products in 16 bits, which only 7-bit weights cannot overflow."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_vnni") or capabilities.get("avx_vnni"))


class IntegerLinear(nn.Module):
    """`layer`, for inputs within `seen`. Its weights are whole numbers of at most `largest_weight`."""

    gain: Tensor
    shift: Tensor
    codes: Tensor
    steps: Tensor
    offset: Tensor

    def __init__(self, layer: nn.Linear, seen: _Range, largest_weight: int) -> None:
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.then_gelu = False
        self._packed: Tensor | None = None

        centre = (seen.high + seen.low) / 2
        reach = (seen.high - seen.low) / 2 * _HEADROOM
        reach = reach.clamp_min(reach.median() / 4).clamp_min(1e-8)
        input_steps = reach * (reach.max() / reach) ** _SHARED / (_ZERO - 1)
        zero_code = (_ZERO - centre / input_steps).round()  # Whole, so that an input of 0 has no rounding error.
        scaled = layer.weight * input_steps
        steps = scaled.abs().amax(1).clamp_min(1e-20) / largest_weight
        codes = (scaled / steps[:, None]).round()
        offset = -steps * (codes @ zero_code) + (0 if layer.bias is None else layer.bias)
        # The half makes the truncation to bytes a rounding.
        buffers = {"gain": 1 / input_steps, "shift": zero_code + 0.5, "steps": steps, "offset": offset}
        for name, values in (buffers | {"codes": codes.to(torch.int8)}).items():
            self.register_buffer(name, values.detach())

    def __getstate__(self) -> dict[str, Any]:
        """Packed tensors cannot be copied, so a copy packs its own."""
        return self.__dict__ | {"_packed": None}

    def forward(self, x: Tensor) -> Tensor:
        levels = torch.addcmul(self.shift, x, self.gain).clamp_(0, 255).to(torch.uint8)
        if torch.onnx.is_in_onnx_export():
            shape = (*x.shape[:-1], self.out_features)
            sums = torch.onnx.ops.symbolic("MatMulInteger", (levels, self.codes.T), dtype=torch.int32, shape=shape)
        elif _has_integer_kernels() and inference_is_fast.get():
            return self._in_one_kernel(levels)
        else:
            sums = F.linear(levels.float(), self.codes.float())
        product = sums.float() * self.steps + self.offset
        return F.gelu(product) if self.then_gelu else product

    def _in_one_kernel(self, levels: Tensor) -> Tensor:
        if self._packed is None:
            self._packed = torch.ops.onednn.qlinear_prepack(self.codes, None)
        weights = self._packed, self.steps, torch.zeros_like(self.steps, dtype=torch.long), self.offset
        then: tuple[str, list[float], str] = ("gelu", [], "none") if self.then_gelu else ("none", [], "")
        return torch.ops.onednn.qlinear_pointwise(levels.contiguous(), 1.0, 0, *weights, 1.0, 0, torch.float32, *then)


@torch.no_grad()
def use_integers(model: nn.Module, images: Tensor, largest_weight: int) -> int:
    """Replace the model's linear layers, with the ranges that these inputs give. Return how many were replaced."""
    layers = [
        (parent, name, layer)
        for parent in known_modules(model)
        if not isinstance(parent, Opaque)
        for name, layer in parent.named_children()
        if isinstance(layer, nn.Linear) and min(layer.weight.shape) >= _LEAST_WIDTH
    ]
    seen = _ranges(model, [layer for _, _, layer in layers], images)
    for parent, name, layer in layers:
        if layer in seen:  # Others are never called: their owner reads their weights.
            setattr(parent, name, IntegerLinear(layer, seen[layer], largest_weight))
    for mlp in known_modules(model):
        if type(mlp) is Mlp and isinstance(mlp.fc1, IntegerLinear) and is_exact_gelu(mlp.act):
            mlp.fc1.then_gelu = True
            mlp.act = nn.Identity()
    return len(seen)


def _ranges(model: nn.Module, layers: list[nn.Linear], images: Tensor) -> dict[nn.Module, _Range]:
    seen: dict[nn.Module, _Range] = {}

    def note(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        rows = inputs[0].flatten(0, -2)
        found = _Range(rows.amin(0), rows.amax(0))
        earlier = seen.get(layer, found)
        seen[layer] = _Range(found.low.minimum(earlier.low), found.high.maximum(earlier.high))

    hooks = [layer.register_forward_pre_hook(note) for layer in layers]
    try:
        for some in images.split(4):
            model(some)
    finally:
        for hook in hooks:
            hook.remove()
    return seen
