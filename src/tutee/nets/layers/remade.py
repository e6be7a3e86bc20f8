"""Linear layers that make their input again for the backward pass, rather than keep it.

A norm and an activation keep their own inputs anyway, and cost little beside the product that follows them. Their
outputs are over a third of what a transformer block would hold.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.nets.layers.linear import goes_through_onednn, is_bare

_LEAST_VALUES = 2**20  # A smaller input is not worth the second call.


class _Product(torch.autograd.Function):
    """A linear map of the rows `x`, which the backward pass makes again as `make(source)`."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, source: Tensor, make: Callable[[Tensor], Tensor]
    ) -> Tensor:
        context.save_for_backward(source, weight)
        context.make = make
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        source, weight = context.saved_tensors
        (gradient,) = gradients
        x_needs_gradient, _, bias_needs_gradient, *_ = context.needs_input_grad
        of_weight = gradient.T @ context.make(source).flatten(0, -2)
        of_x = gradient @ weight if x_needs_gradient else None
        of_bias = gradient.sum(0) if bias_needs_gradient else None
        return of_x, of_weight, of_bias, None, None


def layer_after(layer: Any, make: Callable[[Tensor], Tensor], source: Tensor) -> Tensor:
    """Return `layer(make(source))`. `make` must be cheap and have no state, as it may run again."""
    x = make(source)
    if (
        torch.compiler.is_compiling()
        or not (x.is_cpu and is_bare(layer) and torch.is_grad_enabled() and layer.weight.requires_grad)
        or "forward" in vars(layer)  # A pipeline is putting off its weight's gradient.
        or getattr(make, "inplace", False)
        or x.numel() < _LEAST_VALUES
        or torch.is_autocast_enabled("cpu")
        or goes_through_onednn(x, layer.weight)
    ):
        return layer(x)
    return _Product.apply(x.flatten(0, -2), layer.weight, layer.bias, source.detach(), make).unflatten(0, x.shape[:-1])
