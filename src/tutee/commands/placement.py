"""Where, and in which precision, a command runs backbones that it does not train."""

import contextlib
from collections.abc import Iterator

import torch

from tutee.config.settings import Runtime
from tutee.features.placement import Placement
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


def _device_of(runtime: Runtime) -> torch.device:
    if runtime.precision != "int8":
        return choose_device(runtime.device)
    if runtime.device not in ("auto", "cpu"):
        raise InputError("--precision int8 is for the CPU; on a GPU, give bf16")
    return torch.device("cpu")


def placement_of(runtime: Runtime, training: bool = False) -> Placement:
    """Return the devices that share a model's passes. In a command that is `training`, --devices is for that part."""
    device = _device_of(runtime)
    workers = default_workers(device) if runtime.workers is None else runtime.workers
    count = runtime.devices or 1
    if training or count == 1:
        return Placement((device,), workers)
    if device.type == "cpu" and count <= max(2, cores()):
        return Placement((device,) * count, workers)
    if device != torch.device("cuda") or count > torch.cuda.device_count():
        raise InputError(f"--devices {count} needs as many GPUs, or cores; CUDA_VISIBLE_DEVICES picks the GPUs")
    return Placement(tuple(torch.device("cuda", number) for number in range(count)), workers)


@contextlib.contextmanager
def running_backbones(runtime: Runtime, training: bool = False, quantises: bool = False) -> Iterator[None]:
    """Set the precision and the threads. A command that is also `training` may do that part in fp64.

    One that `quantises` its backbone takes int8, and the other layers then run in fp32.
    """
    device = _device_of(runtime)
    precision: str = runtime.precision
    if precision == "auto":
        precision = quickest_precision(device)
    elif precision == "int8" and not quantises:
        raise InputError("--precision int8 is for embed, predict and export; give auto, fp32, tf32, bf16 or fp16")
    elif precision == "int8" or (precision == "fp64" and training):
        precision = "fp32"
    elif precision == "fp64":
        raise InputError("--precision fp64 is for training; give auto, fp32, tf32, bf16 or fp16")
    configure_cuda(device, precision)
    limit_threads()
    with inferring_in(precision, runtime.fast), keeping_freed_memory(device):
        yield
