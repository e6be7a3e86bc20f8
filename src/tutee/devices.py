"""The machine's devices and cores."""

import os

import torch

from tutee.errors import InputError, unknown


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


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def default_workers(device: torch.device, ranks: int = 1, pipeline_depth: int = 1) -> int:
    """For each rank that loads, of this machine's `ranks`. On the CPU, workers take their cores from the networks."""
    share = cores() // ranks
    return min(8, share // 4) if device.type == "cpu" else min(16, max(share * pipeline_depth - 1, 0))
