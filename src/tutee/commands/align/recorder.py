"""A training step that writes down everything that a step computes and, given a leader's tensors, follows them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tutee.data.augment.views import Batch
from tutee.nets.stage import Context
from tutee.parallel.plan import Plan
from tutee.system.errors import TrainingError
from tutee.training.step import Passes, TrainStep


class _Activation(NamedTuple):
    """A view or a stage's output, for the images of one micro-batch."""

    name: str
    positions: np.ndarray
    """The images' places in the whole batch."""
    value: Tensor
    """(views, images, ...)"""


def _stored(value: Tensor) -> Tensor:
    return value.detach().to("cpu", torch.promote_types(value.dtype, torch.float32), copy=True)


class Recorder(TrainStep):
    """Notes every view, stage output and gradient as this side computes it.

    A follower then replaces each by the leader's. So errors do not pile up, and each comparison shows the error of one
    computation.
    """

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.leader: Mapping[str, Tensor] = {}
        self._activations: defaultdict[int, list[_Activation]] = defaultdict(list)
        """By step, as a pipeline may work ahead."""
        self._gradients: dict[str, Tensor] = {}
        plan.tap = self._tap

    def _tap(self, name: str, value: Tensor, context: Context) -> Tensor:
        has_a_row_for_each_view = value.ndim > 0 and len(value) % len(context) == 0
        if not (value.is_floating_point() and has_a_row_for_each_view):
            return value
        by_view = value.unflatten(0, (-1, len(context)))
        self._activations[context.step].append(_Activation(name, context.positions, _stored(by_view)))

        if name not in self.leader:
            return value
        leaders = self.leader[name][:, context.positions]
        if leaders.shape != by_view.shape:
            return value
        leaders = leaders.flatten(0, 1).to(value.device, value.dtype)
        # This has the leader's value, and this side's own derivative.
        return torch.where(leaders.isfinite(), leaders, value.detach()) + (value - value.detach())

    def differentiate(
        self, step: int, batch: Batch, upcoming: Batch | None, counts: Mapping[str, Tensor] | None
    ) -> Passes:
        passes = super().differentiate(step, batch, upcoming, counts)
        parts = (
            (f"gradient/{name}", gradient * passes.correction, self.trained[name])
            for name, gradient in passes.gradients.items()
        )
        self._gradients = self.plan.collect(parts, everywhere=False)
        if not self.leader:
            return passes

        for name, gradient in passes.gradients.items():
            leaders = self.leader.get(f"gradient/{name}")
            if leaders is None:
                gradient.copy_(gradient * passes.correction)
            else:
                gradient.copy_(self.plan.part_of(leaders, self.trained[name]))
        return passes._replace(correction=torch.ones_like(passes.correction))

    def recorded_step(self, step: int, batch: Batch, upcoming: Batch | None) -> dict[str, Tensor]:
        """Run a step, and return all its tensors on the first rank."""
        outcome = self.step(step, batch, upcoming)
        while outcome.overflow:  # A run would find its loss scale in its first steps.
            self._activations.clear()
            outcome = self.step(step, batch, upcoming)
        if outcome.skipped and not self.leader and self.plan.precision.name == "fp64":
            raise TrainingError(f"{outcome.culprit()} is not finite even in fp64, so there is nothing to compare")

        tensors = self._whole_activations(step)
        tensors |= {f"loss/{name}": _stored(value) for name, value in outcome.terms.items()}
        tensors |= {f"statistic/{name}": _stored(value) for name, value in outcome.statistics.items()}
        tensors |= self._gradients
        tensors |= {f"updated/{name}": value for name, value in self.state(everywhere=False).items()}
        return tensors

    def _whole_activations(self, step: int) -> dict[str, Tensor]:
        """Join all ranks' activations into tensors of (views, batch, ...), with NaN where nothing was computed."""
        batch_size = self.settings.train.batch_size
        whole: dict[str, Tensor] = {}
        for of_one_rank in self.plan.world.gather(self._activations.pop(step, []), everywhere=False):
            for name, positions, value in of_one_rank:
                if name not in whole:
                    whole[name] = value.new_full((len(value), batch_size, *value.shape[2:]), torch.nan)
                whole[name][:, positions] = value
        return whole
