"""The teacher-student pipeline: each rank holds some stages of both networks, and follows its row of a table."""

import contextlib
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import cast

import safetensors.torch
import torch
from torch import Tensor
from torch import distributed as dist

from tutee.data.views import Batch
from tutee.engine.plans.ledger import Ledger
from tutee.engine.plans.local import Part
from tutee.engine.plans.replicated import Replicated
from tutee.engine.plans.table import Task, Work, table
from tutee.engine.plans.wire import Wire
from tutee.nets.stage import Flow, Network, spare_buffers


@dataclass
class _Lesson:
    """One batch, and what the teacher made of it: targets on the last stage, guides on the first."""

    step: int
    batch: Batch
    taught: bool
    targets: dict[int, Flow] = field(default_factory=dict)
    guides: dict[int, Callable[[], Flow]] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """The teacher's BatchNorm after this batch, held back until its step so that checkpoints do not run ahead."""


class Pipeline(Replicated):
    def arrange(self) -> None:
        stages, replicas = self.layout.stages, self.layout.replicas
        self.stage = self.world.rank % stages
        self.is_first, self.is_last = self.stage == 0, self.stage == stages - 1
        self.loads, self.looks_ahead = self.is_first, self.layout.schedule == "tspipe"
        ranks = torch.arange(self.world.size).view(replicas, stages)
        self._pipe = cast(dist.ProcessGroup, dist.new_subgroups_by_enumeration(ranks.tolist())[0])
        self.replica_group = dist.new_subgroups_by_enumeration(ranks.T.tolist())[0]
        dist.all_reduce(torch.zeros(1, device=self.device), group=self._pipe)  # NCCL sets a group up on a collective.
        self._wire = Wire(self._pipe, self.device, self.settings.runtime.strict, in_flight=2 * stages)
        self._next: _Lesson | None = None
        super().arrange()

    def place(self, network: Network) -> Network:
        assert self.layout.cut
        for stage in network.stages:
            if self.layout.cut.ranks[stage.name] != self.stage:
                stage.to("meta")  # Frees the weights, whoever else refers to the stage.
        return super().place(
            Network((s for s in network.stages if self.layout.cut.ranks[s.name] == self.stage), network.role)
        )

    def run(self, step: int, batch: Batch, loss_scale: float, upcoming: Batch | None = None) -> Ledger:
        method, ledger = self.method, Ledger(self.settings.train.batch_size)
        ahead = upcoming is not None and self.layout.lags(step + 1) and self.teaches(step + 1)
        work = replace(self.layout.work(method, len(self.micro_batches)), teach=False, ahead=ahead)
        lesson, self._next = self._next, None
        if lesson and lesson.step == step:
            for name, buffer in self.teacher.statistics().items():
                buffer.copy_(lesson.statistics[name])
        else:
            lesson = _Lesson(step, batch, self.teaches(step))
            if lesson.taught and (ahead or self.layout.lags(step)):  # Nothing was prepared: the start, or a resume.
                with self.older.in_place() if self.older and self.layout.lags(step) else contextlib.nullcontext():
                    self._follow(replace(work, teach=True, ahead=False, student=False), lesson, ledger, loss_scale)
            else:
                work = replace(work, teach=lesson.taught)
        if upcoming is not None and ahead:
            self._next = _Lesson(step + 1, upcoming, taught=True)
        with spare_buffers(self.teacher) if ahead else contextlib.nullcontext():
            self._follow(work, lesson, ledger, loss_scale)
            if self._next:
                self._next.statistics = self.teacher.statistics()
        self.settle(ledger)
        return ledger

    def forget(self) -> None:
        self._next = None

    def _follow(self, work: Work, lesson: _Lesson, ledger: Ledger, loss_scale: float) -> None:
        inbox: dict[tuple[str, int], Callable[[], Flow]] = {}
        outbox: dict[Task, Flow] = {}
        waiting: dict[int, tuple[Flow, Flow]] = {}  # Inputs and outputs, until their backward pass.
        guides: list[tuple[_Lesson, int]] = []
        wide: Flow = {}

        def arrived(task: Task) -> Flow:
            with self.spans("communication"):
                return inbox.pop((task.kind, task.micro))()

        for action, task, peer in table(self.layout.schedule or "1f1b", work).operations[self.stage]:
            about = self._next if task.kind == "ahead" and self._next else lesson
            micro = self.micro_batches[task.micro]
            if action != "run":
                key = task.kind, len(micro.positions), about.taught
                with self.spans("communication"):
                    if action == "send":
                        self._wire.send(key, outbox.pop(task), peer)
                    elif self.is_first and task.kind != "backward":
                        about.guides[task.micro] = functools.cache(self._wire.receive(key, peer))
                        guides.append((about, task.micro))
                    else:
                        inbox[task.kind, task.micro] = self._wire.receive(key, peer)
                continue

            context = self.context(about.step, micro)
            if task.kind == "backward":
                inputs, outputs = waiting.pop(task.micro)
                gradients = {"loss": torch.ones_like(outputs["loss"])} if self.is_last else arrived(task)
                with self.spans("backward"):
                    torch.autograd.backward([outputs[name] for name in gradients], list(gradients.values()))
                made = {
                    n: torch.zeros_like(x) if x.grad is None else x.grad for n, x in inputs.items() if x.requires_grad
                }
            elif task.kind == "forward":
                if self.is_first:
                    with self.spans("communication"):
                        guide = self.guide(about.guides[task.micro]()) if task.micro in about.guides else {}
                    inputs = self.method.student_input(self.views(about.batch, micro, context), guide, context)
                else:
                    inputs = arrived(task)
                made = self.learn(inputs, context)
                if self.is_last:
                    if self.method.batch_wide and not wide:
                        wide = self.whole_batch([about.targets[number] for number in range(len(self.micro_batches))])
                    made = {
                        "loss": self.score(made, about.targets.pop(task.micro, {}) | wide, context, ledger) * loss_scale
                    }
                waiting[task.micro] = inputs, made
            else:
                flow = (
                    self.method.teacher_input(self.views(about.batch, micro, context), context)
                    if self.is_first
                    else arrived(task)
                )
                made = self.teach(flow, context)
                if self.is_last:
                    about.targets[task.micro], made = made, {name: made[name] for name in self.method.guides}
            if work.destination(task) is not None:
                outbox[task] = made
        with self.spans("communication"):
            for about, number in guides:  # Nothing stays in flight between steps.
                about.guides[number]()
            self._wire.drain()

    def settle(self, ledger: Ledger) -> None:
        """After the pipeline has drained: one reduction over replicas, and the last stage's sums to the others."""
        if self.is_last:
            super().settle(ledger)
        with self.spans("communication"):
            if self.is_last:
                for stage in range(self.stage):
                    self._wire.send("ledger", ledger.pack(), stage)
                self._wire.drain()
            else:
                ledger.unpack(self._wire.receive("ledger", self.layout.stages - 1)())
            gradients = [weight.grad for weight in self.student.parameters() if weight.grad is not None]
            if gradients and self.layout.replicas > 1:
                flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
                dist.all_reduce(flat, group=self.replica_group)
                for gradient, total in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
                    gradient.copy_(total.view(gradient.shape))

    def total_norm(self, norms: Tensor) -> Tensor:
        square = norms.square().sum()
        with self.spans("communication"):
            dist.all_reduce(square, group=self._pipe)
        return square.sqrt()

    def collect(self, parts: Iterable[Part], everywhere: bool) -> dict[str, Tensor]:
        own = super().collect(parts, everywhere=True) if self.replica == 0 else {}
        pieces = self.world.gather(safetensors.torch.save(own), everywhere)
        return {name: tensor for piece in pieces for name, tensor in safetensors.torch.load(piece).items()}
