"""Average pooling to any size, on every device. MPS has torch's own only for sizes that divide."""

import torch
from torch import Tensor
from torch.nn import functional as F


def _windows(inputs: int, outputs: int, like: Tensor) -> Tensor:
    """(outputs, inputs) weights."""
    starts, places = torch.arange(outputs, device=like.device)[:, None], torch.arange(inputs, device=like.device)
    inside = ((places + 1) * outputs > starts * inputs) & (places * outputs < (starts + 1) * inputs)
    return inside.to(like.dtype) / inside.sum(1, keepdim=True)


def pool_by_products(x: Tensor, size: tuple[int, int]) -> Tensor:
    return _windows(x.shape[-2], size[0], x) @ x @ _windows(x.shape[-1], size[1], x).T


def average_pool(x: Tensor, size: tuple[int, int]) -> Tensor:
    return pool_by_products(x, size) if x.is_mps else F.adaptive_avg_pool2d(x, size)
