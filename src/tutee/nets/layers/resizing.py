"""Resizing as matrix products. On CUDA, the gradient of `F.interpolate` adds up in an order that varies."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from tutee.system.devices import sent


@functools.cache
def _matrix(old: int, new: int, mode: str, antialias: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        identity = torch.eye(old, dtype=torch.float64, device="cpu")[None, None]
        return sent(F.interpolate(identity, (new, old), mode=mode, antialias=antialias)[0, 0].to(dtype), device)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant(old: int, new: int, mode: str, antialias: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    return _matrix(old, new, mode, antialias, dtype, device)


def resampler(old: int, new: int, mode: str, antialias: bool, like: Tensor) -> Tensor:
    """Return the resizing of one axis as a (new, old) matrix, in the type and on the device of `like`."""
    return _constant(old, new, mode, antialias, like.dtype, like.device)


def bilinear(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize (N, C, h, w) maps as `F.interpolate` does, with a gradient that repeats exactly on every device."""
    if tuple(maps.shape[2:]) == tuple(size):
        return maps
    if maps.is_cpu or not maps.requires_grad:
        return F.interpolate(maps, tuple(size), mode="bilinear")
    rows, columns = (
        resampler(old, new, "bilinear", False, maps) for old, new in zip(maps.shape[2:], size, strict=True)
    )
    return rows @ maps @ columns.T
