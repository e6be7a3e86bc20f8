"""What a step will cost, from a trial of it on a few images."""

import time
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tutee.evaluation.cost import cost_of
from tutee.nets.layers.linear import linear
from tutee.parallel.plan import Plan
from tutee.parallel.world import World
from tutee.training.build import BuiltRun, make_loader
from tutee.training.networks import build_method
from tutee.training.step import TrainStep

_TRIAL_GFLOP = 16.0  # Of the forward passes of one view.


class Estimate(NamedTuple):
    """For the whole batch, on the run's devices."""

    step_seconds: float
    memory_bytes: float
    """On each device: weights, gradients, optimiser state and one micro-batch's activations."""


def _wait(device: torch.device) -> float:
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def estimate(built: BuiltRun) -> Estimate:
    """It builds networks of its own, and runs them eagerly in one process."""
    settings, layout, device = built.resolved.settings, built.layout, built.device
    gflop = cost_of(built.resolved.architecture, settings.views.size, settings.data.channels).gflop
    affordable = _TRIAL_GFLOP * (1 if device.type == "cpu" else 20) / max(gflop, 1e-9)
    images = min(settings.train.batch_size, max(2, min(settings.micro_batch_size // layout.replicas, int(affordable))))
    small = {
        "train": settings.train.model_copy(update={"batch_size": images}),
        "runtime": settings.runtime.model_copy(update={"compile": False, "micro_batch_size": None}),
    }
    resolved = replace(built.resolved, settings=settings.model_copy(update=small))
    train_step = TrainStep(plan := Plan(build_method(resolved), World(device)))
    middle = resolved.timeline.steps // 2
    batches = make_loader(resolved, plan).batches(range(middle, middle + 2), 0, device)
    weights = [*plan.student.parameters(), *plan.teacher.parameters()]
    saved: dict[int, int] = {}

    def note(x: Tensor) -> Tensor:
        if x.layout == torch.strided:
            saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        train_step.step(middle, next(batches))
    began = _wait(device)
    batch = next(batches)
    loaded = _wait(device)
    plan.spans.read(1)
    train_step.step(middle + 1, batch)
    phases, stepped = plan.spans.read(1), _wait(device)

    update = (phases["optimiser_ms"] + phases.get("ema_ms", 0)) / 1000 if device.type == "cpu" else 0.0
    passes = max(stepped - loaded - update, 0) * settings.train.batch_size / images
    reading = (loaded - began) * settings.train.batch_size / images
    if settings.micro_batch_size < settings.train.batch_size and plan.method.coupled:
        passes += phases["student_ms"] / 1000 * settings.train.batch_size / images  # The preview.
    # Ranks on the CPU share the cores that this trial had to itself.
    passes = update + passes / (1 if device.type == "cpu" else layout.devices)
    seconds = max(passes, reading / (built.workers * layout.replicas)) if built.workers else passes + reading

    for weight in weights:
        saved.pop(weight.untyped_storage().data_ptr(), None)
    state = sum(w.nbytes for w in weights) + 3 * sum(w.nbytes for w in train_step.trained.values())
    activations = sum(saved.values()) / images * settings.micro_batch_size / layout.replicas
    return Estimate(seconds, state / (1 if layout.plan in ("single", "ddp") else layout.devices) + activations)


def matrix_speed(device: torch.device) -> float:
    """The GFLOP a second that a backbone's forward pass can expect, from a few products of a transformer's shape."""
    rows, width = (2048, 384) if device.type == "cpu" else (32768, 768)
    x, weight = torch.ones(rows, width, device=device), torch.ones(4 * width, width, device=device)
    seconds = []
    for _ in range(6):
        began = _wait(device)
        linear(x, weight)
        seconds.append(_wait(device) - began)
    return 0.8 * 8 * rows * width**2 / 1e9 / sorted(seconds)[2]
