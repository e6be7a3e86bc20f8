"""A frozen trunk's outputs for the evaluation images never change, so later evaluations run the last blocks only."""

import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from tutee.evaluation.features import CropSet, backbone_stages, run_stages
from tutee.nets.stage import Flow, Stage

_KEPT_BYTES = 2**30  # For each set of images, in host memory.


class TrunkOutputs:
    """Remembers what the frozen `stages` made of each set that is small enough."""

    def __init__(self, stages: Collection[str]) -> None:
        self.stages = stages
        self.seconds = 0.0
        """The time spent on outputs that are now kept."""
        self._kept: dict[CropSet, list[tuple[np.ndarray, Flow]]] = {}

    def _outputs(self, trunk: Sequence[Stage], crops: CropSet, like: Tensor) -> Iterator[tuple[np.ndarray, Flow]]:
        if crops in self._kept:
            yield from self._kept[crops]
            return
        kept, seconds, began = [], 0.0, time.perf_counter()
        for batch in crops:
            output = run_stages(trunk, {"x": crops.preprocessing.inputs(batch.pixels, like)})
            if output["x"][0].nbytes * len(crops.numbers) <= _KEPT_BYTES:
                kept.append((batch.numbers, {name: x.cpu() for name, x in output.items()}))
            seconds += time.perf_counter() - began
            yield batch.numbers, output
            began = time.perf_counter()
        if kept:
            self._kept[crops], self.seconds = kept, self.seconds + seconds

    def encode(self, model: nn.Module, crops: CropSet, advance: Callable[[int], None]) -> tuple[np.ndarray, Tensor]:
        """The numbers of the readable images, and their features."""
        stages, like = backbone_stages(model, crops.preprocessing.size), next(model.parameters())
        trunk = list(itertools.takewhile(lambda stage: stage.name in self.stages, stages))
        numbers, features = [np.empty(0, np.int64)], []
        for read, output in self._outputs(trunk, crops, like):
            numbers.append(read)
            # A copy, as a block may work in place on what it is given.
            flow = {name: x.to(like.device, copy=True) for name, x in output.items()}
            features.append(run_stages(stages[len(trunk) :], flow)["x"].float().cpu())
            advance(len(read))
        return np.concatenate(numbers), torch.cat(features) if features else torch.empty(0)
