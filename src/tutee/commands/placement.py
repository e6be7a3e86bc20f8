"""Where, and in which precision, a command runs backbones that it does not train."""

import contextlib
from collections.abc import Iterator

import torch

from tutee.request import Request
from tutee.system.allocator import keeping_freed_memory
from tutee.system.devices import (
    choose_device,
    configure_cuda,
    cores,
    default_workers,
    inferring_in,
    limit_threads,
    quickest_precision,
)
from tutee.system.errors import InputError


def place_of(request: Request) -> tuple[torch.device, int]:
    """The request's device and its number of loading workers."""
    runtime = request.given.get("runtime", {})
    device = choose_device(runtime.get("device", "auto"))
    return device, runtime.get("workers", default_workers(device))


def devices_of(request: Request) -> list[torch.device]:
    """Those that `--devices` spreads a model's passes over."""
    (device, _), count = place_of(request), request.asked("runtime.devices") or 1
    if count == 1 or (device.type == "cpu" and count <= max(2, cores())):
        return [device] * count
    if device != torch.device("cuda") or count > torch.cuda.device_count():
        raise InputError(f"--devices {count} needs as many GPUs, or cores; CUDA_VISIBLE_DEVICES picks the GPUs")
    return [torch.device("cuda", number) for number in range(count)]


@contextlib.contextmanager
def running_backbones(request: Request, training: bool = False) -> Iterator[None]:
    """Around a command that runs backbones. One that is also `training` may do that part in fp64."""
    (device, _), name = place_of(request), request.asked("runtime.precision") or "fp32"
    if name == "fp64" and not training:
        raise InputError("--precision fp64 is for training; give auto, fp32, tf32, bf16 or fp16")
    name = quickest_precision(device) if name == "auto" else "fp32" if name == "fp64" else name
    configure_cuda(device, name)
    limit_threads()
    with inferring_in(name, request.asked("runtime.fast") is not False), keeping_freed_memory(device):
        yield
