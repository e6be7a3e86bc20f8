"""The teacher-student pipeline: each rank holds some stages of both networks, and follows its row of a schedule."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import cast

import safetensors.torch
import torch
from torch import Tensor
from torch import distributed as dist

from tutee.data.augment.views import Batch
from tutee.nets.stage import Context, Flow, Network, spare_buffers
from tutee.parallel.loss_accumulator import LossAccumulator
from tutee.parallel.pipeline.p2p import PointToPoint
from tutee.parallel.pipeline.schedule import Schedule, Task, Workload, make_schedule
from tutee.parallel.pipeline.weight_gradients import WeightGradients
from tutee.parallel.plan import Part
from tutee.parallel.replicated import Replicated
from tutee.parallel.world import PATIENCE


@dataclass
class _TaughtBatch:
    """One batch, and what the teacher made of it: targets on the last rank, guides on the first."""

    step: int
    batch: Batch
    taught: bool
    targets: dict[int, Flow] = field(default_factory=dict)
    guides: dict[int, Callable[[], Flow]] = field(default_factory=dict)
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """The teacher's BatchNorm after this batch, held back until its step so that checkpoints do not run ahead."""


class Pipeline(Replicated):
    """One rank of one replica's pipeline. Its `position` counts from the rank that loads the images."""

    splits_state = True

    def arrange(self) -> None:
        depth = self.layout.depth
        replicas = self.layout.replicas
        self.position = self.world.rank % depth
        self.is_first = self.position == 0
        self.is_last = self.position == depth - 1
        self.loads = self.is_first
        self.looks_ahead = self.layout.schedule == "tspipe"
        ranks = torch.arange(self.world.size).view(replicas, depth)
        self._pipe = cast(dist.ProcessGroup, dist.new_subgroups_by_enumeration(ranks.tolist(), PATIENCE)[0])
        self.replica_group = dist.new_subgroups_by_enumeration(ranks.T.tolist(), PATIENCE)[0]
        dist.all_reduce(torch.zeros(1, device=self.device), group=self._pipe)  # NCCL sets a group up on a collective.
        self._p2p = PointToPoint(self._pipe, self.device, self.settings.runtime.strict, in_flight=2 * depth)
        self._next: _TaughtBatch | None = None
        super().arrange()

    def place(self, network: Network) -> Network:
        assert self.layout.partition
        for stage in network.stages:
            if self.layout.partition.ranks[stage.name] != self.position:
                stage.to("meta")  # Frees the weights, whoever else refers to the stage.
        own = [stage for stage in network.stages if self.layout.partition.ranks[stage.name] == self.position]
        return super().place(Network(own, network.role))

    def run(
        self,
        step: int,
        batch: Batch,
        loss_scale: float,
        upcoming: Batch | None = None,
        counts: Mapping[str, Tensor] | None = None,
    ) -> LossAccumulator:
        losses = LossAccumulator(self.settings.train.batch_size, counts)
        ahead = upcoming is not None and self.layout.lags(step + 1) and self.teaches(step + 1)
        work = replace(self.layout.work(self.method, len(self.micro_batches)), teach=False, ahead=ahead)
        current = self._next
        self._next = None
        if current and current.step == step:
            for name, buffer in self.teacher.statistics().items():
                buffer.copy_(current.statistics[name])
        else:
            current = _TaughtBatch(step, batch, self.teaches(step))
            if current.taught and (ahead or self.layout.lags(step)):  # Nothing was prepared: the start, or a resume.
                teacher_only = replace(work, teach=True, ahead=False, student=False)
                with self.teacher_of(step):
                    self._run_schedule(teacher_only, current, losses, loss_scale)
            else:
                work = replace(work, teach=current.taught)
        if upcoming is not None and ahead:
            self._next = _TaughtBatch(step + 1, upcoming, taught=True)
        with spare_buffers(self.teacher) if ahead else contextlib.nullcontext():
            self._run_schedule(work, current, losses, loss_scale)
            if self._next:
                self._next.statistics = self.teacher.statistics()
        self.all_reduce(losses)
        return losses

    def forget(self) -> None:
        self._next = None

    def _run_schedule(self, work: Workload, current: _TaughtBatch, losses: LossAccumulator, loss_scale: float) -> None:
        schedule = make_schedule(self.layout.schedule or "1f1b", work)
        _ScheduleRunner(self, self._p2p, work, schedule, current, self._next, losses, loss_scale).run()

    def all_reduce(self, losses: LossAccumulator) -> None:
        """Send the last rank's loss sums to the other ranks, and add up sums and gradients over the replicas."""
        if self.is_last:
            super().all_reduce(losses)
        with self.spans("communication"):
            if self.is_last:
                for peer in range(self.position):
                    self._p2p.send("losses", losses.pack(), peer)
                self._p2p.drain()
            else:
                losses.unpack(self._p2p.receive("losses", self.layout.depth - 1)())
            self._add_gradients_over_replicas()

    def _add_gradients_over_replicas(self) -> None:
        gradients = [weight.grad for weight in self.student.parameters() if weight.grad is not None]
        if not gradients or self.layout.replicas == 1:
            return
        flat = torch.cat([gradient.reshape(-1) for gradient in gradients])
        dist.all_reduce(flat, group=self.replica_group)
        totals = flat.split([gradient.numel() for gradient in gradients])
        for gradient, total in zip(gradients, totals, strict=True):
            gradient.copy_(total.view(gradient.shape))

    def total_norm(self, norms: Tensor) -> Tensor:
        square = norms.square().sum()
        with self.spans("communication"):
            dist.all_reduce(square, group=self._pipe)
        return square.sqrt()

    def saves(self, name: str, like: Tensor | None) -> bool:
        return self.replica == 0 and (self.is_last or not name.startswith("method."))

    def collect(self, parts: Iterable[Part], everywhere: bool) -> dict[str, Tensor]:
        own = super().collect(parts, everywhere=True) if self.replica == 0 else {}
        pieces = self.world.gather(safetensors.torch.save(own), everywhere)
        return {name: tensor for piece in pieces for name, tensor in safetensors.torch.load(piece).items()}


class _ScheduleRunner:
    """Carries out one rank's operations of a schedule once, and holds the tensors that pass between them."""

    def __init__(
        self,
        plan: Pipeline,
        p2p: PointToPoint,
        work: Workload,
        schedule: Schedule,
        current: _TaughtBatch,
        upcoming: _TaughtBatch | None,
        losses: LossAccumulator,
        loss_scale: float,
    ) -> None:
        self.plan = plan
        self.method = plan.method
        self.p2p = p2p
        self.work = work
        self.schedule = schedule
        self.current = current
        self.upcoming = upcoming
        self.losses = losses
        self.loss_scale = loss_scale
        self.weight_gradients = WeightGradients(plan.student)
        self.inbox: dict[tuple[str, int], Callable[[], Flow]] = {}
        """For each kind of task and micro-batch, a function that waits for its input and returns it."""
        self.outbox: dict[Task, Flow] = {}
        self.awaiting_backward: dict[int, tuple[Flow, Flow]] = {}
        """The inputs and outputs of each forward pass, by micro-batch."""
        self.incoming_guides: list[Callable[[], Flow]] = []
        self.wide_targets: Flow = {}
        self.previews: list[Flow] = []
        self.pulls: list[Flow] = []
        """Each micro-batch's part of the batch loss's gradient."""

    def run(self) -> None:
        for action, task, peer in self.schedule.operations[self.plan.position]:
            if action == "send":
                self._send(task, peer)
            elif action == "receive":
                self._receive(task, peer)
            else:
                self._compute(task)
        with self.plan.spans("communication"):
            for wait_for_guide in self.incoming_guides:  # Nothing stays in flight between steps.
                wait_for_guide()
            self.p2p.drain()

    def _batch_of(self, task: Task) -> _TaughtBatch:
        if task.kind == "ahead" and self.upcoming:
            return self.upcoming
        return self.current

    def _context(self, task: Task) -> Context:
        return self.plan.context(self._batch_of(task).step, self.plan.micro_batches[task.micro])

    def _views(self, task: Task, context: Context) -> Flow:
        return self.plan.views(self._batch_of(task).batch, self.plan.micro_batches[task.micro], context)

    def _message_key(self, task: Task) -> Hashable:
        """Return a key that is equal for messages whose tensors have the same names, types and shapes."""
        batch = self._batch_of(task)
        images = len(self.plan.micro_batches[task.micro].positions)
        return task.kind, images, batch.taught, self.method.phase(batch.step)

    def _send(self, task: Task, peer: int) -> None:
        key = self._message_key(task)
        with self.plan.spans("communication"):
            self.p2p.send(key, self.outbox.pop(task), peer)

    def _receive(self, task: Task, peer: int) -> None:
        key = self._message_key(task)
        with self.plan.spans("communication"):
            wait = self.p2p.receive(key, peer)
        if self.plan.is_first and task.kind != "backward":
            # Besides gradients, the first rank receives only guides. Each is read several times but awaited once.
            guide = functools.cache(wait)
            self._batch_of(task).guides[task.micro] = guide
            self.incoming_guides.append(guide)
        else:
            self.inbox[task.kind, task.micro] = wait

    def _wait_for_input(self, task: Task) -> Flow:
        with self.plan.spans("communication"):
            return self.inbox.pop((task.kind, task.micro))()

    def _compute(self, task: Task) -> None:
        """Run a task, and put its output in the outbox if another rank needs it."""
        if task.kind == "weights":
            with self.plan.spans("backward"):
                self.weight_gradients.add(task.micro)
            return
        if task.kind == "backward":
            output = self._backward(task)
        elif task.kind == "preview":
            output = self._preview(task)
        elif task.kind == "forward":
            output = self._forward(task)
        else:
            output = self._teach(task)
        if self.work.destination(task) is not None:
            self.outbox[task] = output

    def _teach(self, task: Task) -> Flow:
        """Run the teacher's stages. The last rank keeps their output as the target, and returns only the guides."""
        context = self._context(task)
        if self.plan.is_first:
            inputs = self.method.teacher_input(self._views(task, context), context)
        else:
            inputs = self._wait_for_input(task)
        outputs = self.plan.teach(inputs, context)
        if not self.plan.is_last:
            return outputs
        self._batch_of(task).targets[task.micro] = outputs
        return {name: outputs[name] for name in self.method.guides}

    def _student_input(self, task: Task, context: Context) -> Flow:
        if not self.plan.is_first:
            return self._wait_for_input(task)
        guide: Flow = {}
        with self.plan.spans("communication"):
            if task.micro in self.current.guides:
                guide = self.plan.guide(self.current.guides[task.micro]())
        return self.method.student_input(self._views(task, context), guide, context)

    def _preview(self, task: Task) -> Flow:
        """Run the student's stages without gradient. The last rank keeps the outputs that the batch loss needs."""
        context = self._context(task)
        inputs = self._student_input(task, context)
        if self.plan.is_first:
            inputs = self.method.coupled_input(inputs)
        outputs = self.plan.preview(inputs, context)
        if self.plan.is_last:
            self.previews.append({name: outputs[name] for name in self.method.coupled})
        return outputs

    def _forward(self, task: Task) -> Flow:
        """Run the student's stages and return their outputs, or on the last rank the scaled loss."""
        context = self._context(task)
        inputs = self._student_input(task, context)
        if self.schedule.split:
            with self.weight_gradients.put_off(task.micro):
                outputs = self.plan.learn(inputs, context)
        else:
            outputs = self.plan.learn(inputs, context)
        if self.plan.is_last:
            outputs = {"loss": self._loss(task, outputs, context) * self.loss_scale}
        self.awaiting_backward[task.micro] = inputs, outputs
        return outputs

    def _loss(self, task: Task, outputs: Flow, context: Context) -> Tensor:
        """Return a micro-batch's loss. The first call also computes what depends on the whole batch."""
        batch = self.current
        if self.method.needs_all_targets and not self.wide_targets:
            targets = [batch.targets[number] for number in range(len(self.plan.micro_batches))]
            self.wide_targets = self.plan.whole_batch(targets, batch.step)
        if self.method.coupled and not self.pulls:
            self.pulls = self.plan.couple(batch.step, self.previews or [outputs], self.wide_targets, self.losses)
        target = batch.targets.pop(task.micro, {}) | self.wide_targets
        pull = self.pulls[task.micro] if self.pulls else None
        return self.plan.score(outputs, target, context, self.losses, pull)

    def _backward(self, task: Task) -> Flow:
        """Run a micro-batch's backward pass, and return the gradients of this rank's inputs."""
        inputs, outputs = self.awaiting_backward.pop(task.micro)
        if self.plan.is_last:
            gradients = {"loss": torch.ones_like(outputs["loss"])}
        else:
            gradients = self._wait_for_input(task)
        with self.plan.spans("backward"):
            torch.autograd.backward([outputs[name] for name in gradients], list(gradients.values()))
        return {name: _gradient_of(x) for name, x in inputs.items() if x.requires_grad}


def _gradient_of(x: Tensor) -> Tensor:
    return torch.zeros_like(x) if x.grad is None else x.grad
