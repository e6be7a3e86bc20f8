"""Stochastic depth and dropout that depend on each sample's key, and not on who else is in its micro-batch."""

import math

import numpy as np
import torch
from timm.layers import DropPath
from torch import Tensor, nn
from torchvision.ops import StochasticDepth

from tutee.system import keyed
from tutee.system.devices import sent


class KeyedDrop(nn.Module):
    """A layer that drops at random. Its stage calls `draw` with one key for each row before every pass."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate

    def draw(self, keys: keyed.Keys, device: torch.device) -> None:
        raise NotImplementedError


class KeyedDropPath(KeyedDrop):
    """Stochastic depth: drops a whole branch for some rows."""

    factors: Tensor
    place = 0
    """Its row in the table of factors that its network sends to the device."""

    @property
    def factor(self) -> float:
        """What a kept branch is scaled by. Rounded to fp32, which every device has, in every precision."""
        return float(np.float32(1 / (1 - self.rate)))

    def drawn(self, keys: keyed.Keys) -> np.ndarray:
        """Return the factor of each row, which is 0 where it is dropped."""
        return np.float32(self.factor) * (keyed.uniform(keys, 1)[:, 0] >= self.rate)

    def draw(self, keys: keyed.Keys, device: torch.device) -> None:
        self.factors = sent(torch.from_numpy(self.drawn(keys)), device)

    def added_to(self, x: Tensor, branch: Tensor) -> Tensor:
        """Return `x + self(branch)` in one operator."""
        return torch.addcmul(x, branch, self.factors.view(-1, *[1] * (x.ndim - 1)))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        return x * self.factors.to(x.dtype).view(-1, *[1] * (x.ndim - 1))


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


class KeyedDropout(KeyedDrop):
    """Dropout of elements or of whole `channels`. It needs so many numbers that it hashes them on the device."""

    def __init__(self, rate: float, channels: bool = False) -> None:
        super().__init__(rate)
        self.channels = channels

    def draw(self, keys: keyed.Keys, device: torch.device) -> None:
        self.keys = sent(torch.from_numpy(keys.view(np.int64)), device)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        shape = (*x.shape[:2], *[1] * (x.ndim - 2)) if self.channels else x.shape
        counters = torch.arange(1, math.prod(shape) // len(self.keys) + 1, device=x.device)
        bits = self.keys[:, None] + counters * _signed(keyed.GOLDEN)
        for shift, multiplier in zip((30, 27), keyed.MULTIPLIERS, strict=True):
            bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * _signed(multiplier)
        kept = ((bits >> 40) & (2**24 - 1)) >= round(self.rate * 2**24)
        return x * kept.view(shape) / (1 - self.rate)


def use_keyed_drops(model: nn.Module) -> None:
    """Replace every stochastic depth and dropout inside `model`."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if isinstance(child, DropPath):
                setattr(parent, name, KeyedDropPath(child.drop_prob) if child.drop_prob else nn.Identity())
            elif isinstance(child, StochasticDepth):
                setattr(parent, name, KeyedDropPath(child.p) if child.p else nn.Identity())
            elif isinstance(child, nn.Dropout | nn.Dropout2d) and child.p:
                setattr(parent, name, KeyedDropout(child.p, channels=isinstance(child, nn.Dropout2d)))
                if name == "attn_drop":  # The fused kernel would draw from the global generator.
                    parent.fused_attn = False  # type: ignore[assignment]
