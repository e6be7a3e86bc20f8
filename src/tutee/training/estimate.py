"""What a step will cost, from a trial of it."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tutee.features.cost import cost_of
from tutee.parallel.plan import Plan
from tutee.parallel.world import World
from tutee.training.build import BuiltRun, make_loader
from tutee.training.clock import time_after_device
from tutee.training.networks import spare_method
from tutee.training.resolve import ResolvedRun
from tutee.training.step import TrainStep

_TRIAL_GFLOP = 16.0  # The most work that the forward passes of one view may be in a small trial.


class Estimate(NamedTuple):
    """The cost of a step on the whole batch, on the run's devices."""

    step_seconds: float
    memory_bytes: float
    """On each device: weights, gradients, optimiser state and one micro-batch's activations."""


class _Trial(NamedTuple):
    """What a step on a few images took, eagerly and in one process."""

    images: int
    reading_seconds: float
    step_seconds: float
    phases_ms: dict[str, float]
    state_bytes: int
    activation_bytes: int


class MemoryUse(NamedTuple):
    """The bytes on each device."""

    fixed: float
    """Weights, gradients and optimiser state."""
    per_image: float
    """Activations, for each image of a micro-batch that all replicas share."""

    def of(self, micro_batch_size: int) -> float:
        return self.fixed + self.per_image * micro_batch_size


def estimate(built: BuiltRun) -> Estimate:
    """Try two steps on a copy of the built method, and scale them to the run's batch and devices.

    An accelerator takes as long for a few images as for many, so it is timed on a real micro-batch if that fits.
    """
    micro_batch_size = built.resolved.settings.micro_batch_size
    trial = None
    if built.device.type != "cpu":
        with contextlib.suppress(torch.OutOfMemoryError):
            trial = _try_steps(built, micro_batch_size // built.layout.replicas)
    trial = trial or _try_steps(built, _few_images(built))
    return Estimate(_step_seconds(built, trial), _memory_use(built, trial).of(micro_batch_size))


def memory_use(built: BuiltRun) -> MemoryUse:
    """Two trials tell activations from what a step keeps whatever its batch, such as its weights in bf16."""
    few, more = (_try_steps(built, images) for images in (2, 6))
    if more.images == few.images:
        return _memory_use(built, more)
    per_image = max(0, more.activation_bytes - few.activation_bytes) / (more.images - few.images)
    return MemoryUse(few.state_bytes + few.activation_bytes - few.images * per_image, per_image / built.layout.replicas)


def _try_steps(built: BuiltRun, images: int) -> _Trial:
    device = built.device
    small = _with_batch(built.resolved, images)
    plan = Plan(spare_method(built.method, small), World(device))
    train_step = TrainStep(plan, saves_memory=False)
    middle = small.timeline.steps // 2
    batches = make_loader(small, plan).batches(range(middle, middle + 2), 0, device)

    # The first step warms up, and shows the memory. The second is timed.
    with _noting_saved_tensors() as saved_bytes:
        train_step.step(middle, next(batches))
    began = time_after_device(device)
    batch = next(batches)
    loaded = time_after_device(device)
    plan.spans.read(1)
    train_step.step(middle + 1, batch)
    phases_ms = plan.spans.read(1)
    stepped = time_after_device(device)

    weights = [*plan.student.parameters(), *plan.teacher.parameters()]
    for weight in weights:
        saved_bytes.pop(weight.untyped_storage().data_ptr(), None)
    trained_bytes = sum(weight.nbytes for weight in train_step.trained.values())
    return _Trial(
        images=small.settings.train.batch_size,
        reading_seconds=loaded - began,
        step_seconds=stepped - loaded,
        phases_ms=phases_ms,
        # A weight that trains also has a gradient and two moments.
        state_bytes=sum(weight.nbytes for weight in weights) + 3 * trained_bytes,
        activation_bytes=sum(saved_bytes.values()),
    )


def _few_images(built: BuiltRun) -> int:
    settings = built.resolved.settings
    image_gflop = cost_of(built.resolved.architecture, settings.views.size, settings.data.channels).gflop
    return min(int(_TRIAL_GFLOP / max(image_gflop, 1e-9)), settings.micro_batch_size // built.layout.replicas)


def _with_batch(resolved: ResolvedRun, images: int) -> ResolvedRun:
    settings = resolved.settings
    train = settings.train.model_copy(update={"batch_size": min(max(2, images), settings.train.batch_size)})
    runtime = settings.runtime.model_copy(update={"compile": False, "replay": False, "micro_batch_size": None})
    return replace(resolved, settings=settings.model_copy(update={"train": train, "runtime": runtime}))


@contextlib.contextmanager
def _noting_saved_tensors() -> Iterator[dict[int, int]]:
    """Yield the size of each storage that autograd keeps within the block, by its address."""
    saved_bytes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if tensor.layout == torch.strided:
            storage = tensor.untyped_storage()
            saved_bytes[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield saved_bytes


def _step_seconds(built: BuiltRun, trial: _Trial) -> float:
    settings = built.resolved.settings
    on_cpu = built.device.type == "cpu"
    growth = settings.train.batch_size / trial.images

    update = 0.0
    if on_cpu:  # The update costs the same whatever the batch.
        update = (trial.phases_ms["optimiser_ms"] + trial.phases_ms.get("ema_ms", 0)) / 1000
    passes = max(trial.step_seconds - update, 0) * growth
    if built.method.coupled and settings.micro_batch_size < settings.train.batch_size:
        passes += trial.phases_ms["student_ms"] / 1000 * growth  # Such a loss needs a preview.
    if not on_cpu:  # Ranks on the CPU share the cores that the trial had to itself.
        passes /= built.layout.devices

    reading = trial.reading_seconds * growth
    if built.workers:
        return max(update + passes, reading / (built.workers * built.layout.replicas))
    return update + passes + reading


def _memory_use(built: BuiltRun, trial: _Trial) -> MemoryUse:
    layout = built.layout
    sharing_state = 1 if layout.plan in ("single", "ddp") else layout.devices
    return MemoryUse(trial.state_bytes / sharing_state, trial.activation_bytes / trial.images / layout.replicas)
