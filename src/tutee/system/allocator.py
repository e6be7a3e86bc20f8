"""What the C library does with the memory of freed tensors."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from contextvars import ContextVar

import torch

# The parameters of mallopt, from glibc's malloc.h.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4

_keeping = ContextVar("keeping_freed_memory", default=False)


@contextlib.contextmanager
def keeping_freed_memory(device: torch.device) -> Iterator[None]:
    """Have glibc keep freed memory within the block.

    By default it hands activations and views back to the kernel, and every step faults them in again.
    """
    if platform.libc_ver()[0] != "glibc" or _keeping.get():
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, 32 * 2**20)
    libc.mallopt(_TRIM_THRESHOLD, 2**30)
    if device.type == "cpu":  # Its largest tensors are above any threshold that glibc allows.
        libc.mallopt(_MMAP_MAX, 0)
    outer = _keeping.set(True)
    try:
        yield
    finally:
        _keeping.reset(outer)
        # glibc's own values cannot be read. These are the ones that it reaches by itself once large arrays are freed.
        libc.mallopt(_MMAP_MAX, 65536)
        libc.mallopt(_TRIM_THRESHOLD, 64 * 2**20)
        libc.malloc_trim(0)
