"""The plan of one process, and the passes that every other plan is made of."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from tutee.config.settings import Runtime
from tutee.data.augment.views import Batch
from tutee.methods.base import Method
from tutee.nets.deferred import make_weights
from tutee.nets.layers.channels_last import use_channels_last
from tutee.nets.layers.convolution import use_products_on_small_maps
from tutee.nets.layers.linear import use_fast_products
from tutee.nets.layers.packed import pack_fixed_weights
from tutee.nets.stage import Context, Flow, Network, Stage, Tap, spare_buffers
from tutee.parallel.layout import Layout
from tutee.parallel.loss_accumulator import LossAccumulator
from tutee.parallel.older_teacher import OlderTeacher
from tutee.parallel.precision import Precision
from tutee.parallel.spans import Spans
from tutee.parallel.world import World
from tutee.runs.checkpoints import Rows
from tutee.system.devices import configure_cuda
from tutee.system.errors import InputError

Part = tuple[str, Tensor, Tensor | None]
"""A name, this process's part of a tensor, and the weight that it is split like, if any."""


@dataclass(frozen=True)
class MicroBatch:
    """One replica's part of a micro-batch."""

    positions: np.ndarray
    """The images' places in the step's whole batch."""
    rows: slice
    """The images' rows in the part of the batch that this replica loads."""


def micro_batches(batch: int, size: int, replica: int = 0, replicas: int = 1) -> list[MicroBatch]:
    """Return one replica's part of each micro-batch of a batch.

    A micro-batch holds the same images however many replicas share it, so BatchNorm sees the same ones.
    """

    found = []
    for start in range(0, batch, size):
        stop = min(start + size, batch)
        positions = np.split(np.arange(start, stop), replicas)[replica]
        rows = slice(start // replicas, stop // replicas)
        found.append(MicroBatch(positions, rows))
    return found


@dataclass(frozen=True)
class _WholeBatch:
    """Reduces tensors over all micro-batches and replicas, for `Method.summarise_targets`."""

    over_replicas: Callable[[Tensor, Literal["sum", "max"]], Tensor]

    def sum(self, parts: Sequence[Tensor]) -> Tensor:
        return self.over_replicas(torch.stack(list(parts)).sum(0), "sum")

    def logsumexp(self, parts: Sequence[Tensor]) -> Tensor:
        stacked = torch.stack(list(parts))
        top = self.over_replicas(stacked.amax(0), "max").nan_to_num(neginf=0)
        return self.sum([(stacked - top).exp().sum(0)]).log() + top


class Plan:
    """Runs a method's forward and backward passes for one batch, and holds its tensors."""

    loads = True
    """Whether this process reads images."""
    looks_ahead = False
    """Whether `run` wants the next batch too."""
    splits_state = False
    """Whether each rank holds, and saves, only a part of the weights."""

    def __init__(self, method: Method[Any], world: World, layout: Layout | None = None) -> None:
        self.method = method
        self.settings = method.settings
        self.world = world
        self.device = world.device
        self.layout = layout or Layout()
        self.replica = world.rank // self.layout.depth
        self.precision = Precision(self.settings.runtime.precision, self.device)
        configure_cuda(self.device, self.precision.name, self.settings.runtime.deterministic)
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
        runtime = self.settings.runtime
        if runtime.compile and self.layout.plan == "single":
            for network in (self.student, self.teacher):
                network.compile_whole(mode="reduce-overhead" if runtime.replay else None)

    def use_less_memory(self, runtime: Runtime) -> None:
        """Go on with another micro-batch, or with recomputation. Only for one process, which loads the whole batch."""
        self.settings = self.settings.model_copy(update={"runtime": runtime})
        self.micro_batches = micro_batches(self.settings.train.batch_size, self.settings.micro_batch_size)
        for stage in self.student.stages:
            stage.recompute = runtime.recompute

    def place(self, network: Network) -> Network:
        """Prepare a network for training on the device, a stage at a time so that it need never be held whole."""
        runtime = self.settings.runtime
        network.skip_unused = runtime.fast
        if runtime.fast:
            use_fast_products(network)
            use_products_on_small_maps(network)
        for stage in network.stages:
            stage.recompute = runtime.recompute
            if runtime.compile:
                stage.compile_arithmetic()
            make_weights(stage)
            self.place_stage(stage.to(self.device, self.precision.dtype), network.role)
        return network

    def place_stage(self, stage: Stage, role: str) -> None:
        if self.settings.runtime.fast:
            use_channels_last(stage)
            if role == "student" or stage.is_frozen:  # An EMA teacher's weights take no gradient, but they change.
                pack_fixed_weights(stage, self.device, self.precision.name)

    @property
    def positions(self) -> np.ndarray:
        """The part of each batch that this process loads."""
        return np.concatenate([micro.positions for micro in self.micro_batches])

    def context(self, step: int, micro: MicroBatch) -> Context:
        return Context(self.settings.train.seed, step, micro.positions, self.device, self.tap)

    def views(self, batch: Batch, micro: MicroBatch, context: Context) -> Flow:
        with self.spans("copy"):
            return context.tapped("views", batch.views(micro.rows, self.precision.dtype, self.settings.runtime.compile))

    def teaches(self, step: int) -> bool:
        """Whether the teacher runs in this step. Without `runtime.fast` it runs even if nothing uses it."""
        if self.settings.runtime.fast:
            return self.method.needs_teacher(step)
        return self.method.teacher is not None

    @torch.no_grad()
    def teach(self, flow: Flow, context: Context) -> Flow:
        with self.spans("teacher"), self.precision.autocast():
            return self.teacher(flow, context)

    def learn(self, flow: Flow, context: Context) -> Flow:
        with self.spans("student"), self.precision.autocast():
            return self.forward(flow, context)

    def guide(self, target: Flow) -> Flow:
        return self.precision.widen({name: target[name] for name in self.method.guides if name in target})

    def score(
        self, output: Flow, target: Flow, context: Context, losses: LossAccumulator, pull: Flow | None = None
    ) -> Tensor:
        """Return the loss to differentiate for one pass. `pull` is its part of the gradient that `couple` gives."""
        with self.spans("loss"):
            output = self.precision.widen(output)
            own = losses.add(self.method.loss(output, self.precision.widen(target), context), len(context))
            shares = [(output[name] * gradient).sum() for name, gradient in (pull or {}).items() if name in output]
            if shares:
                pulled = sum(shares[1:], shares[0])
                return pulled + (0 if own is None else own)
            if own is None:
                raise InputError(f"the loss of {self.method.name} has no terms")
            return own

    @torch.no_grad()
    def preview(self, flow: Flow, context: Context) -> Flow:
        """Run the student without gradient or changes to its buffers. Keyed dropout makes the real pass agree."""
        with spare_buffers(self.student), self.spans("student"), self.precision.autocast():
            return self.student(flow, context)

    def couple(self, step: int, outputs: Sequence[Flow], wide: Flow, losses: LossAccumulator) -> list[Flow]:
        """Compute the batch loss from each micro-batch's outputs, and return its gradient by each one's.

        Every replica computes all of it, so gathering needs no gradient of its own (Gao et al. 2021).
        """
        outputs = [
            self.precision.widen({name: output[name].detach() for name in self.method.coupled}) for output in outputs
        ]
        whole = {name: self.join_rows([output[name] for output in outputs]).requires_grad_() for name in outputs[0]}
        batch = self.settings.train.batch_size
        context = Context(self.settings.train.seed, step, np.arange(batch), self.device)
        with self.spans("loss"), torch.enable_grad():
            loss = self.method.batch_loss(dict(whole), self.precision.widen(wide), context)
            total = losses.add_whole(loss, self.layout.replicas)
            if total is None:
                return [{} for _ in outputs]
            gradients = torch.autograd.grad(total, list(whole.values()), materialize_grads=True)
        by_view = {name: x.unflatten(0, (-1, batch)) for name, x in zip(whole, gradients, strict=True)}
        rows = (context.tensor(micro.positions) for micro in self.micro_batches)
        return [{name: x[:, own].flatten(0, 1) for name, x in by_view.items()} for own in rows]

    def whole_batch(self, targets: Sequence[Flow], step: int) -> Flow:
        """Return the method's batch-wide targets and its summary of them, given each micro-batch's targets."""
        wide = {name: self.join_rows([target[name] for target in targets]) for name in self.method.batch_wide}
        if not self.method.summarises_targets:
            return wide
        with self.spans("loss"):
            return wide | self.method.summarise_targets(targets, _WholeBatch(self.over_replicas), step)

    def join_rows(self, parts: Sequence[Tensor]) -> Tensor:
        """Join one stream's rows from all micro-batches and replicas: view by view, each view in batch order."""
        by_view = (x.unflatten(0, (-1, len(m.positions))) for x, m in zip(parts, self.micro_batches, strict=True))
        return torch.cat([self.gather_images(part) for part in by_view], 1).flatten(0, 1)

    def _inputs(self, step: int, batch: Batch, losses: LossAccumulator) -> Iterator[tuple[Flow, Flow, Flow | None]]:
        """Yield each micro-batch's input for the student, its target, and its pull if previews have given one."""
        method = self.method
        previews = bool(self.method.coupled) and len(self.micro_batches) > 1

        def taught(micro: MicroBatch, target: Flow | None = None) -> tuple[Flow, Flow]:
            context = self.context(step, micro)
            views = self.views(batch, micro, context)
            if target is None:
                target = {}
                if self.teaches(step):
                    target = self.teach(method.teacher_input(views, context), context)
            return method.student_input(views, self.guide(target), context), target

        if not (method.needs_all_targets or previews):
            for micro in self.micro_batches:
                yield *taught(micro), None
            return
        targets = []
        outputs = []
        for micro in self.micro_batches:
            flow, target = taught(micro)
            targets.append(target)
            if previews:
                output = self.preview(method.coupled_input(flow), self.context(step, micro))
                outputs.append({name: output[name] for name in method.coupled})
        wide = self.whole_batch(targets, step)
        pulls: Sequence[Flow | None] = [None] * len(targets)
        if previews:
            pulls = self.couple(step, outputs, wide, losses)
        for micro, target, pull in zip(self.micro_batches, targets, pulls, strict=True):
            if len(targets) == 1:
                yield flow, target | wide, pull
            else:
                # Views are finished twice rather than kept: a whole batch of floats is what micro-batches avoid.
                yield taught(micro, target)[0], target | wide, pull

    def teacher_of(self, step: int) -> contextlib.AbstractContextManager[object]:
        """Put the older teacher in place, if this step learns from it."""
        if self.older and self.layout.lags(step):
            return self.older.in_place()
        return contextlib.nullcontext()

    def _passes(self, flow: Flow) -> Sequence[Flow]:
        """Split the student's input into parts that each get a forward and a backward pass of their own."""
        # Coupled outputs might lie in several passes, unless the method says what they depend on.
        separable = not self.method.coupled or type(self.method).coupled_input is not Method.coupled_input
        # Passes of their own save memory. A compiler does so too, and each pass would add to every gradient.
        if self.settings.runtime.fast and separable and not self.settings.runtime.compile:
            return self.method.passes(flow)
        return [flow]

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
        if self.settings.runtime.replay:
            torch.compiler.cudagraph_mark_step_begin()  # From here on, the last step's results may be written over.
        # One process can imitate tspipe's older teacher, to be its reference.
        with self.teacher_of(step):
            for micro, (flow, target, pull) in zip(self.micro_batches, self._inputs(step, batch, losses), strict=True):
                context = self.context(step, micro)
                passes = self._passes(flow)
                for part in passes:
                    with self.accumulating(last=micro is self.micro_batches[-1] and part is passes[-1]):
                        output = self.learn(part, context)
                        # The only micro-batch needs no preview.
                        if pull is None and self.method.coupled and self.method.coupled[0] in output:
                            wide = {name: target[name] for name in self.method.batch_wide}
                            (pull,) = self.couple(step, [output], wide, losses)
                        loss = self.score(output, target, context, losses, pull)
                        del output  # The backward pass frees activations as it goes, unless they are held here.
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
        """Return all replicas' (views, images, ...) parts of one micro-batch, joined along the images."""
        return part

    def over_replicas(self, tensor: Tensor, how: Literal["sum", "max"]) -> Tensor:
        return tensor

    def local(self, tensor: Tensor) -> Tensor:
        """The part of a weight or gradient that this process updates, sharing its memory."""
        return tensor.detach()

    def norms(self, parts: Sequence[Tensor]) -> Tensor:
        """Return the norm of each whole tensor, given this process's part of it."""
        if not parts:
            return torch.zeros(0, dtype=self.precision.dtype, device=self.device)
        if self.settings.runtime.fast:
            return torch.stack(torch._foreach_norm(list(parts)))
        return torch.stack([torch.linalg.vector_norm(part) for part in parts])

    def total_norm(self, norms: Tensor) -> Tensor:
        """The norm of all the student's gradients, from those of the tensors that this process holds."""
        return torch.linalg.vector_norm(norms)

    def collect(self, parts: Iterable[Part], everywhere: bool) -> dict[str, Tensor]:
        """Return the whole tensors on the CPU, on the first rank or `everywhere`. All ranks must call it."""
        keep = everywhere or self.world.first
        return {
            name: part.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, part, _ in parts if keep
        }

    def saves(self, name: str, like: Tensor | None) -> bool:
        """Whether this rank's part of a tensor goes into a checkpoint. The parts, in rank order, make the whole."""
        return self.world.first

    def part_of(self, whole: Tensor | Rows, like: Tensor | None) -> Tensor:
        """Return this process's part of a whole tensor. It is the inverse of `collect`."""
        return whole if isinstance(whole, Tensor) else whole[:]
