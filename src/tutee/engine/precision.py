"""Which device and number format a run computes in."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tutee.errors import InputError, unknown

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str, precision: str = "fp32") -> torch.device:
    """The device that `name` stands for, checked against the machine."""
    if name == "auto":
        apple = torch.backends.mps.is_available() and precision != "fp64"
        name = "cuda" if torch.cuda.is_available() else "mps" if apple else "cpu"
    kind, colon, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not number.isdecimal()):
        raise unknown("device", name, ("auto", "cpu", "cuda", "mps"))
    if kind == "cuda" and int(number or 0) >= torch.cuda.device_count():
        raise InputError(f"device {name} is not available: torch sees {torch.cuda.device_count()} CUDA devices")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise InputError("device mps is not available on this machine")
    if kind == "mps" and precision == "fp64":
        raise InputError("mps has no fp64; use --device cpu")
    return torch.device(name if kind == "cuda" else kind)


def exact_convolutions(device: torch.device) -> None:
    """cuDNN would otherwise round fp32 convolutions to 10 bits, and vary between runs."""
    if device.type == "cuda":
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True


@dataclass(frozen=True)
class Precision:
    name: str
    device: torch.device

    @property
    def dtype(self) -> torch.dtype:
        """Of weights, losses and statistics."""
        return torch.float64 if self.name == "fp64" else torch.float32

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.name not in _AUTOCAST:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, _AUTOCAST[self.name])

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
            self.value, self.good_steps = self.value * 2, 0

    def back_off(self) -> bool:
        """Halve the scale. False if it is already so low that overflow is not the trouble."""
        self.good_steps = 0
        if self.value <= 1:
            return False
        self.value /= 2
        return True
