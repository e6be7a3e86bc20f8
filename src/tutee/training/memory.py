"""Running short of memory: caught early where it can be, and always with the setting to change."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from tutee.config.settings import Runtime, Settings
from tutee.nets.layers.norms import follows_the_batch
from tutee.system.devices import memory_bytes
from tutee.system.errors import InputError, TrainingError, is_exhaustion


def check_batch_fits(needed: int) -> None:
    """Refuse a batch of more bytes than the process may use. The kernel would end such a run without a word."""
    total = memory_bytes()
    if needed > total:
        raise InputError(
            f"one batch of views takes {needed / 2**30:,.0f} GB, and this process may use {total / 2**30:,.0f}; "
            "give a smaller --image-size or --batch-size"
        )


def peak_resident_mb() -> float | None:
    """Return the most memory that this process has held, or None where the system does not say."""
    if sys.platform == "linux":  # Here getrusage would start from the peak of the parent process.
        status = Path("/proc/self/status").read_text()
        kilobytes = int(status.split("VmHWM:")[1].split()[0])
        return kilobytes / 2**10
    if sys.platform == "win32":
        return None
    import resource

    units_per_mb = 2**20 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / units_per_mb


class Saving(NamedTuple):
    """A runtime that needs less memory, and gives the same result up to rounding."""

    runtime: Runtime
    description: str


def next_saving(settings: Settings, student: nn.Module, replicas: int) -> Saving | None:
    """Halve the micro-batch, unless BatchNorm would notice. Then recompute activations. Return None after that."""
    runtime = settings.runtime
    half = settings.micro_batch_size // replicas // 2 * replicas
    if half and not follows_the_batch(student):
        return Saving(runtime.model_copy(update={"micro_batch_size": half}), f"--micro-batch-size {half}")
    if not runtime.recompute:
        return Saving(runtime.model_copy(update={"recompute": True}), "--set runtime.recompute=true")
    return None


@contextlib.contextmanager
def explaining_exhaustion(settings: Settings, replicas: int) -> Iterator[None]:
    """Turn running out of memory within the block into an error that names the settings which would help."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError) or is_exhaustion(error)):
            raise
        remedies = " or ".join(_remedies(settings, replicas))
        raise TrainingError(
            f"out of memory with micro-batches of {settings.micro_batch_size}; the run resumes with {remedies}"
        ) from None


def _remedies(settings: Settings, replicas: int) -> Iterator[str]:
    half_for_each_replica = settings.micro_batch_size // 2 // replicas
    if half_for_each_replica:
        yield f"--micro-batch-size {half_for_each_replica * replicas}"
    if not settings.runtime.recompute:
        yield "--set runtime.recompute=true"
    yield "--plan fsdp on more devices"
