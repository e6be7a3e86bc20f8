"""The machine's devices and cores, and the precision that they compute in."""

import contextlib
import functools
import importlib.util
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tutee.system.errors import InputError, unknown

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
inference_precision = ContextVar("inference_precision", default="fp32")
"""What the running command asked for, for backbones that are not being trained."""
inference_is_fast = ContextVar("inference_is_fast", default=True)
"""False while those backbones are to run their plain twins."""
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUP = Path("/proc/self/cgroup")


def choose_device(name: str, precision: str = "fp32") -> torch.device:
    """Return the device that `name` stands for. Refuse one that this machine lacks, or that lacks the precision."""
    if name == "auto":
        name = _best_kind(precision)
    kind, colon, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not number.isdecimal()):
        raise unknown("device", name, ("auto", "cpu", "cuda", "mps"))
    if kind == "cuda":
        if int(number or 0) >= torch.cuda.device_count():
            raise InputError(f"device {name} is not available: torch sees {torch.cuda.device_count()} CUDA devices")
        return torch.device(name)
    if kind == "mps":
        if not torch.backends.mps.is_available():
            raise InputError("device mps is not available on this machine")
        if precision == "fp64":
            raise InputError("mps has no fp64; use --device cpu")
    return torch.device(kind)


def _best_kind(precision: str) -> str:
    if torch.cuda.is_available():
        return "cuda"
    if torch.backends.mps.is_available() and precision != "fp64":
        return "mps"
    return "cpu"


def quickest_precision(device: torch.device) -> str:
    """Return the precision that `auto` stands for: bf16 where the hardware multiplies in it, and otherwise fp32."""
    return "bf16" if _multiplies_in_bf16(device) else "fp32"


def _multiplies_in_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type == "cpu":
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return False


def can_compile_for(device: torch.device) -> bool:
    """Whether this is a GPU for which torch.compile has what it needs: Triton, a C compiler and Python's headers."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] < 8:
        return False
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    return has_headers and bool(importlib.util.find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")))


def configure_cuda(device: torch.device, precision: str, deterministic: bool = True) -> None:
    """Set torch's flags for CUDA. By default cuDNN rounds fp32 convolutions to 10 bits, and may vary between runs."""
    if device.type != "cuda":
        return
    torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.allow_tf32 = precision == "tf32"
    torch.backends.cudnn.deterministic = deterministic
    torch.backends.cudnn.benchmark = not deterministic


@contextlib.contextmanager
def restoring_torch() -> Iterator[None]:
    """Put torch's threads and flags back after the block, since they belong to the caller's whole process."""
    threads = torch.get_num_threads()
    restores: list[Callable[[], None]] = []
    # torch has an older and a newer way to say TF32, and refuses to read the older once they disagree.
    with contextlib.suppress(RuntimeError):
        restores.append(functools.partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    backends: Any = torch.backends
    flags = [
        (backends.cudnn, "allow_tf32"),
        (backends.cudnn, "deterministic"),
        (backends.cudnn, "benchmark"),
        (backends.cuda.matmul, "fp32_precision"),
        (backends.mkldnn.matmul, "fp32_precision"),
        (backends.cudnn.conv, "fp32_precision"),
        (backends.cudnn.rnn, "fp32_precision"),
    ]
    for backend, name in flags:
        with contextlib.suppress(RuntimeError):
            restores.append(functools.partial(setattr, backend, name, getattr(backend, name)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        for restore in restores:
            restore()


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    """Compute in a half precision within the block. Any other precision needs no casts."""
    if precision in HALF_TYPES:
        return torch.autocast(device.type, HALF_TYPES[precision])
    return contextlib.nullcontext()


@contextlib.contextmanager
def inferring_in(precision: str, fast: bool) -> Iterator[None]:
    """Set how the backbones that are not being trained run within the block."""
    outer_precision = inference_precision.set(precision)
    outer_is_fast = inference_is_fast.set(fast)
    try:
        yield
    finally:
        inference_precision.reset(outer_precision)
        inference_is_fast.reset(outer_is_fast)


def inferring(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Compute in the precision of `inferring_in`. Hold this around the pass of a backbone that is not being trained."""
    return autocast(device, inference_precision.get())


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """Return the tensor on the device. Only CUDA copies without waiting: MPS would read memory after it is freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def sent_like(values: Sequence[float], like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)`, which would wait for the device."""
    return sent(torch.tensor(values, dtype=like.dtype), like.device)


def free_device_bytes(device: torch.device) -> int | None:
    """Return the memory that this process can still get of a GPU, or None where the device does not say."""
    runtime = torch.get_device_module(device)
    if not hasattr(runtime, "mem_get_info"):
        return None
    runtime.empty_cache()
    return runtime.mem_get_info(device)[0]


def memory_bytes() -> int:
    """Return the machine's memory, or what a container or a scheduler allows of it."""
    import psutil  # Only training needs it.

    limits = [psutil.virtual_memory().total]
    for file in _memory_limit_files():
        with contextlib.suppress(OSError, ValueError):  # The file is absent, or says "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _memory_limit_files() -> Iterator[Path]:
    """Yield the limits of this process's cgroup and of those above it. psutil knows only the whole machine."""
    lines = _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.is_file() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            if not controllers:  # Version 2 of cgroups names none.
                yield _CGROUPS / group / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / "memory" / group / "memory.limit_in_bytes"


def cores() -> int:
    """Return how many cores this process may use, by its affinity and its container's quota."""
    import joblib  # Slow to import.

    return joblib.cpu_count()


def cores_of_a_rank(ranks: int) -> int:
    """Return the cores that each of this machine's `ranks` may use."""
    per_task = os.environ.get("SLURM_CPUS_PER_TASK")
    if not per_task:
        return cores() // ranks
    of_this_task = min(cores(), int(per_task))
    # Slurm may start each rank as a task with cores of its own. The ranks of one launcher share that task's.
    if os.environ.get("RANK") and "TORCHELASTIC_RUN_ID" not in os.environ:
        return of_this_task
    return of_this_task // ranks


def limit_threads(ranks: int = 1) -> None:
    """Keep torch to a rank's cores, unless the user has set a number. By itself it ignores a quota."""
    if "OMP_NUM_THREADS" not in os.environ:
        threads = min(torch.get_num_threads(), cores_of_a_rank(ranks))
        torch.set_num_threads(max(1, threads))


def default_workers(device: torch.device, ranks: int = 1, pipeline_depth: int = 1) -> int:
    """Return the number of loading workers for each rank that loads, where this machine has `ranks`."""
    own_cores = cores_of_a_rank(ranks)
    if device.type == "cpu":  # Here workers take their cores from the networks.
        return min(8, own_cores // 4)
    return min(16, max(own_cores * pipeline_depth - 1, 0))
