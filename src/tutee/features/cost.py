"""What a backbone costs to run, counted rather than timed."""

import functools
import json
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import fitted


class Cost(NamedTuple):
    """The price of one image's features."""

    gflop: float
    """In matrix products and convolutions, with a multiplication and an addition as two."""
    parameters: int


def cost_of(architecture: Architecture, size: tuple[int, int], channels: int) -> Cost:
    sized = fitted(architecture, size, channels)
    return _counted(sized.name, json.dumps(sized.args), (size[0], size[1]), channels)


@functools.cache
def _counted(name: str, args: str, size: tuple[int, int], channels: int) -> Cost:
    architecture = Architecture(name, json.loads(args))

    def count(model: Any) -> Cost:
        with FlopCounterMode(display=False) as counter:
            model.eval().requires_grad_(False)(torch.zeros(1, channels, *size, device=next(model.parameters()).device))
        return Cost(counter.get_total_flops() / 1e9, sum(weight.numel() for weight in model.parameters()))

    try:
        return count(architecture.meta_model)
    except (RuntimeError, NotImplementedError):  # A few models read values back, which needs real tensors.
        with torch.random.fork_rng(devices=[]):
            return count(architecture.create())
