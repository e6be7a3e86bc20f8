"""Keeping only as much of the change in the weights as leaves the start's firmest neighbours together.

It needs no labels. Weights on the line from the start to the trained ones work well (Wortsman et al. 2022).
"""

import time
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.data.sources.source import Source
from tutee.evaluation import neighbourhoods
from tutee.features.crops import CropSet, FeatureTable
from tutee.runs.summary import Guarded
from tutee.system import keyed, terminal
from tutee.training.evaluator import Evaluator

SHARES = (1.0, 0.75, 0.5, 0.25, 0.125)
"""The shares of the change that are tried, in this order."""

# The share of the pairs that must survive. Where the start's pooled feature is its clearest, most of its pairs are
# right. Elsewhere many are wrong, and adapting gains by parting them.
_SURVIVORS_OF_CLEAR_PAIRS = 0.96
_SURVIVORS_OF_OTHER_PAIRS = 0.65
_ENOUGH_GROUPS = 100


class Tempered(NamedTuple):
    """The weights that the guard lets through."""

    state: Mapping[str, Tensor]
    record: Guarded
    features: FeatureTable
    """Of the guard's images, under these weights."""


class _Start(NamedTuple):
    features: FeatureTable
    pairs: Tensor
    least_surviving: float


class Guard:
    """Looks at a sample of the training images, as the exported model will see them. The first rank does the work."""

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        resolved = evaluator.resolved
        train = resolved.inputs.train
        numbers = _sample(train, resolved.settings.monitor.guard_images)
        self._images = CropSet(train, numbers, evaluator.preprocessing, evaluator.workers)
        self._images.unreadable = evaluator.unreadable
        self.final_seconds = 0.0
        """What one call of `temper` is likely to take."""
        self._start = evaluator.world.on_first(self._measure_start)

    def temper(self, state: Mapping[str, Tensor]) -> Tempered:
        """Return the weights with the largest share of the change that passes, or else the start's."""
        evaluator = self._evaluator
        start_state = evaluator.start_state()
        share, surviving, features = evaluator.world.on_first(lambda: self._largest_share(start_state, state))
        record = Guarded(share=share, surviving=surviving, images=len(features.numbers))
        return Tempered(_between(start_state, state, share), record, features)

    def _measure_start(self) -> _Start:
        evaluator = self._evaluator
        began = time.perf_counter() - evaluator.trunk.seconds
        numbers, values = self._features(evaluator.start_state())
        self.final_seconds = len(SHARES) / 2 * (time.perf_counter() - evaluator.trunk.seconds - began)

        least_surviving = _SURVIVORS_OF_OTHER_PAIRS
        if neighbourhoods.pooled_is_clearest(values, evaluator.width):
            least_surviving = _SURVIVORS_OF_CLEAR_PAIRS
        pooled = values[:, -evaluator.width :]
        return _Start(FeatureTable(numbers, pooled), neighbourhoods.firm_pairs(pooled), least_surviving)

    def _largest_share(
        self, start: Mapping[str, Tensor], trained: Mapping[str, Tensor]
    ) -> tuple[float, float, FeatureTable]:
        for share in SHARES:
            numbers, values = self._features(_between(start, trained, share))
            pooled = values[:, -self._evaluator.width :]
            if not np.array_equal(numbers, self._start.features.numbers):  # A file has become unreadable meanwhile.
                self._start = self._measure_start()
            surviving = neighbourhoods.surviving_share(self._start.pairs, pooled)
            if surviving >= self._start.least_surviving:
                return share, surviving, FeatureTable(numbers, pooled)
        return 0.0, 1.0, self._start.features

    def _features(self, state: Mapping[str, Tensor]) -> FeatureTable:
        evaluator = self._evaluator
        backbone = evaluator.backbone(state)
        with terminal.counting("Comparing neighbours", len(self._images)) as advance:
            return evaluator.extractor(backbone, backbone.all_depths).table(self._images, advance, evaluator.trunk)


def _sample(images: Source, count: int) -> np.ndarray:
    """Twins stay together under any weights and so would hide a harm. Where it can, it takes one of each group."""
    order = keyed.permutation(len(images), "guard")
    _, firsts = np.unique(images.groups()[order], return_index=True)
    if len(firsts) >= _ENOUGH_GROUPS:
        order = order[np.sort(firsts)]
    return np.sort(order[:count])


def _between(start: Mapping[str, Tensor], trained: Mapping[str, Tensor], share: float) -> Mapping[str, Tensor]:
    if share in (0, 1):
        return trained if share else start
    between = dict(trained)
    for name, weight in trained.items():
        if weight.is_floating_point():
            between[name] = torch.lerp(start[name].to(weight), weight, share)
    return between
