"""The plan of one process, and the passes that every other plan is made of."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tutee.data.augment.views import Batch
from tutee.methods.base import Method
from tutee.nets.layers.channels_last import use_channels_last
from tutee.nets.layers.linear import use_fast_products
from tutee.nets.stage import Context, Flow, Network, Tap
from tutee.parallel.layout import Layout
from tutee.parallel.loss_accumulator import LossAccumulator
from tutee.parallel.older_teacher import OlderTeacher
from tutee.parallel.precision import Precision
from tutee.parallel.spans import Spans
from tutee.parallel.world import World

Part = tuple[str, Tensor, Tensor | None]
"""A name, this process's part of a tensor, and the weight that it is split like, if any."""


@dataclass(frozen=True)
class MicroBatch:
    """One replica's part of a micro-batch."""

    positions: np.ndarray
    """In the step's whole batch."""
    rows: slice
    """In the part of the batch that this replica loads."""


def micro_batches(batch: int, size: int, replica: int = 0, replicas: int = 1) -> list[MicroBatch]:
    """Each micro-batch is the same images however many replicas share it, which is what BatchNorm sees."""

    found = []
    for start in range(0, batch, size):
        stop = min(start + size, batch)
        found.append(
            MicroBatch(np.split(np.arange(start, stop), replicas)[replica], slice(start // replicas, stop // replicas))
        )
    return found


class Plan:
    """Runs a method's forward and backward passes for one batch, and holds its tensors."""

    loads = True
    """Whether this process reads images."""
    looks_ahead = False
    """Whether `run` wants the next batch too."""

    def __init__(self, method: Method[Any], world: World, layout: Layout | None = None) -> None:
        self.method = method
        self.settings = method.settings
        self.world, self.device = world, world.device
        self.layout = layout or Layout()
        self.replica = world.rank // self.layout.depth
        self.precision = Precision(self.settings.runtime.precision, self.device)
        self.micro_batches = micro_batches(
            self.settings.train.batch_size, self.settings.micro_batch_size, self.replica, self.layout.replicas
        )
        self.spans = Spans(self.device)
        self.tap: Tap | None = None
        method.state = {name: value.to(self.device, self.precision.dtype) for name, value in method.state.items()}
        self.arrange()
        weights = {name: self.local(weight) for name, weight in self.teacher.weights().items()}
        self.older = OlderTeacher(weights) if self.layout.schedule == "tspipe" else None

    def arrange(self) -> None:
        self.student = self.place(self.method.student)
        self.teacher = self.place(self.method.teacher or Network([], "teacher"))
        self.forward: nn.Module = self.student

    def place(self, network: Network) -> Network:
        """Recompute, then compile, then move or shard."""
        runtime = self.settings.runtime
        network.skip_unused = runtime.fast
        if runtime.fast:
            use_fast_products(network)
        for stage in network.stages:
            stage.recompute = runtime.recompute
            if runtime.compile:
                stage.compile_arithmetic()
        self.to_device(network.to(self.precision.dtype))
        return network

    def to_device(self, network: Network) -> None:
        network.to(self.device)
        if self.settings.runtime.fast:
            use_channels_last(network)

    @property
    def positions(self) -> np.ndarray:
        """The part of each batch that this process loads."""
        return np.concatenate([micro.positions for micro in self.micro_batches])

    def context(self, step: int, micro: MicroBatch) -> Context:
        return Context(self.settings.train.seed, step, micro.positions, self.device, self.tap)

    def views(self, batch: Batch, micro: MicroBatch, context: Context) -> Flow:
        with self.spans("copy"):
            return context.tapped("views", batch.views(micro.rows, self.precision.dtype))

    def teaches(self, step: int) -> bool:
        """The plain twin runs a teacher even while nothing uses it."""
        return self.method.needs_teacher(step) if self.settings.runtime.fast else self.method.teacher is not None

    @torch.no_grad()
    def teach(self, flow: Flow, context: Context) -> Flow:
        with self.spans("teacher"), self.precision.autocast():
            return self.teacher(flow, context)

    def learn(self, flow: Flow, context: Context) -> Flow:
        with self.spans("student"), self.precision.autocast():
            return self.forward(flow, context)

    def guide(self, target: Flow) -> Flow:
        return self.precision.widen({name: target[name] for name in self.method.guides if name in target})

    def score(self, output: Flow, target: Flow, context: Context, losses: LossAccumulator) -> Tensor:
        with self.spans("loss"):
            loss = self.method.loss(self.precision.widen(output), self.precision.widen(target), context)
            return losses.add(loss, len(context))

    def whole_batch(self, targets: Sequence[Flow]) -> Flow:
        """The method's batch-wide targets, from each micro-batch's."""
        return {name: self.join_rows([target[name] for target in targets]) for name in self.method.batch_wide}

    def join_rows(self, parts: Sequence[Tensor]) -> Tensor:
        """One stream's rows for the whole batch, as one micro-batch would hold them: view by view, in batch order."""
        by_view = (x.unflatten(0, (-1, len(m.positions))) for x, m in zip(parts, self.micro_batches, strict=True))
        return torch.cat([self.gather_images(part) for part in by_view], 1).flatten(0, 1)

    def _targets(self, step: int, batch: Batch) -> Iterator[tuple[Flow, Flow]]:
        """Each micro-batch's views and target."""
        method = self.method

        def target(views: Flow, micro: MicroBatch) -> Flow:
            context = self.context(step, micro)
            return self.teach(method.teacher_input(views, context), context) if self.teaches(step) else {}

        if not method.batch_wide:
            for micro in self.micro_batches:
                views = self.views(batch, micro, self.context(step, micro))
                yield views, target(views, micro)
            return
        # Views are finished twice rather than kept: a whole batch of floats is what micro-batches avoid.
        targets = []
        for micro in self.micro_batches:
            views = self.views(batch, micro, self.context(step, micro))
            targets.append(target(views, micro))
        wide = self.whole_batch(targets)
        for micro, own in zip(self.micro_batches, targets, strict=True):
            yield views if len(targets) == 1 else self.views(batch, micro, self.context(step, micro)), own | wide

    def run(
        self,
        step: int,
        batch: Batch,
        loss_scale: float,
        upcoming: Batch | None = None,
        counts: Mapping[str, Tensor] | None = None,
    ) -> LossAccumulator:
        """Leave the batch's gradients, times `loss_scale`, with the student's weights.

        `counts` are the loss terms' divisors, where an earlier attempt has found them.
        """
        losses = LossAccumulator(self.settings.train.batch_size, counts)
        # One process can imitate tspipe's older teacher, to be its reference.
        with self.older.in_place() if self.older and self.layout.lags(step) else contextlib.nullcontext():
            for micro, (views, target) in zip(self.micro_batches, self._targets(step, batch), strict=True):
                context = self.context(step, micro)
                flow = self.method.student_input(views, self.guide(target), context)
                passes = self.method.passes(flow) if self.settings.runtime.fast else [flow]
                for part in passes:
                    with self.accumulating(last=micro is self.micro_batches[-1] and part is passes[-1]):
                        loss = self.score(self.learn(part, context), target, context, losses)
                        with self.spans("backward"):
                            # Gradients get averaged over replicas, and the accumulator has divided by the whole batch.
                            (loss * (loss_scale * self.layout.replicas)).backward()
        self.all_reduce(losses)
        return losses

    # What follows is trivial in one process. It is all that the plans for several have to change.

    def accumulating(self, last: bool) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def all_reduce(self, losses: LossAccumulator) -> None:
        """Make the sums and the gradients those of the whole batch."""

    def forget(self) -> None:
        """Drop any work done ahead for the next step: the state that it assumed is gone."""

    def gather_images(self, part: Tensor) -> Tensor:
        """All replicas' (views, images, ...) parts of one micro-batch, joined along the images."""
        return part

    def local(self, tensor: Tensor) -> Tensor:
        """The part of a weight or gradient that this process updates, sharing its memory."""
        return tensor.detach()

    def norms(self, parts: Sequence[Tensor]) -> Tensor:
        """The norm of each whole tensor."""
        if not parts:
            return torch.zeros(0, dtype=self.precision.dtype, device=self.device)
        if self.settings.runtime.fast:
            return torch.stack(torch._foreach_norm(list(parts)))
        return torch.stack([torch.linalg.vector_norm(part) for part in parts])

    def total_norm(self, norms: Tensor) -> Tensor:
        """The norm of all the student's gradients, from those of the tensors that this process holds."""
        return torch.linalg.vector_norm(norms)

    def collect(self, parts: Iterable[Part], everywhere: bool) -> dict[str, Tensor]:
        """Whole tensors on the CPU: on every rank, or only on the first. All ranks must call it."""
        keep = everywhere or self.world.first
        return {
            name: part.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, part, _ in parts if keep
        }

    def part_of(self, whole: Tensor, like: Tensor | None) -> Tensor:
        """The inverse of `collect`."""
        return whole
