"""The heads that sit between a backbone and a loss."""

import contextlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class _Mlp(nn.Sequential):
    """Its first layer is never in half precision: a young ViT's features differ by less than bf16's rounding of what
    they share, and BatchNorm would then magnify that rounding."""

    def forward(self, input: Tensor) -> Tensor:
        first, *others = self
        with contextlib.nullcontext() if input.is_meta else torch.autocast(input.device.type, enabled=False):
            x = first(input.to(torch.promote_types(input.dtype, torch.float32)))
        for layer in others:
            x = layer(x)
        return x


def mlp(widths: Sequence[int], *, bias: bool = True) -> nn.Sequential:
    """Linear layers with BatchNorm and ReLU between them."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs, bias=bias), nn.BatchNorm1d(outputs), nn.ReLU()]
    return _Mlp(*layers[:-2])


class _RowNorms(torch.autograd.Function):
    """torch's own backward pass goes over the matrix three times, and this one once."""

    @staticmethod
    def forward(context: Any, matrix: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(matrix, dim=1, keepdim=True)
        context.save_for_backward(matrix, norms)
        return norms

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        matrix, norms = context.saved_tensors
        return matrix * (gradients[0] / norms)


class Prototypes(nn.Module):
    """A weight-normalised linear layer without bias."""

    def __init__(self, inputs: int, outputs: int, learn_gain: bool, fast: bool) -> None:
        super().__init__()
        self.fast = fast
        self.weight_g = nn.Parameter(torch.ones(outputs, 1), requires_grad=learn_gain)
        self.weight_v = nn.Linear(inputs, outputs, bias=False).weight

    def forward(self, x: Tensor) -> Tensor:
        if self.fast:  # Scaling the outputs rather than the weight avoids a copy of the largest tensor in the model.
            return F.linear(x, self.weight_v) * (self.weight_g / _RowNorms.apply(self.weight_v))[:, 0]
        return F.linear(x, self.weight_g * self.weight_v / torch.linalg.vector_norm(self.weight_v, dim=1, keepdim=True))


class PrototypeHead(nn.Module):
    """An MLP, whose normalised output is scored against learnt prototypes."""

    def __init__(
        self, widths: Sequence[int], out_dim: int, *, batch_norm: bool, learn_gain: bool, fast: bool = True
    ) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for number, (inputs, outputs) in enumerate(pairwise(widths), 2):
            layer = nn.Linear(inputs, outputs)
            nn.init.trunc_normal_(layer.weight, std=0.02)
            nn.init.zeros_(layer.bias)
            layers.append(layer)
            if number < len(widths):
                layers += [nn.BatchNorm1d(outputs), nn.GELU()] if batch_norm else [nn.GELU()]
        self.mlp = nn.Sequential(*layers)
        self.last_layer = Prototypes(widths[-1], out_dim, learn_gain, fast)

    def forward(self, x: Tensor) -> Tensor:
        return self.last_layer(F.normalize(self.mlp(x), dim=-1))
