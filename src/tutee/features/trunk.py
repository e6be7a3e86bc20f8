"""A frozen trunk's outputs for the evaluation images never change, so later evaluations run the last blocks only."""

import itertools
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.features.crops import CropSet, FeatureTable
from tutee.features.network import STREAM, FeatureNetwork, inference_context
from tutee.nets.backbones.levels import is_carrier
from tutee.nets.stage import Flow, Network, Stage
from tutee.system.devices import inferring

_KEPT_BYTES = 2**30  # For each set of images, in host memory.


class _Output(NamedTuple):
    numbers: np.ndarray
    flow: Flow


@torch.no_grad()
def _run(stages: Sequence[Stage], flow: Flow) -> Flow:
    with inferring(flow[STREAM].device):
        return Network(stages)(flow, inference_context(flow[STREAM]))


class TrunkOutputs:
    """Remembers what the frozen `stages` made of each set of images that is small enough."""

    def __init__(self, stages: Collection[str]) -> None:
        self.stages = stages
        self.seconds = 0.0
        """The time spent on outputs that are now kept."""
        self._kept: dict[CropSet, list[_Output]] = {}

    def __bool__(self) -> bool:
        return bool(self.stages)

    def features(self, network: FeatureNetwork, images: CropSet) -> Iterator[FeatureTable]:
        """Yield the pooled features of each batch. The network's frozen stages must hold the starting weights.

        One set of images must always be read at the same depths.
        """
        stages = list(network.network.stages)
        trunk = list(itertools.takewhile(self._is_constant, stages))
        like = next(network.parameters())
        for numbers, output in self._kept.get(images) or self._compute(trunk, images, like):
            # A block may work in place on what it is given, so it gets a copy.
            flow = {name: tensor.to(like.device, copy=True) for name, tensor in output.items()}
            (pooled,) = network.features_in(_run(stages[len(trunk) :], flow))
            yield FeatureTable(numbers, pooled)

    def _is_constant(self, stage: Stage) -> bool:
        return stage.name in self.stages or is_carrier(stage)

    def _compute(self, trunk: Sequence[Stage], images: CropSet, like: Tensor) -> Iterator[_Output]:
        kept = []
        seconds = 0.0
        began = time.perf_counter()
        for crops in images:
            flow = _run(trunk, {STREAM: images.preprocessing.inputs(crops.pixels, like)})
            if flow[STREAM][0].nbytes * len(images) <= _KEPT_BYTES:
                kept.append(_Output(crops.numbers, {name: tensor.cpu() for name, tensor in flow.items()}))
            seconds += time.perf_counter() - began
            yield _Output(crops.numbers, flow)
            began = time.perf_counter()
        if kept:
            self._kept[images] = kept
            self.seconds += seconds
