"""A method's own validation, such as the quality of its reconstructions. It needs no labels."""

import copy
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tutee.data.images.pixels import to_unit
from tutee.features.crops import CropSet
from tutee.methods.base import Method
from tutee.model_io.pretrained import Pretrained
from tutee.nets.stage import Context, Network
from tutee.parallel.world import World


class Validation(NamedTuple):
    """The method's scores over all ranks, and its pictures of this rank's first images."""

    scores: dict[str, float]
    pictures: dict[str, Tensor]


class Validator:
    """Holds a whole copy of the method, into which the run's state is loaded for each validation."""

    def __init__(self, method: Method[Any]) -> None:
        self._method = method

    @classmethod
    def of(cls, method: Method[Any], teacher: Pretrained | None) -> "Validator | None":
        """Return None for a method that does not validate. A frozen teacher's weights are shared, and not copied."""
        if type(method).validate is Method.validate:
            return None
        return cls(copy.deepcopy(method, {id(teacher): teacher}))

    @torch.no_grad()
    def validate(self, state: Mapping[str, Tensor], step: int, sample: CropSet, world: World) -> Validation:
        """All ranks must call it. Any masks are the same at every evaluation."""
        networks = self._load(state, world.device)
        totals: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        pictures: dict[str, Tensor] = {}
        for crops in sample:
            context = Context(0, 0, crops.numbers, world.device)
            context.step = step  # Schedules are current, while the keys stay those of step 0.
            if review := self._method.validate(to_unit(crops.pixels.to(world.device)).clamp(0, 1), context):
                totals.update({name: float(entry.total) for name, entry in review.sums.items()})
                counts.update({name: float(entry.count) for name, entry in review.sums.items()})
                pictures = pictures or review.pictures
        for network in networks:
            network.cpu()

        all_totals = _added(world.gather(totals))
        all_counts = _added(world.gather(counts))
        means = {name: total / max(all_counts[name], 1) for name, total in all_totals.items()}
        return Validation(self._method.scores(means) if means else {}, pictures)

    def _load(self, state: Mapping[str, Tensor], device: torch.device) -> list[Network]:
        method = self._method
        method.state = {name: state[f"method.{name}"].float().to(device) for name in method.state}
        networks = [network for network in (method.student, method.teacher) if network]
        for network in networks:
            for name, tensor in (network.weights() | network.statistics()).items():
                tensor.copy_(state[f"{network.role}.{name}"])
            network.float().to(device).eval()
        return networks


def _added(counters: list[Counter[str]]) -> Counter[str]:
    """Unlike `+`, this keeps the entries that are not positive."""
    total: Counter[str] = Counter()
    for counter in counters:
        total.update(counter)
    return total
