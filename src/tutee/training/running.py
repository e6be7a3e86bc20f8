"""The last stage: claiming the run's folder, placing the networks, restoring any checkpoint, and training."""

import contextlib
import sys
from pathlib import Path

from tutee.config.tables import Table
from tutee.data.sources.manifest import manifest_bytes
from tutee.model_io.kept_copy import is_whole_copy, keep_copy
from tutee.parallel.choose import make_plan
from tutee.parallel.precision import LossScale
from tutee.parallel.world import World
from tutee.runs import checkpoints
from tutee.runs.folder import Origin, RunFolder
from tutee.runs.summary import Summary
from tutee.system import terminal
from tutee.system.errors import InputError
from tutee.system.files import wait_until_visible
from tutee.training.budget import Budget
from tutee.training.build import BuiltRun, step_inputs
from tutee.training.evaluator import Evaluator
from tutee.training.finished import grows, keep_earlier_result
from tutee.training.monitors.base import LiveRun, Monitor
from tutee.training.monitors.evaluation import EvaluationMonitor
from tutee.training.monitors.health import HealthMonitor
from tutee.training.monitors.logs import LogMonitor
from tutee.training.monitors.profile import ProfileMonitor
from tutee.training.monitors.progress import ProgressMonitor
from tutee.training.monitors.report import ReportMonitor
from tutee.training.monitors.summary import SummaryMonitor
from tutee.training.monitors.unreadable import UnreadableMonitor
from tutee.training.opening import OpenedRun
from tutee.training.partners import stored_neighbours
from tutee.training.planning import most_steps
from tutee.training.request import TrainingRequest
from tutee.training.resolve import ResolvedRun
from tutee.training.resume import starting_point
from tutee.training.step import TrainStep
from tutee.training.teacher_pass import stored_targets
from tutee.training.trainer import Trainer


def run_training(
    request: TrainingRequest, opened: OpenedRun, built: BuiltRun, chosen: Table, evaluator: Evaluator, world: World
) -> Summary:
    """Train to the end, and return the summary. `chosen` are the settings that were planned for a new run."""
    with contextlib.ExitStack() as held:
        _claim_folder(opened, built.resolved, world, held)
        with terminal.waiting("Preparing the run"):
            world.on_first(lambda: _prepare_folder(request, opened, built.resolved, chosen))
            if built.resolved.stored_targets:
                built.resolved.targets = stored_targets(built.resolved, opened.folder, world, built.workers)
            if built.resolved.partners:
                built.resolved.neighbours = stored_neighbours(built.resolved, opened.folder, world, built.workers)
            run, checkpoint = _place(request, opened.folder, built, world)
            monitors = _monitors(request, opened, run, evaluator)
            for monitor in monitors:
                monitor.prepare()
            if checkpoint:
                _restore(run, checkpoint, opened)
            run.write_settings()

        steps = range(run.progress.step, run.train_step.length.end or sys.maxsize)
        Trainer(run, monitors).train(step_inputs(built.resolved, run.train_step.plan, steps, built.workers))
        summary = world.on_first(opened.folder.read_summary)
    assert summary
    return summary


def _monitors(request: TrainingRequest, opened: OpenedRun, run: LiveRun, evaluator: Evaluator) -> list[Monitor]:
    """Return the run's monitors, in the order in which they hear of each event."""
    logs = LogMonitor(run, request.loggers)
    unreadable = UnreadableMonitor(run)
    evaluation = EvaluationMonitor(run, evaluator, logs, unreadable)
    return [
        unreadable,
        logs,
        ProfileMonitor(run),
        evaluation,
        HealthMonitor(run, evaluation.feature_health),
        SummaryMonitor(run, evaluation, opened.remarks.texts),
        ProgressMonitor(run),
        ReportMonitor(run, evaluation, request.overwrite),
    ]


def _claim_folder(opened: OpenedRun, resolved: ResolvedRun, world: World, held: contextlib.ExitStack) -> None:
    """Lock the folder until `held` is closed, once all ranks are known to mean the same run."""
    folder = opened.folder
    own_view = (opened.was_started, folder.path.name, len(resolved.inputs.train), resolved.timeline.steps)
    if len(set(world.gather(own_view))) > 1:
        raise InputError(
            "the ranks see different runs, data or settings; every machine needs the same command and files. "
            "For a separate run in each task of srun, give --devices 1"
        )

    def lock() -> None:
        held.enter_context(folder.locked())
        if folder.started != opened.was_started:
            raise InputError(f"another process has just started a run in {folder.path}")

    world.on_first(lock)


def _prepare_folder(request: TrainingRequest, opened: OpenedRun, resolved: ResolvedRun, chosen: Table) -> None:
    folder = opened.folder
    if opened.resumed is None:
        _begin_folder(request, folder, resolved, chosen)
    elif grows(request.given, opened.resumed):
        keep_earlier_result(folder)

    for copy, model in ((folder.init_copy, resolved.inputs.init), (folder.teacher_copy, resolved.online_teacher)):
        if model and not is_whole_copy(copy):
            keep_copy(copy, model)


def _begin_folder(request: TrainingRequest, folder: RunFolder, resolved: ResolvedRun, chosen: Table) -> None:
    inputs = resolved.inputs
    assert inputs.split
    origin = Origin(
        request=request.given.table, chosen=chosen, checksums=inputs.checksums(), revisions=inputs.revisions()
    )
    if request.overwrite and folder.marker.is_file():
        folder.discard()
    folder.start(origin, resolved.settings, manifest_bytes(inputs.train), inputs.split.stored())


def _place(request: TrainingRequest, folder: RunFolder, built: BuiltRun, world: World) -> tuple[LiveRun, Path | None]:
    """Put the starting weights on their devices. Return the run, and the checkpoint that it is to go on from."""
    train_step = TrainStep(make_plan(built.method, world, built.layout))
    length = train_step.length
    checkpoint, progress = world.on_first(lambda: starting_point(request.given, folder, length))
    if progress.end:
        length.end = progress.end
    elif progress.budget:
        length.end = None  # The clock decides.

    budget = Budget(progress, request.began, request.reserved_seconds, most_steps(request, built.resolved))
    planned_steps = length.end or built.resolved.timeline.steps
    return LiveRun(built.resolved, folder, train_step, progress, budget, planned_steps), checkpoint


def _restore(run: LiveRun, checkpoint: Path, opened: OpenedRun) -> None:
    progress = run.progress
    wait_until_visible(checkpoint)
    run.train_step.load_state(checkpoints.open_tensors(checkpoint))
    if run.train_step.loss_scale and progress.loss_scale:
        run.train_step.loss_scale = LossScale(**progress.loss_scale)

    terminal.say(f"Resuming from step {progress.step:,}.")
    if opened.resumed:
        for change in opened.resumed.runtime_changes:
            notice = f"At step {progress.step}, {change}."
            progress.notices.append(notice)
            terminal.say(notice)
