"""A training step that writes down everything that a step computes and, given a leader's tensors, follows them."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from tutee.data.augment.views import Batch
from tutee.nets.stage import Context
from tutee.parallel.loss_accumulator import LossAccumulator
from tutee.parallel.plan import Plan
from tutee.system.errors import TrainingError
from tutee.training.step import TrainStep


def _stored(value: Tensor) -> Tensor:
    return value.detach().to("cpu", torch.promote_types(value.dtype, torch.float32), copy=True)


class Recorder(TrainStep):
    """Errors do not pile up in a follower. Every view, stage output and gradient is noted as it computed it, and
    then replaced by the leader's, so each comparison shows the error of that one computation."""

    def __init__(self, plan: Plan) -> None:
        super().__init__(plan)
        self.leader: Mapping[str, Tensor] = {}
        self._rows: defaultdict[int, list[tuple[str, np.ndarray, Tensor]]] = defaultdict(list)
        self._gradients: dict[str, Tensor] = {}
        plan.tap = self._tap

    def _tap(self, name: str, value: Tensor, context: Context) -> Tensor:
        if not value.is_floating_point() or not value.ndim or len(value) % len(context):
            return value
        by_view = value.unflatten(0, (-1, len(context)))
        self._rows[context.step].append((name, context.positions, _stored(by_view)))
        if name not in self.leader or (led := self.leader[name][:, context.positions]).shape != by_view.shape:
            return value
        led = led.flatten(0, 1).to(value.device, value.dtype)
        # The leader's value with this side's own derivative.
        return torch.where(led.isfinite(), led, value.detach()) + (value - value.detach())

    def differentiate(
        self, step: int, batch: Batch, upcoming: Batch | None, counts: Mapping[str, Tensor] | None
    ) -> tuple[LossAccumulator, dict[str, Tensor], Tensor]:
        losses, gradients, correction = super().differentiate(step, batch, upcoming, counts)
        parts = (
            (f"gradient/{name}", gradient * correction, self.trained[name]) for name, gradient in gradients.items()
        )
        self._gradients = self.plan.collect(parts, everywhere=False)
        if not self.leader:
            return losses, gradients, correction
        for name, gradient in gradients.items():
            led = self.leader.get(f"gradient/{name}")
            gradient.copy_(gradient * correction if led is None else self.plan.part_of(led, self.trained[name]))
        return losses, gradients, torch.ones_like(correction)

    def recorded_step(self, step: int, batch: Batch, upcoming: Batch | None) -> dict[str, Tensor]:
        """The step's tensors, on the first rank. Activations are (views, batch, ...), NaN where not computed."""
        outcome = self.step(step, batch, upcoming)
        while outcome.overflow:  # A run would find its loss scale in its first steps.
            self._rows.clear()
            outcome = self.step(step, batch, upcoming)
        if outcome.skipped and not self.leader and self.plan.precision.name == "fp64":
            raise TrainingError(f"{outcome.culprit()} is not finite even in fp64, so there is nothing to compare")
        tensors: dict[str, Tensor] = {}
        for rows in self.plan.world.gather(self._rows.pop(step, []), everywhere=False):
            for name, positions, value in rows:
                if name not in tensors:
                    tensors[name] = value.new_full(
                        (len(value), self.settings.train.batch_size, *value.shape[2:]), torch.nan
                    )
                tensors[name][:, positions] = value
        tensors |= {f"loss/{name}": _stored(value) for name, value in outcome.terms.items()}
        tensors |= {f"statistic/{name}": _stored(value) for name, value in outcome.statistics.items()}
        return tensors | self._gradients | {f"updated/{name}": x for name, x in self.state(everywhere=False).items()}
