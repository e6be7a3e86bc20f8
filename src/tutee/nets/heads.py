"""The heads that sit between a backbone and a loss."""

import contextlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class _Mlp(nn.Sequential):
    """An MLP whose first layer never runs in half precision.

    A young ViT's features differ by less than bf16's rounding of what they share, and BatchNorm would then magnify
    that rounding.
    """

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


class _ScaledProduct(torch.autograd.Function):
    """Computes x @ (gain * matrix / its rows' norms).T with little memory.

    The matrix is the largest tensor of the model, so the outputs are scaled in its place, and the two parts of its
    gradient are summed in one tensor.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, matrix: Tensor, gain: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(matrix, dim=1)
        product = F.linear(x, matrix)
        context.save_for_backward(x, matrix, gain, norms, product)
        return product * (gain / norms)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, matrix, gain, norms, product = context.saved_tensors
        of_gain = (gradients[0] * product).sum(0) / norms
        of_product = (gradients[0] * (gain / norms)).to(product.dtype)
        of_matrix = (of_product.T @ x.to(product.dtype)).to(matrix.dtype)
        of_matrix.addcmul_(matrix, (of_gain * gain / norms.square())[:, None], value=-1)
        return of_product @ matrix.to(product.dtype), of_matrix, of_gain


class Prototypes(nn.Module):
    """A weight-normalised linear layer without bias."""

    def __init__(self, inputs: int, outputs: int, learn_gain: bool, fast: bool) -> None:
        super().__init__()
        self.fast = fast
        self.weight_g = nn.Parameter(torch.ones(outputs, 1), requires_grad=learn_gain)
        self.weight_v = nn.Linear(inputs, outputs, bias=False).weight

    def forward(self, x: Tensor) -> Tensor:
        if self.fast:
            rows = _ScaledProduct.apply(x.flatten(0, -2), self.weight_v, self.weight_g[:, 0])
            return rows.unflatten(0, x.shape[:-1])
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
                if batch_norm:
                    layers.append(nn.BatchNorm1d(outputs))
                layers.append(nn.GELU())
        self.mlp = nn.Sequential(*layers)
        self.last_layer = Prototypes(widths[-1], out_dim, learn_gain, fast)

    def forward(self, x: Tensor) -> Tensor:
        return self.last_layer(F.normalize(self.mlp(x), dim=-1))
