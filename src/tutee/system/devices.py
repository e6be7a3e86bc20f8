"""The machine's devices and cores, and the precision that they compute in."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator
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
_CGROUPS, _OWN_CGROUP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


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


def quickest_precision(device: torch.device) -> str:
    """What `auto` stands for: bf16 where the hardware multiplies in it."""
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp32"
    has = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return "bf16" if has.get("avx512_bf16") or has.get("amx_bf16") else "fp32"


def configure_cuda(device: torch.device, precision: str, deterministic: bool = True) -> None:
    """By default cuDNN rounds fp32 convolutions to 10 bits, and may vary between runs."""
    if device.type == "cuda":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision == "tf32"
        torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = deterministic, not deterministic


@contextlib.contextmanager
def restoring_torch() -> Iterator[None]:
    """Around a call of the API. The threads and the flags that a command sets belong to the caller's whole process."""
    cudnn, threads = torch.backends.cudnn, torch.get_num_threads()
    restores: list[Callable[[], None]] = []
    # torch has an older and a newer way to say TF32, and refuses to read the older once they disagree.
    with contextlib.suppress(RuntimeError):
        restores.append(functools.partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    backends: Any = torch.backends
    newer = (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    flags = [(cudnn, name) for name in ("allow_tf32", "deterministic", "benchmark")]
    for owner, name in (*flags, *((owner, "fp32_precision") for owner in newer)):
        with contextlib.suppress(RuntimeError):
            restores.append(functools.partial(setattr, owner, name, getattr(owner, name)))
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        for restore in restores:
            restore()


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    return torch.autocast(device.type, HALF_TYPES[precision]) if precision in HALF_TYPES else contextlib.nullcontext()


@contextlib.contextmanager
def inferring_in(precision: str, fast: bool) -> Iterator[None]:
    tokens = inference_precision.set(precision), inference_is_fast.set(fast)
    try:
        yield
    finally:
        inference_precision.reset(tokens[0])
        inference_is_fast.reset(tokens[1])


def inferring(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Around the pass of a backbone that is not being trained."""
    return autocast(device, inference_precision.get())


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """On the device, without waiting where that is safe. MPS would read the host's memory after it is freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def _cgroups(controller: str = "") -> list[Path]:
    """The process's own group and those above it, whose limits all apply. Only version 1 names a controller."""
    lines = _OWN_CGROUP.read_text().splitlines() if _OWN_CGROUP.is_file() else []
    entries = (line.split(":", 2) for line in lines if line.count(":") > 1)
    own = Path(next((path.lstrip("/") for _, names, path in entries if controller in names.split(",")), ""))
    return [_CGROUPS / controller / folder for folder in (own, *own.parents)]


def memory_bytes() -> float:
    """The machine's, or what a container or a scheduler allows of it."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else math.inf]
    files = [folder / "memory.max" for folder in _cgroups()]
    for file in (*files, *(folder / "memory.limit_in_bytes" for folder in _cgroups("memory"))):
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(file.read_text()))
    return min(limits)


def _cpu_quota() -> float:
    """The cores' worth of time that a container or a scheduler allows, by either version of cgroups."""
    files = [(folder / "cpu.max",) for folder in _cgroups()]
    quotas = [math.inf]
    for group in (*files, (_CGROUPS / "cpu/cpu.cfs_quota_us", _CGROUPS / "cpu/cpu.cfs_period_us")):
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            allowed, period = map(int, " ".join(file.read_text() for file in group).split())
            quotas.append(allowed / period if allowed > 0 else math.inf)
    return min(quotas)


def cores() -> int:
    visible = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(visible, _cpu_quota()))


def cores_of_a_rank(ranks: int) -> int:
    """Of this machine's `ranks`. Slurm may bind each task to its own cores, which are then not shared."""
    if per_task := os.environ.get("SLURM_CPUS_PER_TASK"):
        sharing = ranks if "TORCHELASTIC_RUN_ID" in os.environ or not os.environ.get("RANK") else 1
        return min(cores(), int(per_task)) // sharing
    return cores() // ranks


def limit_threads(ranks: int = 1) -> None:
    if "OMP_NUM_THREADS" not in os.environ:  # torch counts the machine's cores, whatever the quota.
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores_of_a_rank(ranks))))


def default_workers(device: torch.device, ranks: int = 1, pipeline_depth: int = 1) -> int:
    """For each rank that loads, of this machine's `ranks`. On the CPU, workers take their cores from the networks."""
    share = cores_of_a_rank(ranks)
    return min(8, share // 4) if device.type == "cpu" else min(16, max(share * pipeline_depth - 1, 0))
