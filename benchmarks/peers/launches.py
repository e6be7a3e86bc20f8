"""What a DINO step asks of the host.

The ViT keeps its twelve blocks and its ten views, and is so narrow that its arithmetic takes next to no time.
"""

import statistics
import time
from types import SimpleNamespace

import torch
from torch.profiler import profile

IMAGES = 2
NARROW = {"embed_dim": 12, "num_heads": 2}
HEAD = (12, 16, 8, 16)
SIDES = (32, 16)

# These only describe memory, and launch nothing.
_FREE = {"view", "reshape", "t", "transpose", "permute", "expand", "expand_as", "slice", "select", "unbind", "detach"}
_FREE |= {"unsqueeze", "squeeze", "split", "split_with_sizes", "chunk", "unflatten", "flatten", "as_strided", "alias"}
_FREE |= {
    "empty",
    "empty_like",
    "empty_strided",
    "_unsafe_view",
    "lift_fresh",
    "detach_",
    "resolve_conj",
    "resolve_neg",
}


def _launches(event):
    """A compiled graph counts as one, as it does when it is replayed. So does an operator that calls others."""
    if "CompiledFxGraph" in event.name:
        return 1
    if event.name.startswith("aten::"):
        name = event.name.removeprefix("aten::")
        return int(name not in _FREE and (name != "to" or bool(event.cpu_children)))
    return sum(map(_launches, event.cpu_children))


def on_the_host(step):
    torch.set_num_threads(1)
    times = []
    for _ in range(25):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    with profile() as trace:
        step()
    launches = sum(_launches(event) for event in trace.events() if event.cpu_parent is None)
    return {"ms": 1000 * statistics.median(times[5:]), "launches": launches}


def on_the_simulated_device(step):
    from tests.simulated import device

    step()
    with device.watching() as traffic:
        step()
    uploads = traffic.uploads.total() + traffic.blocking_uploads.total()
    return {"launches": traffic.operators.total(), "uploads": uploads, "reads": traffic.reads.total()}


def of_tutee(device, precision, compiled):
    """Return a function that takes one step, on views whose colour changes are done."""
    from benchmarks.peers.with_tutee import stepper

    settings = {
        "backbone.args": NARROW,
        "views.size": SIDES[0],
        "views.local_size": SIDES[1],
        "train.batch_size": IMAGES,
    }
    settings |= dict(zip(("method.hidden_dim", "method.bottleneck_dim", "method.out_dim"), HEAD[1:], strict=True))
    return stepper(
        SimpleNamespace(device=device, precision=precision, compile=compiled), "dino-vit-small", more=settings
    )


def of_lightly(device, precision, compiled):
    from benchmarks.peers.with_lightly import dino_step

    torch.__future__.set_swap_module_params_on_conversion(False)  # Its weight normalisation forbids swapping.
    given = SimpleNamespace(device=device, precision=precision, compile=compiled)
    return dino_step(given, IMAGES, NARROW, HEAD, SIDES)


def measured(side, where):
    """`where` is "simulated", "eager" or "compiled"."""
    make = of_lightly if side == "lightly" else of_tutee
    if where != "simulated":
        return on_the_host(make("cpu", "fp32", where == "compiled"))
    from tests.simulated import device

    return on_the_simulated_device(make(device.NAME, "bf16", False))
