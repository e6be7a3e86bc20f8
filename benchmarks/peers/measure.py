"""Clocks and counters, the same for both sides."""

import math
import statistics
import time

import cv2
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from tutee.training.memory import peak_resident_mb

aten = torch.ops.aten


def wait(device):
    if device != "cpu":
        torch.accelerator.synchronize()


def peak_mb(device):
    if device != "cpu":
        return torch.cuda.max_memory_allocated() / 2**20
    return peak_resident_mb()


def _product(x, weight, *_, **__):
    return 2 * math.prod(x) * weight[0]


def _attention(query, key, *_, **__):
    return 4 * math.prod(query) * key[-2]


def _convolution_backward(gradient, _, weight, *rest, **__):
    return sum(rest[-1][:2]) * 2 * math.prod(gradient) * math.prod(weight[1:])


# The CPU kernels that torch's counter does not know. It also counts a depthwise convolution's backward pass as dense.
_MORE = {
    aten.convolution_backward: _convolution_backward,
    aten.mkldnn_linear: _product,
    torch.ops.mkldnn._linear_pointwise: _product,
    aten.mkldnn_linear_backward: lambda x, _, weight, wanted, **__: sum(wanted[:2]) * _product(x, weight),
    aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda _, *rest, **__: 5 * _attention(*rest) // 2,
}


def time_steps(step, device, before_mb, count_operations):
    """Seconds a step, and the peak of memory above `before_mb`. The first steps allocate and compile."""
    warm_up, count = (2, 3) if device == "cpu" else (5, 20)
    times = []
    for _ in range(warm_up + count):
        start = time.perf_counter()
        step()
        wait(device)
        times.append(time.perf_counter() - start)
    result = {"seconds": statistics.median(times[warm_up:]), "mb": peak_mb(device) - before_mb}
    if count_operations:
        with torch.compiler.set_stance("force_eager"), FlopCounterMode(display=False, custom_mapping=_MORE) as counter:
            step()
        result["operations"] = counter.get_total_flops()
    return result


def time_views(make, images, seconds=3):
    """Milliseconds of one core for an image. The first pass is not counted: it fills the caches."""
    torch.set_num_threads(1)
    cv2.setNumThreads(0)  # As in a loading worker.
    make(0)
    start, epochs = time.process_time(), 0
    while time.process_time() - start < seconds:
        make(epochs := epochs + 1)
    return {"ms": 1000 * (time.process_time() - start) / (epochs * images)}


def matrix_peak(device, precision):
    """Operations a second in the best of several large products, by either of torch's libraries."""
    side, dtype = 2048 if device == "cpu" else 8192, {"fp32": torch.float32, "bf16": torch.bfloat16}[precision]
    matrix = torch.randn(side, side, device=device, dtype=dtype)
    inputs = [matrix, *([matrix.to_mkldnn()] if device == "cpu" and torch.backends.mkldnn.is_available() else [])]
    best = math.inf
    for x in inputs * 10:
        start = time.perf_counter()
        F.linear(x, matrix)
        wait(device)
        best = min(best, time.perf_counter() - start)
    return 2 * side**3 / best
