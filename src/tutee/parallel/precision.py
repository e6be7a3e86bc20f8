"""The number format that a run computes in."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tutee.system.devices import autocast


@dataclass(frozen=True)
class Precision:
    """How one of `runtime.precision`'s names is carried out on a device."""

    name: str
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        """The type of weights, losses and statistics."""
        return torch.float64 if self.name == "fp64" else torch.float32

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return autocast(self.device, self.name)

    def widen(self, flow: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in flow.items()}


@dataclass
class LossScale:
    """Dynamic loss scaling for fp16. torch's GradScaler would read the device a second time in every step."""

    value: float = 2.0**16
    good_steps: int = 0

    def succeeded(self) -> None:
        self.good_steps += 1
        if self.good_steps == 2000:
            self.value = self.value * 2
            self.good_steps = 0

    def back_off(self) -> bool:
        """Halve the scale and return True, or return False if it is so low that overflow cannot be the trouble."""
        self.good_steps = 0
        if self.value <= 1:
            return False
        self.value /= 2
        return True
