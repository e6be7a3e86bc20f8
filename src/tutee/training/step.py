"""One optimiser step, and the state that it changes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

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
from tutee.training.metrics import own_metrics
from tutee.training.schedules import Rates, rates_at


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
        """The step's row of metrics.jsonl, with the method's `extra` ones."""
        scalars = self.terms | {name: x for name, x in self.statistics.items() if x.ndim == 0}
        named = [*scalars.items(), *(extra or {}).items()]
        *values, grad_norm = torch.stack([*(x for _, x in named), self.grad_norm]).tolist()
        own = own_metrics(zip((name for name, _ in named), values, strict=True))
        return {"loss": sum(values[: len(self.terms)]), **own, "grad_norm": grad_norm, **self.rates._asdict()}

    def culprit(self) -> str:
        """What was not finite."""
        broken = [name for name, value in (self.terms | self.statistics).items() if not value.isfinite().all()]
        return ", ".join(broken) or "the gradient"


class TrainStep:
    """The optimiser, the EMA and the loss scale around a plan's passes."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.method = plan.method
        self.settings = plan.settings
        self.loss_scale = LossScale() if plan.precision.name == "fp16" else None
        student, teacher = plan.student.weights(), plan.teacher.weights()
        self.trained = {name: weight for name, weight in student.items() if weight.requires_grad}
        self._ema_students = [plan.local(student[name]) for name in teacher if name in self.trained]
        self._ema_teachers = [plan.local(teacher[name]) for name in teacher if name in self.trained]
        self._statistics = [*plan.student.statistics().values(), *plan.teacher.statistics().values()]
        self._statistics_before = [buffer.clone() for buffer in self._statistics]
        local = {name: plan.local(weight) for name, weight in self.trained.items()}
        spec = self.settings.optimizer
        factors = {name: self.method.rate_factor(name) for name in local}
        self._teacher = {name: plan.local(weight) for name, weight in teacher.items()}
        self._networks = {
            name: "backbone" if stage.name.startswith("backbone") else name.partition(".")[0]
            for stage in self.method.student.stages
            for name, _ in stage.named_parameters()
        }
        self.optimizer = optimizers.Optimizer(spec, local, plan.norms, self.settings.runtime.fast, factors)
        self.length = Length.of(self.settings, self.method.timeline)

    def step(
        self, step: int, batch: Batch, upcoming: Batch | None = None, flags: Callable[[], Sequence[bool]] = tuple
    ) -> Outcome:
        """Train on one batch. If anything is not finite, the batch is used up and nothing else changes.

        `flags`, such as to stop, travel with the finite flag, so that all ranks decide together in one read.
        """
        plan, rates = self.plan, rates_at(step, self.settings, self.method.timeline, self.length)
        if self._statistics:
            torch._foreach_copy_(self._statistics_before, self._statistics)
        counts, frozen = None, self.method.frozen_parameters(step)
        if step < self.settings.optimizer.head_steps:
            frozen = (*frozen, "backbone.")
        while True:
            losses, gradients, correction = self.differentiate(step, batch, upcoming, counts)
            means = losses.means()
            gradients = {name: gradient for name, gradient in gradients.items() if not name.startswith(frozen)}
            with plan.spans("optimiser"):
                norms = plan.norms(list(gradients.values())) * correction
                grad_norm = plan.total_norm(norms)
                total = torch.stack([mean.sum() for mean in means.values()]).sum()
                faults = torch.stack([~total.isfinite(), ~grad_norm.isfinite(), losses.miscounted()]).int()
                votes = torch.cat([faults, sent(torch.tensor(flags(), dtype=torch.int), plan.device)])
            with plan.spans("communication"):
                plan.world.add(votes)
                bad_loss, bad_gradient, miscounted, *raised = map(bool, votes.tolist())  # The one read from the device.
            if bad_loss or not miscounted:
                break
            if counts:
                raise TrainingError(
                    "the loss's counts changed when the same batch was run again; draw only from context"
                )
            self._undo_passes()
            counts = losses.true_divisors()
        terms = {name: means.pop(name) for name in losses.terms}
        if bad_loss or bad_gradient:
            self._undo_passes()
            self._copy_within_teacher(step)
            overflow = self.loss_scale is not None and not bad_loss and self.loss_scale.back_off()
            return Outcome(rates, terms, means, grad_norm, True, overflow, raised)

        fast = self.settings.runtime.fast
        with plan.spans("optimiser"):
            factors = correction.expand_as(norms)
            if clip := self.settings.optimizer.clip:
                factors = factors * (clip / (self._clipped_norms(list(gradients), norms) + 1e-6)).clamp_max(1)
            optimizers.scale(list(gradients.values()), factors, fast)
            self.optimizer.step(gradients, rates.lr, rates.weight_decay, self.method.resting_parameters(step))
        with plan.spans("ema"):
            if plan.older:
                plan.older.remember()
            optimizers.ema_update(self._ema_teachers, self._ema_students, rates.momentum, fast)
            self._copy_within_teacher(step)
            self.method.update(means)
        if self.loss_scale:
            self.loss_scale.succeeded()
        return Outcome(rates, terms, means, grad_norm, False, False, raised)

    def _copy_within_teacher(self, step: int) -> None:
        """Also after a skipped step, as the copy is not due again."""
        for copy, original in self.method.teacher_copies(step).items():
            for name in (name for name in self._teacher if name.startswith(copy)):
                self._teacher[name].copy_(self._teacher[original + name.removeprefix(copy)])

    def _clipped_norms(self, names: Sequence[str], norms: Tensor) -> Tensor:
        """For each tensor, the norm that its clipping looks at."""
        if self.settings.optimizer.clip_by == "tensor":
            return norms
        found = torch.zeros_like(norms)
        for network in sorted(set(self._networks.values())):
            inside = torch.tensor([self._networks[name] == network for name in names], dtype=norms.dtype)
            inside = sent(inside, norms.device)
            found += inside * self.plan.total_norm(inside * norms)
        return found

    def _undo_passes(self) -> None:
        if self._statistics:
            torch._foreach_copy_(self._statistics, self._statistics_before)
        self.plan.forget()

    def differentiate(
        self, step: int, batch: Batch, upcoming: Batch | None, counts: Mapping[str, Tensor] | None
    ) -> tuple[LossAccumulator, dict[str, Tensor], Tensor]:
        """The batch's sums, this process's gradients, and the factor that they still have to be multiplied by."""
        scale = self.loss_scale.value if self.loss_scale else 1.0
        losses = self.plan.run(step, batch, scale, upcoming, counts)
        gradients = {name: self.plan.local(w.grad) for name, w in self.trained.items() if w.grad is not None}
        self.plan.student.zero_grad()
        return losses, gradients, losses.correction() / scale

    def _live(self) -> Iterator[Part]:
        """All but the optimiser's state."""
        for network in (self.plan.student, self.plan.teacher):
            for name, weight in network.weights().items():
                yield f"{network.role}.{name}", self.plan.local(weight), weight
            for name, buffer in network.statistics().items():
                yield f"{network.role}.{name}", buffer, None
        for name, value in self.method.state.items():
            yield f"method.{name}", value, None
        for name, value in self.plan.older.weights.items() if self.plan.older else ():
            yield f"older.teacher.{name}", value, None

    def _like(self, path: str, moment: Tensor | Rows) -> Tensor | None:
        return self.trained[path.rsplit("/", 1)[0]] if moment.ndim else None

    def _parts(self) -> list[Part]:
        moments = ((f"optimizer.{path}", x, self._like(path, x)) for path, x in self.optimizer.state().items())
        return [*self._live(), *moments]

    def own_state(self) -> dict[str, Tensor]:
        """This rank's part of a checkpoint, on the CPU. It may share the live tensors' memory."""
        return {name: x.cpu().contiguous() for name, x, like in self._parts() if self.plan.saves(name, like)}

    def state(self, *prefixes: str, everywhere: bool = True) -> dict[str, Tensor]:
        """Whole copies on the CPU, the same under every plan; only those under `prefixes`, if any are given."""
        return self.plan.collect((part for part in self._parts() if part[0].startswith(prefixes or "")), everywhere)

    def load_state(self, tensors: Mapping[str, Tensor | Rows]) -> None:
        # Only tspipe stores an older teacher. Coming from another schedule, it starts from the current one.
        live = [
            (name if name in tensors else name.removeprefix("older."), part, like) for name, part, like in self._live()
        ]
        if missing := [name for name, _, _ in live if name not in tensors]:
            raise InputError(f"the stored state has no {some(missing)}")
        for name, part, like in live:
            part.copy_(self.plan.part_of(tensors[name], like))
        moments = {}
        for name in tensors:
            path = name.removeprefix("optimizer.")
            if path != name and path.rsplit("/", 1)[0] in self.trained:
                moments[path] = self.plan.part_of(tensors[name], self._like(path, tensors[name]))
        self.optimizer.load_state(moments)
        self.plan.forget()
