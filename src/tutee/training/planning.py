"""The second stage: the settings that are chosen for a new run, from its data and its time budget.

They go beneath the user's own, and are printed and stored with the run. Most are chosen before the run is resolved.
Only the length of a timed run has to wait until the method is built, and one of its steps has been timed.
"""

import math
import time
from dataclasses import dataclass, field, replace

import torch

from tutee.config import defaults
from tutee.config.tables import Table, merge
from tutee.features.cost import cost_of
from tutee.features.input_size import nearest_size
from tutee.nets.backbones.adaptor import Size
from tutee.system.devices import configure_cuda, free_device_bytes
from tutee.training import adapting
from tutee.training.allowance import Allowance, held_length, images_afforded, matrix_speed
from tutee.training.build import BuiltRun
from tutee.training.estimate import Estimate, estimate, memory_use
from tutee.training.evaluation_cost import CANDIDATES, affordable_evaluations, evaluation_seconds
from tutee.training.inputs import OpenedInputs
from tutee.training.memory import next_saving
from tutee.training.partners import PASS_SHARE
from tutee.training.request import TrainingRequest
from tutee.training.resolve import ResolvedRun, automatic_precision
from tutee.training.sizing import size_run
from tutee.training.targets import TEACHERS_SHARE, teachers_gflop

_CHECKPOINTS = 8  # In one time budget.
_LEAST_CHECKPOINT_SECONDS = 20
_MOST_CHECKPOINT_SECONDS = 600
_USABLE_MEMORY = 0.7  # The estimate leaves out the input, temporary tensors and fragmentation.
_LEAST_BATCHES = 4  # However few images the pass before the steps can afford.


@dataclass(frozen=True)
class Choices:
    """The settings that were chosen for a run, and the measurements that they came from."""

    settings: Table = field(default_factory=dict)
    allowance: Allowance | None = None
    estimate: Estimate | None = None


def plan_without_clock(request: TrainingRequest, inputs: OpenedInputs) -> Choices:
    """Return what follows from the data alone. Only `adapt` chooses anything there."""
    if not (request.adapting and inputs.init):
        return Choices()
    return Choices(_adapted_settings(request, inputs, None))


def plan_within_budget(request: TrainingRequest, inputs: OpenedInputs, device: torch.device, devices: int) -> Choices:
    """Measure the machine, and return the input size, the batch and the images that the time budget affords."""
    runtime = request.given.runtime
    precision = automatic_precision(request.given) or runtime.precision
    configure_cuda(device, precision, runtime.deterministic)
    allowance = Allowance.measure(request.deadline, device, devices, precision)

    chosen: Table = {}
    if request.adapting and inputs.init:
        chosen = _adapted_settings(request, inputs, allowance)
    if inputs.init or inputs.teachers:
        chosen = merge(chosen, _affordable_images(request, inputs, chosen, allowance))
    return Choices(chosen, allowance)


def plan_memory(built: BuiltRun, choices: Choices) -> Choices:
    """Add the micro-batch or the recomputation with which a step fits into what is free of the GPU's memory."""
    free = free_device_bytes(built.device)
    if free is None:
        return choices
    memory = memory_use(built)
    settings = built.resolved.settings
    while memory.of(settings.micro_batch_size) > _USABLE_MEMORY * free and not settings.runtime.recompute:
        saving = next_saving(settings, built.method.student, built.layout.replicas)
        assert saving
        settings = settings.model_copy(update={"runtime": saving.runtime})
    if settings is built.resolved.settings:
        return choices
    runtime = settings.runtime.model_dump(include={"micro_batch_size", "recompute"}, exclude_none=True)
    return replace(choices, settings=merge(choices.settings, {"runtime": runtime}))


def most_steps(request: TrainingRequest, resolved: ResolvedRun) -> float:
    """Return the length at which `adapt` stops, however much of its budget is left."""
    return defaults.useful_steps(resolved.timeline.steps_per_epoch) if request.adapting else math.inf


def plan_length(request: TrainingRequest, built: BuiltRun, choices: Choices) -> Choices:
    """Time a step, and add the length and the evaluations that fill the rest of the budget to the `choices`."""
    allowance = choices.allowance
    assert allowance
    resolved = built.resolved
    evaluations = affordable_evaluations(resolved, allowance, built.workers)
    cost = estimate(built)
    other_seconds = _first_pass_seconds(resolved, allowance.speed) + evaluations.seconds
    affordable_steps = (request.deadline - time.time() - other_seconds) / cost.step_seconds
    length = held_length(min(affordable_steps, most_steps(request, resolved)))

    interval = min(_MOST_CHECKPOINT_SECONDS, max(_LEAST_CHECKPOINT_SECONDS, allowance.seconds / _CHECKPOINTS))
    timed: Table = {"train": length, "monitor": evaluations.monitor, "checkpoint": {"every": f"{round(interval)}s"}}
    if resolved.inputs.init:
        # The step was timed with these blocks, so they must not follow the new length.
        timed["backbone"] = {"trained_blocks": resolved.settings.backbone.trained_blocks}
        timed["monitor"]["select_every"] = length["steps"] // CANDIDATES
    return Choices(merge(choices.settings, timed), allowance, cost)


def expected_seconds(built: BuiltRun, cost: Estimate, steps: int) -> float:
    """Return the time that a run without a budget needs for its steps, any pass before them, and its evaluations."""
    speed = matrix_speed(built.device, built.layout.devices)
    first_pass = _first_pass_seconds(built.resolved, speed)
    return steps * cost.step_seconds + first_pass + evaluation_seconds(built.resolved, speed, built.workers)


def _adapted_settings(request: TrainingRequest, inputs: OpenedInputs, allowance: Allowance | None) -> Table:
    init = inputs.init
    assert init
    training_gflop = allowance.training_gflop if allowance else None
    size = request.given.size or adapting.training_size(init, inputs.survey, training_gflop)
    exported = request.given.size or adapting.exported_size(init, inputs.survey)

    images_seen = None
    if training_gflop:
        images_seen = images_afforded(init, nearest_size(init.architecture, size), training_gflop)
    exported_gflop = _start_gflop(inputs, nearest_size(init.architecture, exported))
    chosen: Table = {
        "views": adapting.choose_augmentation(inputs.survey) | {"size": size},
        "train": {"batch_size": adapting.choose_batch_size(len(inputs.train), images_seen)},
        "monitor": {"guard_images": adapting.guard_images(exported_gflop, allowance.gflop if allowance else None)},
    }
    if request.given.precision is None:
        chosen["runtime"] = {"precision": "auto"}
    if exported != size:
        chosen["backbone"] = {"size": exported}
    return chosen


def _affordable_images(request: TrainingRequest, inputs: OpenedInputs, chosen: Table, allowance: Allowance) -> Table:
    """Return a limit on the training images, if the method needs a pass over them and there is no time for all."""
    method_type = request.method_type
    given = request.given.over_choices(chosen)
    scale = size_run(method_type, inputs, given, allowance).scale
    options = method_type.options_from(given.over(method_type.defaults(scale)).method)

    affordable = scale.images
    if inputs.teachers and (stored := method_type.stored_targets(options)):
        affordable = int(TEACHERS_SHARE * allowance.gflop / teachers_gflop(inputs, stored.size))
    if inputs.init and method_type.partners(options):
        affordable = min(affordable, int(PASS_SHARE * allowance.gflop / _start_gflop(inputs, scale.size)))
    affordable = max(affordable, _LEAST_BATCHES * scale.batch_size)
    if affordable >= scale.images:
        return {}
    return {"train": {"images": affordable}}


def _start_gflop(inputs: OpenedInputs, size: Size) -> float:
    assert inputs.init
    return cost_of(inputs.init.architecture, size, inputs.init.channels).gflop


def _first_pass_seconds(resolved: ResolvedRun, speed: float) -> float:
    """Return the time for making the stored targets and for finding the neighbours."""
    gflop = 0.0
    if resolved.stored_targets:
        gflop += teachers_gflop(resolved.inputs, resolved.stored_targets.size)
    if resolved.partners:
        gflop += _start_gflop(resolved.inputs, resolved.settings.views.size)
    return len(resolved.trained_on) * gflop / speed
