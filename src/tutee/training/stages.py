"""The way from a request to a trained run. Bad input is refused along it, before anything is written.

    open -> plan -> resolve -> build -> announce -> train

A resumed run has its settings already, and so goes from the opening straight to the build.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from tutee import tasks
from tutee.config.settings import Settings
from tutee.model_io.given_networks import GivenNetworks
from tutee.parallel.launch import launch
from tutee.parallel.layout import arrange_ranks
from tutee.parallel.world import World, joined
from tutee.runs.summary import Summary
from tutee.system import terminal
from tutee.system.allocator import keeping_freed_memory
from tutee.system.devices import choose_device, inference_precision, inferring_in
from tutee.system.errors import require
from tutee.training.announcing import announce, announce_estimate
from tutee.training.build import BuiltRun, build_run, with_settings
from tutee.training.evaluator import Evaluator
from tutee.training.finished import check_replaceable, is_complete
from tutee.training.inputs import OpenedInputs
from tutee.training.opening import OpenedRun, open_run
from tutee.training.planning import Choices, plan_length, plan_memory, plan_within_budget, plan_without_clock
from tutee.training.request import TrainingRequest
from tutee.training.resolve import ResolvedRun, resolve, with_length
from tutee.training.running import run_training


@dataclass(frozen=True)
class TrainingResult:
    """What a request came to."""

    settings: Settings
    summary: Summary | None
    """None after a dry run, unless the run was complete."""
    was_complete: bool = False
    """Whether the run had already done all that was asked."""


class _Launch(NamedTuple):
    """A request that has passed its checks, and that so many ranks are to carry out."""

    ranks: int
    request: TrainingRequest


def train(request: TrainingRequest) -> TrainingResult:
    """Start or resume the run, on as many ranks as it asks for."""
    with request.display.showing():
        outcome = _train_here(request)
    if isinstance(outcome, _Launch):  # By now this process has let go of its images and networks.
        return launch(outcome.ranks, _train_as_rank, outcome.request, GivenNetworks())
    return outcome


def _train_as_rank(request: TrainingRequest, networks: GivenNetworks) -> TrainingResult:
    networks.install()
    return train(request)


def _train_here(request: TrainingRequest) -> TrainingResult | _Launch:
    opened = open_run(request)
    # A time budget does not count the fetching of models.
    request = replace(request, began=request.began + opened.inputs.fetch_seconds)

    resumed = opened.resumed
    if resumed and resumed.summary and is_complete(request.given, resumed, opened.folder):
        terminal.say(f"{opened.folder.path} has already finished its {resumed.summary.steps:,} steps.", "bold")
        terminal.say("To train on, give a larger total of --steps or --time.")
        return TrainingResult(resumed.resolved.settings, resumed.summary, was_complete=True)
    if resumed:
        check_replaceable(resumed, opened.folder, request.overwrite)
    if request.given.monitor.wandb:
        require("--wandb", "wandb")

    runtime = resumed.resolved.settings.runtime if resumed else request.given.runtime
    device = choose_device(runtime.device, runtime.precision)
    layout = arrange_ranks(runtime, device)
    if layout.needs_launch and not request.dry_run:
        with opened.remarks.collecting():  # Bad settings are refused here, at less cost than in every rank.
            _build(_resolve(request, opened, plan_without_clock(request, opened.inputs)))
        return _Launch(layout.devices, request)

    with joined(device) as world, inferring_in(inference_precision.get(), runtime.fast):
        return _train_on_rank(request, opened, device, layout.devices, world)


def _train_on_rank(
    request: TrainingRequest, opened: OpenedRun, device: torch.device, devices: int, world: World
) -> TrainingResult:
    with opened.remarks.collecting():
        choices = _plan(request, opened, device, devices, world)
        resolved = _resolve(request, opened, choices)
        built = _build(resolved)
        if _chooses_weights(resolved):
            _find_twins(opened.inputs)
        if _sizes_its_micro_batch(request, opened, built):
            choices = world.on_first(lambda: plan_memory(built, choices))
            built = with_settings(built, with_length(resolved, request, choices.settings))
        if choices.allowance:
            choices = _plan_length(request, built, choices, world)
            built = with_settings(built, with_length(resolved, request, choices.settings))
        evaluator = Evaluator(built.resolved, built.method, built.workers)

    announce(request, opened, built)
    if request.dry_run:
        if not request.display.quiet:
            announce_estimate(request, opened, built, choices.estimate)
        return TrainingResult(built.resolved.settings, summary=None)

    with keeping_freed_memory(device):
        summary = run_training(request, opened, built, choices.settings, evaluator, world)
    return TrainingResult(built.resolved.settings, summary)


def _plan(request: TrainingRequest, opened: OpenedRun, device: torch.device, devices: int, world: World) -> Choices:
    if opened.resumed:
        return Choices()
    if not request.given.time:
        return plan_without_clock(request, opened.inputs)

    if request.adapting:
        _find_twins(opened.inputs)
    with terminal.waiting("Measuring the speed"), keeping_freed_memory(device):
        # The first rank measures and chooses for all.
        return world.on_first(lambda: plan_within_budget(request, opened.inputs, device, devices))


def _resolve(request: TrainingRequest, opened: OpenedRun, choices: Choices) -> ResolvedRun:
    if opened.resumed:
        return opened.resumed.resolved
    with terminal.waiting("Choosing the settings"):
        return resolve(request, opened.inputs, choices.settings, choices.allowance)


def _build(resolved: ResolvedRun) -> BuiltRun:
    with terminal.waiting("Building the networks"):
        return build_run(resolved, in_parts=True)


def _plan_length(request: TrainingRequest, built: BuiltRun, choices: Choices, world: World) -> Choices:
    with terminal.waiting("Measuring the speed"), keeping_freed_memory(built.device):
        return world.on_first(lambda: plan_length(request, built, choices))


def _sizes_its_micro_batch(request: TrainingRequest, opened: OpenedRun, built: BuiltRun) -> bool:
    """A model that is split over ranks may be too large for the trial, which runs on one device."""
    is_open = not opened.resumed and request.given.runtime.micro_batch_size is None
    return is_open and built.device.type == "cuda" and built.layout.plan in ("single", "ddp")


def _chooses_weights(resolved: ResolvedRun) -> bool:
    monitor = resolved.settings.monitor
    has_targets = any(task.judge and task.has_targets(resolved.inputs.train).any() for task in tasks.TASKS)
    return resolved.inputs.init is not None and bool(monitor.guard_images or (monitor.select and has_targets))


def _find_twins(inputs: OpenedInputs) -> None:
    """Choosing among weights needs the groups of twins. They are found before the time that is left is divided."""
    with terminal.waiting("Looking for twins"):
        inputs.train.groups()
