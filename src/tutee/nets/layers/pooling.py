"""Average pooling to any size, on every device. torch's own lacks some sizes on MPS, and an exact gradient on CUDA."""

import torch
from torch import Tensor
from torch.nn import functional as F


def _windows(inputs: int, outputs: int, like: Tensor) -> Tensor:
    """Return the (outputs, inputs) matrix that averages along one axis."""
    starts = torch.arange(outputs, device=like.device)[:, None]
    places = torch.arange(inputs, device=like.device)
    inside = ((places + 1) * outputs > starts * inputs) & (places * outputs < (starts + 1) * inputs)
    return inside.to(like.dtype) / inside.sum(1, keepdim=True)


def pool_by_products(x: Tensor, size: tuple[int, int]) -> Tensor:
    return _windows(x.shape[-2], size[0], x) @ x @ _windows(x.shape[-1], size[1], x).T


def average_pool(x: Tensor, size: tuple[int, int]) -> Tensor:
    if x.is_mps or (x.is_cuda and x.requires_grad):
        return pool_by_products(x, size)
    return F.adaptive_avg_pool2d(x, size)
