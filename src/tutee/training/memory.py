"""Running short of memory: caught early where it can be, and always with the setting to change."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from tutee.config.settings import Settings
from tutee.system.devices import memory_bytes
from tutee.system.errors import InputError, TrainingError, is_exhaustion


def check_batch_fits(needed: int) -> None:
    """The kernel would end such a run without a word."""
    total = memory_bytes()
    if needed > total:
        raise InputError(
            f"one batch of views takes {needed / 2**30:,.0f} GB, and this process may use {total / 2**30:,.0f}; "
            "give a smaller --image-size or --batch-size"
        )


def peak_resident_mb() -> float | None:
    if sys.platform == "linux":  # Here getrusage would start from the peak of the parent process.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


@contextlib.contextmanager
def explaining_exhaustion(settings: Settings, replicas: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, torch.OutOfMemoryError) or is_exhaustion(error)):
            raise
        size = settings.micro_batch_size
        smaller = size // 2 // replicas * replicas
        remedies = [f"--micro-batch-size {smaller}"] if smaller else []
        if not settings.runtime.recompute:
            remedies.append("--set runtime.recompute=true")
        raise TrainingError(
            f"out of memory with micro-batches of {size}; "
            f"the run resumes with {' or '.join([*remedies, '--plan fsdp on more devices'])}"
        ) from None
