"""A backward pass in two halves (Qi et al. 2024).

The rank before this one waits for the gradient of its output, and nobody waits for those of the weights. So the
products that give the weights' gradients are put off until a gap in the schedule.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge


class _InputHalf(torch.autograd.Function):
    """Keeps a layer's own graph apart, so that it can be followed once to the input and later to the weights."""

    @staticmethod
    def forward(context: Any, x: Tensor, layer: Callable[[Tensor], Tensor], owed: list[Any]) -> Tensor:
        with torch.enable_grad():
            inner = x.detach().requires_grad_()
            output = layer(inner)
            context.apart = get_gradient_edge(output), inner, owed
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        edge, inner, owed = context.apart
        del context.apart
        owed.append((edge, gradients[0]))
        return torch.autograd.grad([edge], [inner], gradients, retain_graph=True)[0], None, None


class WeightGradients:
    """Holds the postponed weight gradients of a network's linear and convolutional layers, by micro-batch."""

    def __init__(self, network: nn.Module) -> None:
        products = (m for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d))
        self._layers = [layer for layer in products if layer.weight.requires_grad and "forward" not in vars(layer)]
        self._weights = list({w: None for layer in self._layers for w in layer.parameters() if w.requires_grad})
        self._owed: dict[int, list[tuple[GradientEdge, Tensor]]] = {}

    @contextlib.contextmanager
    def put_off(self, micro: int) -> Iterator[None]:
        """Wrap a forward pass, so that its backward pass leaves the weights' gradients for `add` to compute."""
        owed = self._owed[micro] = []

        def split(whole: Callable[..., Tensor], *inputs: Any, **named: Any) -> Tensor:
            if len(inputs) == 1 and not named and inputs[0].requires_grad:
                return _InputHalf.apply(inputs[0], whole, owed)
            return whole(*inputs, **named)

        for layer in self._layers:
            vars(layer)["forward"] = functools.partial(split, layer.forward)
        try:
            yield
        finally:
            for layer in self._layers:
                del vars(layer)["forward"]

    def add(self, micro: int) -> None:
        if owed := self._owed.pop(micro):
            edges, gradients = zip(*owed, strict=True)
            torch.autograd.backward(edges, gradients, inputs=self._weights)
