"""One optimiser step, and the state that it changes."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from tutee.config.timeline import Length
from tutee.data.augment.views import Batch
from tutee.parallel.loss_accumulator import LossAccumulator
from tutee.parallel.plan import Part, Plan
from tutee.parallel.precision import LossScale
from tutee.runs.checkpoints import Rows
from tutee.system.devices import sent
from tutee.system.errors import InputError, TrainingError, some
from tutee.training import optimizers
from tutee.training.memory import next_saving
from tutee.training.metrics import own_metrics
from tutee.training.schedules import Rates, rates_at

logger = logging.getLogger(__name__)


@dataclass
class Outcome:
    """What a step did. The tensors are still on the device."""

    rates: Rates
    terms: dict[str, Tensor]
    statistics: dict[str, Tensor]
    grad_norm: Tensor
    skipped: bool
    overflow: bool
    """Skipped only because fp16's loss scale was too high."""
    flags: list[bool]
    """For each flag that the step was given, whether any rank raised it."""

    def metrics(self, extra: Mapping[str, Tensor] | None = None) -> dict[str, float]:
        """Return the step's row of metrics.jsonl, with the method's `extra` metrics."""
        scalars = self.terms | {name: value for name, value in self.statistics.items() if value.ndim == 0}
        extra = extra or {}
        # They are stacked so that the device is read once.
        *values, grad_norm = torch.stack([*scalars.values(), *extra.values(), self.grad_norm]).tolist()
        loss = sum(values[: len(self.terms)])
        own = own_metrics(zip([*scalars, *extra], values, strict=True))
        return {"loss": loss, **own, "grad_norm": grad_norm, **self.rates._asdict()}

    def culprit(self) -> str:
        """Name what was not finite."""
        broken = [name for name, value in (self.terms | self.statistics).items() if not value.isfinite().all()]
        return ", ".join(broken) or "the gradient"


class Passes(NamedTuple):
    """What the forward and backward passes over one batch give."""

    losses: LossAccumulator
    gradients: dict[str, Tensor]
    """This process's parts of them."""
    correction: Tensor
    """The factor that the gradients still have to be multiplied by."""


@dataclass
class _Attempt:
    """The passes over a batch, and what the ranks have found out about them together."""

    passes: Passes
    """Without the gradients of the parameters that are frozen at this step."""
    means: dict[str, Tensor]
    factors: list[float]
    """What each gradient is to be multiplied by: the correction, and any clipping."""
    grad_norm: Tensor
    bad_loss: bool
    bad_gradient: bool
    miscounted: bool
    """Whether the passes divided by counts that one factor cannot correct."""
    flags: list[bool]


class TrainStep:
    """The optimiser, the EMA and the loss scale around a plan's passes."""

    def __init__(self, plan: Plan, saves_memory: bool = True) -> None:
        """With `saves_memory`, a step that runs out of a GPU's memory is tried again with less."""
        self._saves_memory = saves_memory and plan.layout.plan == "single"
        self.plan = plan
        self.method = plan.method
        self.settings = plan.settings
        self.length = Length.of(self.settings, self.method.timeline)
        self.loss_scale = LossScale() if plan.precision.name == "fp16" else None

        self.trained = {name: weight for name, weight in plan.student.weights().items() if weight.requires_grad}
        local = {name: plan.local(weight) for name, weight in self.trained.items()}
        rate_factors = {name: self.method.rate_factor(name) for name in local}
        fast = self.settings.runtime.fast
        self.optimizer = optimizers.Optimizer(self.settings.optimizer, local, plan.norms, fast, rate_factors)

        self._teacher = {name: plan.local(weight) for name, weight in plan.teacher.weights().items()}
        averaged = [name for name in self._teacher if name in self.trained]
        self._ema_students = [local[name] for name in averaged]
        self._ema_teachers = [self._teacher[name] for name in averaged]

        self._statistics = [*plan.student.statistics().values(), *plan.teacher.statistics().values()]
        self._statistics_before = [buffer.clone() for buffer in self._statistics]
        self._networks = {
            name: "backbone" if stage.name.startswith("backbone") else name.partition(".")[0]
            for stage in self.method.student.stages
            for name, _ in stage.named_parameters()
        }
        """For each of the student's parameters, the backbone or the head that it belongs to."""

    def step(
        self, step: int, batch: Batch, upcoming: Batch | None = None, flags: Callable[[], Sequence[bool]] = tuple
    ) -> Outcome:
        """Train on one batch. If anything is not finite, the batch is used up and nothing else changes.

        `flags`, such as to stop, travel with the finite flag, so that all ranks decide together in one read.
        """
        rates = rates_at(step, self.settings, self.method.timeline, self.length)
        if self._statistics:
            torch._foreach_copy_(self._statistics_before, self._statistics)

        attempt = self._attempt_within_memory(step, batch, upcoming, flags)
        if attempt.miscounted and not attempt.bad_loss:
            self._undo_passes()
            attempt = self._attempt(step, batch, upcoming, flags, attempt.passes.losses.true_divisors())
            if attempt.miscounted and not attempt.bad_loss:
                raise TrainingError(
                    "the loss's counts changed when the same batch was run again; draw only from context"
                )

        statistics = attempt.means
        terms = {name: statistics.pop(name) for name in attempt.passes.losses.terms}
        skipped = attempt.bad_loss or attempt.bad_gradient
        overflow = False
        if skipped:
            self._undo_passes()
            self._copy_within_teacher(step)  # The copy is not due again.
            overflow = self.loss_scale is not None and not attempt.bad_loss and self.loss_scale.back_off()
        else:
            self._update_student(step, attempt, rates)
            self._update_teacher(step, statistics, rates)
            if self.loss_scale:
                self.loss_scale.succeeded()
        return Outcome(rates, terms, statistics, attempt.grad_norm, skipped, overflow, attempt.flags)

    def _attempt_within_memory(
        self, step: int, batch: Batch, upcoming: Batch | None, flags: Callable[[], Sequence[bool]]
    ) -> _Attempt:
        """When a GPU runs out of memory, try again with less. Several ranks would be left waiting for one another."""
        plan = self.plan
        while True:
            try:
                return self._attempt(step, batch, upcoming, flags, counts=None)
            except torch.OutOfMemoryError:
                saving = next_saving(plan.settings, plan.student, replicas=1)
                if saving is None or not self._saves_memory:
                    raise
            # Outside the handler, whose traceback holds the activations.
            logger.warning(f"The device ran out of memory, so the run goes on with {saving.description}.")
            plan.student.zero_grad()
            self._undo_passes()
            plan.use_less_memory(saving.runtime)

    def _attempt(
        self,
        step: int,
        batch: Batch,
        upcoming: Batch | None,
        flags: Callable[[], Sequence[bool]],
        counts: Mapping[str, Tensor] | None,
    ) -> _Attempt:
        plan = self.plan
        losses, gradients, correction = self.differentiate(step, batch, upcoming, counts)
        means = losses.means()
        frozen = self._frozen_prefixes(step)
        gradients = {name: gradient for name, gradient in gradients.items() if not name.startswith(frozen)}

        with plan.spans("optimiser"):
            norms = plan.norms(list(gradients.values())) * correction
            grad_norm = plan.total_norm(norms)
            total = torch.stack([mean.sum() for mean in means.values()]).sum()
            faults = torch.stack([~total.isfinite(), ~grad_norm.isfinite(), losses.miscounted()]).int()
            votes = torch.cat([faults, sent(torch.tensor(flags(), dtype=torch.int), plan.device)])
            factors = self._factors(list(gradients), norms, correction)
        with plan.spans("communication"):
            plan.world.add(votes)
            read = torch.cat([votes.to(factors.dtype), factors]).tolist()  # The one read from the device.
        bad_loss, bad_gradient, miscounted, *raised = map(bool, read[: len(votes)])
        passes = Passes(losses, gradients, correction)
        return _Attempt(passes, means, read[len(votes) :], grad_norm, bad_loss, bad_gradient, miscounted, raised)

    def differentiate(
        self, step: int, batch: Batch, upcoming: Batch | None, counts: Mapping[str, Tensor] | None
    ) -> Passes:
        """Run the plan's passes, and take the gradients off the weights."""
        scale = self.loss_scale.value if self.loss_scale else 1.0
        losses = self.plan.run(step, batch, scale, upcoming, counts)
        gradients = {
            name: self.plan.local(weight.grad) for name, weight in self.trained.items() if weight.grad is not None
        }
        self.plan.student.zero_grad()
        return Passes(losses, gradients, losses.correction() / scale)

    def _frozen_prefixes(self, step: int) -> tuple[str, ...]:
        frozen = self.method.frozen_parameters(step)
        if step < self.settings.optimizer.head_steps:
            return (*frozen, "backbone.")
        return frozen

    def _undo_passes(self) -> None:
        if self._statistics:
            torch._foreach_copy_(self._statistics, self._statistics_before)
        self.plan.forget()

    def _update_student(self, step: int, attempt: _Attempt, rates: Rates) -> None:
        gradients = attempt.passes.gradients
        with self.plan.spans("optimiser"):
            optimizers.scale(list(gradients.values()), attempt.factors, self.settings.runtime.fast)
            self.optimizer.step(gradients, rates.lr, rates.weight_decay, self.method.resting_parameters(step))

    def _factors(self, names: Sequence[str], norms: Tensor, correction: Tensor) -> Tensor:
        clip = self.settings.optimizer.clip
        if not clip:
            return correction.expand_as(norms)
        return correction * (clip / (self._clipped_norms(names, norms) + 1e-6)).clamp_max(1)

    def _clipped_norms(self, names: Sequence[str], norms: Tensor) -> Tensor:
        """Return, for each tensor, the norm that its clipping looks at."""
        if self.settings.optimizer.clip_by == "tensor":
            return norms
        network_norms = torch.zeros_like(norms)
        for network in sorted(set(self._networks.values())):
            inside = torch.tensor([self._networks[name] == network for name in names], dtype=norms.dtype)
            inside = sent(inside, norms.device)
            network_norms += inside * self.plan.total_norm(inside * norms)
        return network_norms

    def _update_teacher(self, step: int, statistics: Mapping[str, Tensor], rates: Rates) -> None:
        """Move the teacher towards the student, and update the method's own state."""
        with self.plan.spans("ema"):
            if self.plan.older:
                self.plan.older.remember()
            optimizers.ema_update(self._ema_teachers, self._ema_students, rates.momentum, self.settings.runtime.fast)
            self._copy_within_teacher(step)
            self.method.update(statistics)

    def _copy_within_teacher(self, step: int) -> None:
        for destination, source in self.method.teacher_copies(step).items():
            for name, weight in self._teacher.items():
                if name.startswith(destination):
                    weight.copy_(self._teacher[source + name.removeprefix(destination)])

    def _live(self) -> Iterator[Part]:
        """Yield all the state but the optimiser's."""
        for network in (self.plan.student, self.plan.teacher):
            for name, weight in network.weights().items():
                yield f"{network.role}.{name}", self.plan.local(weight), weight
            for name, buffer in network.statistics().items():
                yield f"{network.role}.{name}", buffer, None
        for name, value in self.method.state.items():
            yield f"method.{name}", value, None
        if self.plan.older:
            for name, value in self.plan.older.weights.items():
                yield f"older.teacher.{name}", value, None

    def _parts(self) -> Iterator[Part]:
        yield from self._live()
        for path, moment in self.optimizer.state().items():
            yield f"optimizer.{path}", moment, self._split_like(path, moment)

    def _split_like(self, path: str, moment: Tensor | Rows) -> Tensor | None:
        """Return the weight that a moment is split like. A scalar, such as a count of steps, is not split."""
        if moment.ndim == 0:
            return None
        return self.trained[_parameter_of(path)]

    def own_state(self) -> dict[str, Tensor]:
        """Return this rank's part of a checkpoint, on the CPU. It may share the live tensors' memory."""
        return {name: part.cpu().contiguous() for name, part, like in self._parts() if self.plan.saves(name, like)}

    def state(self, *prefixes: str, everywhere: bool = True) -> dict[str, Tensor]:
        """Return whole copies on the CPU, the same under every plan; only those under `prefixes`, if any are given."""
        parts = [(name, part, like) for name, part, like in self._parts() if not prefixes or name.startswith(prefixes)]
        return self.plan.collect(parts, everywhere)

    def load_state(self, tensors: Mapping[str, Tensor | Rows]) -> None:
        """Take this process's parts of a whole state."""
        live = []
        for name, part, like in self._live():
            # Only tspipe stores an older teacher. Coming from another schedule, it starts from the current one.
            stored_name = name if name in tensors else name.removeprefix("older.")
            live.append((stored_name, part, like))
        missing = [name for name, _, _ in live if name not in tensors]
        if missing:
            raise InputError(f"the stored state has no {some(missing)}")
        for name, part, like in live:
            part.copy_(self.plan.part_of(tensors[name], like))

        moments = {}
        for name in tensors:
            path = name.removeprefix("optimizer.")
            if name.startswith("optimizer.") and _parameter_of(path) in self.trained:
                moments[path] = self.plan.part_of(tensors[name], self._split_like(path, tensors[name]))
        self.optimizer.load_state(moments)
        self.plan.forget()


def _parameter_of(path: str) -> str:
    """Return the first half of "parameter/moment"."""
    return path.rsplit("/", 1)[0]
