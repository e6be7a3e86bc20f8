"""The work that a time budget affords on this machine, as far as can be told without a network."""

import math
import statistics
import time
from dataclasses import dataclass

import torch

from tutee.config import defaults
from tutee.config.tables import Table
from tutee.features.cost import cost_of
from tutee.model_io.pretrained import Pretrained
from tutee.nets.backbones.blocks import block_count
from tutee.nets.layers.linear import linear
from tutee.system.devices import HALF_TYPES
from tutee.training.clock import time_after_device

EVALUATION_SHARE = 0.2
"""The share of a time budget that is meant for evaluations."""
_PRODUCTS_TIMED = 6
_EFFICIENCY = 0.8  # A backbone does other work between its products.


@dataclass(frozen=True)
class Allowance:
    """The time that is left of a budget, and the speed of the run's devices."""

    seconds: float
    speed: float
    """In GFLOP a second, in the fp32 of evaluations."""
    training_speed: float

    @classmethod
    def measure(cls, deadline: float, device: torch.device, devices: int, precision: str) -> "Allowance":
        """On a CPU, bf16 gains a small step far less than it gains a large product, so it is not counted on."""
        speed = training_speed = matrix_speed(device, devices)
        if device.type != "cpu":
            training_speed = matrix_speed(device, devices, precision)
        return cls(max(deadline - time.time(), 1.0), speed, training_speed)

    @property
    def gflop(self) -> float:
        return self.speed * self.seconds

    @property
    def training_gflop(self) -> float:
        return self.training_speed * self.seconds * (1 - EVALUATION_SHARE)


def matrix_speed(device: torch.device, devices: int = 1, precision: str = "fp32") -> float:
    """Return the GFLOP a second that a forward pass can expect, from a few products of a transformer's shape."""
    if device.type == "cpu":
        rows = 2048
        width = 384
        devices = 1  # Ranks on the CPU share its cores.
    else:
        rows = 32768
        width = 768
    dtype = HALF_TYPES.get(precision, torch.float32)
    inputs = torch.ones(rows, width, device=device, dtype=dtype)
    weight = torch.ones(4 * width, width, device=device, dtype=dtype)

    seconds = []
    for _ in range(_PRODUCTS_TIMED):
        began = time_after_device(device)
        linear(inputs, weight)
        seconds.append(time_after_device(device) - began)
    gflop = 2 * rows * weight.numel() / 1e9
    return devices * _EFFICIENCY * gflop / statistics.median_low(seconds)


def images_afforded(init: Pretrained, size: tuple[int, int], gflop: float) -> float:
    """Return how many images `gflop` trains a pretrained model on, with two views of each."""
    forward = cost_of(init.architecture, size, init.channels).gflop
    blocks = block_count(init.architecture.meta_model)
    trained_blocks = defaults.trained_blocks(blocks, gflop / (3 * forward))
    trained_share = 1 if trained_blocks == "all" else trained_blocks / blocks
    # The backward pass of a block costs twice its forward pass.
    return gflop / (2 * forward * (1 + 2 * trained_share))


def held_length(steps: float) -> Table:
    """Return the `train` settings of a run that is sized for so many steps, and holds its rate until told to end."""
    whole = max(2, math.ceil(steps))
    return {"steps": whole, "horizon": whole, "hold_from": 0}
