"""The second stage: the settings that are chosen for a new run, from its data and its time budget.

They go beneath the user's own, and are printed and stored with the run. Most are chosen before the run is resolved.
Only the length of a timed run has to wait until the method is built, and one of its steps has been timed.
"""

import time
from dataclasses import dataclass, field

import torch

from tutee.config.settings import Data
from tutee.config.tables import Table, merge, validate
from tutee.features.input_size import nearest_size
from tutee.nets.backbones.adaptor import Size
from tutee.system.devices import configure_cuda
from tutee.training import adapting
from tutee.training.allowance import Allowance, held_length, images_afforded, matrix_speed
from tutee.training.build import BuiltRun
from tutee.training.estimate import Estimate, estimate
from tutee.training.evaluation_cost import CANDIDATES, affordable_evaluations, evaluation_seconds
from tutee.training.inputs import OpenedInputs
from tutee.training.request import TrainingRequest
from tutee.training.resolve import ResolvedRun, automatic_precision
from tutee.training.sizing import can_store_targets, measure_data, size_run
from tutee.training.targets import TEACHERS_SHARE, teachers_gflop

_CHECKPOINTS = 8  # In one time budget.
_LEAST_CHECKPOINT_SECONDS = 20
_MOST_CHECKPOINT_SECONDS = 600
_LEAST_BATCHES = 4  # However few images the teachers can afford.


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
    size = request.given.size or adapting.choose_size(inputs.init, inputs.survey, None)
    return Choices(_adapted_settings(request, inputs, size, images_seen=None))


def plan_within_budget(request: TrainingRequest, inputs: OpenedInputs, device: torch.device, devices: int) -> Choices:
    """Measure the machine, and return the input size, the batch and the images that the time budget affords."""
    runtime = request.given.runtime
    configure_cuda(device, automatic_precision(request.given) or runtime.precision, runtime.deterministic)
    allowance = Allowance.measure(request.deadline, device, devices)

    chosen: Table = {}
    if request.adapting and inputs.init:
        size = request.given.size or _affordable_size(request, inputs, allowance, device)
        images_seen = images_afforded(
            inputs.init, nearest_size(inputs.init.architecture, size), allowance.training_gflop
        )
        chosen = _adapted_settings(request, inputs, size, images_seen)
    if inputs.teachers and can_store_targets(request.method_type):
        chosen = merge(chosen, _affordable_targets(request, inputs, chosen, allowance))
    return Choices(chosen, allowance)


def plan_length(request: TrainingRequest, built: BuiltRun, choices: Choices) -> Choices:
    """Time a step, and add the length and the evaluations that fill the rest of the budget to the `choices`."""
    allowance = choices.allowance
    assert allowance
    resolved = built.resolved
    evaluations = affordable_evaluations(resolved, allowance, built.workers)
    cost = estimate(built)
    other_seconds = _teacher_pass_seconds(resolved, allowance.speed) + evaluations.seconds
    length = held_length((request.deadline - time.time() - other_seconds) / cost.step_seconds)

    interval = min(_MOST_CHECKPOINT_SECONDS, max(_LEAST_CHECKPOINT_SECONDS, allowance.seconds / _CHECKPOINTS))
    timed: Table = {"train": length, "monitor": evaluations.monitor, "checkpoint": {"every": f"{round(interval)}s"}}
    if resolved.inputs.init:
        # The step was timed with these blocks, so they must not follow the new length.
        timed["backbone"] = {"trained_blocks": resolved.settings.backbone.trained_blocks}
        timed["monitor"]["select_every"] = length["steps"] // CANDIDATES
    return Choices(merge(choices.settings, timed), allowance, cost)


def expected_seconds(built: BuiltRun, cost: Estimate, steps: int) -> float:
    """Return the time that a run without a budget needs for its steps, the teachers' pass and its evaluations."""
    speed = matrix_speed(built.device, built.layout.devices)
    teacher_pass = _teacher_pass_seconds(built.resolved, speed)
    return steps * cost.step_seconds + teacher_pass + evaluation_seconds(built.resolved, speed, built.workers)


def _adapted_settings(request: TrainingRequest, inputs: OpenedInputs, size: Size, images_seen: float | None) -> Table:
    return {
        "views": adapting.choose_augmentation(inputs.survey) | {"size": size},
        "train": {"batch_size": adapting.choose_batch_size(len(inputs.train), images_seen)},
        "monitor": {"resize_start": request.given.size is None},
    }


def _affordable_size(
    request: TrainingRequest, inputs: OpenedInputs, allowance: Allowance, device: torch.device
) -> Size:
    assert inputs.init
    size = adapting.choose_size(inputs.init, inputs.survey, allowance.training_gflop)
    measured = measure_data(request.method_type, inputs, request.given)
    data = validate(Data, measured | request.given.data, "data")
    return adapting.fair_size_if_better(inputs, data, size, device, allowance.gflop)


def _affordable_targets(request: TrainingRequest, inputs: OpenedInputs, chosen: Table, allowance: Allowance) -> Table:
    """Return a limit on the training images, if the method stores targets and the teachers cannot make them all."""
    method_type = request.method_type
    given = request.given.over_choices(chosen)
    scale = size_run(method_type, inputs, given, allowance).scale
    options = given.over(method_type.defaults(scale)).method
    stored = method_type.stored_targets(method_type.options_from(options))
    if stored is None:
        return {}

    affordable = int(TEACHERS_SHARE * allowance.gflop / teachers_gflop(inputs, stored.size))
    affordable = max(affordable, _LEAST_BATCHES * scale.batch_size)
    if affordable >= scale.images:
        return {}
    return {"train": {"images": affordable}}


def _teacher_pass_seconds(resolved: ResolvedRun, speed: float) -> float:
    stored = resolved.stored_targets
    if stored is None:
        return 0.0
    return len(resolved.trained_on) * teachers_gflop(resolved.inputs, stored.size) / speed
