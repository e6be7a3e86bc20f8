"""Linear layers whose weights stay as they are, for bf16 on the CPU.

Left to themselves, autocast rounds a weight and oneDNN rearranges it at every call. Here that happens once.
"""

from typing import Any

import torch
from timm.layers import GELU, Mlp
from torch import Tensor, nn
from torch.nn import functional as F

from tutee.nets.layers.linear import is_bare
from tutee.system.devices import quickest_precision


class _PackedLinear(nn.Linear):
    """A linear layer with a packed weight. With `then_gelu` it applies GELU while the product is in the cache."""

    then_gelu = False
    _packed: tuple[int, Tensor, Tensor | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Packed tensors cannot be copied, so a copy packs its own."""
        return self.__dict__ | {"_packed": None}

    def forward(self, input: Tensor) -> Tensor:
        in_bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
        learns = input.requires_grad or self.weight.requires_grad
        if torch.compiler.is_compiling() or learns or not (input.is_cpu and in_bf16 and input.numel()):
            product = super().forward(input)
            return F.gelu(product) if self.then_gelu else product
        version = sum(tensor._version for tensor in self.parameters() if not tensor.is_inference())
        if self._packed is None or self._packed[0] != version:
            weight = torch.ops.mkldnn._reorder_linear_weight(self.weight.bfloat16(), None)
            self._packed = version, weight, None if self.bias is None else self.bias.bfloat16()
        then: tuple[str, list[float], str] = ("gelu", [], "none") if self.then_gelu else ("none", [], "")
        return torch.ops.mkldnn._linear_pointwise(input.bfloat16(), *self._packed[1:], *then)


def pack_fixed_weights(model: nn.Module, device: torch.device, precision: str) -> None:
    """Pack the model's frozen linear layers, if the CPU multiplies in bf16.

    The packed copies take half as much memory as the weights.
    """
    if not (device.type == "cpu" and precision == quickest_precision(device) == "bf16"):
        return
    for layer in model.modules():
        fixed = not any(x.requires_grad for x in layer.parameters(recurse=False))
        if is_bare(layer) and isinstance(layer, nn.Linear) and fixed and layer.weight.dtype == torch.float32:
            layer.__class__ = _PackedLinear
    for mlp in model.modules():
        if type(mlp) is Mlp and type(mlp.fc1) is _PackedLinear and is_exact_gelu(mlp.act):
            mlp.fc1.then_gelu = True
            mlp.act = nn.Identity()


def is_exact_gelu(activation: object) -> bool:
    return type(activation) is GELU or (type(activation) is nn.GELU and activation.approximate == "none")
