"""`tutee pretrain` and `tutee adapt` from start to finish: check, say the plan, start or resume, train, and report."""

import contextlib
import os
import sys
import uuid
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from tutee.config.tables import Table
from tutee.config.timeline import Length
from tutee.data.order import order_concerns
from tutee.data.sources.manifest import manifest_bytes
from tutee.model_io.kept_copy import is_whole_copy, keep_copy
from tutee.model_io.locate import open_pretrained
from tutee.model_io.timm_folder import loading_snippet
from tutee.parallel.choose import make_plan
from tutee.parallel.launch import launch
from tutee.parallel.precision import LossScale
from tutee.parallel.world import World, joined
from tutee.request import Request
from tutee.runs import checkpoints
from tutee.runs.folder import RunFolder
from tutee.runs.loggers import JsonLines, Logger, PictureFiles, TensorBoard, WeightsAndBiases, read_metrics
from tutee.runs.messages import result_lines
from tutee.runs.summary import Summary
from tutee.runs.terminal import Terminal
from tutee.system.allocator import keeping_freed_memory
from tutee.system.devices import inference_precision, inferring_in
from tutee.system.errors import Collapsed, InputError, LaterFormat, Stopped, TrainingError, require, some
from tutee.system.files import wait_until_visible
from tutee.training.budget import Budget
from tutee.training.build import BuiltRun, build_run, step_inputs
from tutee.training.estimate import Estimate, estimate
from tutee.training.evaluator import Evaluator
from tutee.training.finished import grows, is_complete
from tutee.training.inputs import open_inputs
from tutee.training.memory import explaining_exhaustion
from tutee.training.optimizers import rate_concerns
from tutee.training.planning import beneath, expected_seconds, plan_time, untimed_choices
from tutee.training.reporter import Reporter
from tutee.training.resolve import ResolvedRun, resolve
from tutee.training.resume import has_more_time, resolve_resumed, resume_point
from tutee.training.step import TrainStep
from tutee.training.teacher_pass import stored_targets
from tutee.training.trainer import Trainer


def pretrain(
    request: Request,
    out: Path | None,
    quiet: bool = False,
    dry_run: bool = False,
    loggers: Sequence[Logger] = (),
    inner: bool = False,
) -> dict[str, Any]:
    """Train in `out`, and return the summary; for a dry run, the resolved settings.

    An `inner` run is part of another command, which describes the data and the result itself.
    """
    terminal = Terminal(quiet, stderr=inner)
    run = RunFolder(out or os.devnull)  # A dry run needs no folder.
    if out:
        run.check_ours(request.overwrite)
    _ = request.method_type  # An unknown name is refused before a large folder is indexed.
    with terminal.waiting("Opening the images and the models"):
        was_started, resumed = run.started, _resumed(request, run)
        resuming, chosen = resumed is not None, dict[str, Any]()
        if resumed:
            resolved, changes = resumed
        else:
            chosen = untimed_choices(request, inputs := open_inputs(request))
            resolved, changes = resolve(request, inputs, beneath(chosen, request)), []
    inputs = resolved.inputs
    request.began += inputs.fetch_seconds
    summary = run.read_summary() if resuming else None
    complete = summary and is_complete(request, resolved, run, summary)
    for notice in run.notices:
        terminal.warn(notice)
    run.notices = []
    if summary and complete:
        terminal.say(f"{run.path} has already finished its {summary.steps:,} steps.", "bold")
        terminal.say("To train on, give a larger total of --steps or --time.")
        if not inner:
            _say_result(run, summary, terminal)
        return resolved.settings.table() if dry_run else summary.model_dump(mode="json")

    if resuming:
        _check_results(request, run, summary)
    if resolved.settings.monitor.wandb:
        require("--wandb", "wandb")
    with terminal.waiting("Building the networks"):
        built = build_run(resolved, in_parts=True)
    if built.needs_launch and not dry_run:
        devices = built.layout.devices
        del built, resolved, resumed, inputs  # Each rank builds its own.
        return launch(devices, pretrain, request, out, quiet, False, loggers, inner)

    with joined(built.device) as world, contextlib.ExitStack() as held:
        held.enter_context(inferring_in(inference_precision.get(), built.resolved.settings.runtime.fast))
        if resolved.settings.monitor.select and inputs.init and (inputs.train.classes or len(inputs.train.masked())):
            with terminal.waiting("Looking for twins"):  # Before the time is planned, as choosing weights needs them.
                inputs.train.groups()
        budget, cost = request.asked("train.time"), None
        if budget and not resuming:
            with terminal.waiting("Measuring the speed"), keeping_freed_memory(built.device):
                built, chosen, cost = _within(budget, request, built, world)
        evaluator = Evaluator(built.resolved, built.method, built.workers, terminal)
        for notice in () if inner else (*inputs.notices, *evaluator.notices):
            terminal.say(notice)
        concerns = inputs.survey.concerns()
        concerns += order_concerns(inputs.train, built.resolved.settings.data.shuffle)
        concerns += [*rate_concerns(built.resolved.settings.optimizer), *built.method.concerns()]
        if idle := sorted(built.resolved.copied & built.method.ignored_settings()):
            concerns.append(f"{built.method.name} with these settings does not use {some(idle)}.")
        for warning in concerns:
            terminal.warn(warning)
        terminal.fields(built.describe(budget))
        if summary and summary.status == "finished" and has_more_time(request, summary):
            terminal.say(
                "The run keeps its input size, blocks and images. A new one would choose them for the longer time."
            )
        if dry_run:
            if not quiet:
                _say_estimate(built, cost, budget, summary.steps if summary else 0, terminal)
            return built.resolved.settings.table()

        _claim(run, world, held, (was_started, run.path.name, len(inputs.train), built.resolved.timeline.steps))
        evaluator.spread_over(world)
        with terminal.waiting("Preparing the run"), keeping_freed_memory(built.device):
            if not resuming:
                world.on_first(lambda: _begin_folder(request, chosen, built.resolved, run))
            elif summary and summary.status == "finished" and grows(request, built.resolved, summary):
                world.on_first(lambda: _keep_result(run, terminal))
            reporter = _start(request, built, run, evaluator, changes)
        reporter.warnings = [*concerns, *inputs.notices, *evaluator.notices]
        _train(built, reporter, Budget(request.began, reporter.progress), loggers)
        summary = world.on_first(run.read_summary)
    assert summary
    if world.first and not inner:
        terminal.say(f"Finished {summary.steps:,} steps in {timedelta(seconds=round(summary.train_seconds))}.", "bold")
        _say_result(run, summary, terminal)
    return summary.model_dump(mode="json")


def _resumed(request: Request, run: RunFolder) -> tuple[ResolvedRun, list[str]] | None:
    """The run that is there, and what has changed. With --overwrite, None for one that this command cannot continue."""
    if not run.started:
        return None
    try:
        return resolve_resumed(request, open_inputs(request, run), run)
    except InputError as error:
        if isinstance(error, LaterFormat) or not request.overwrite:
            raise
        return None


def _has_backbone(run: RunFolder) -> bool:
    with contextlib.suppress(InputError):
        return bool(open_pretrained(run.backbone))
    return False


def _check_results(request: Request, run: RunFolder, summary: Summary | None) -> None:
    """They are about to be written again. A backbone that no longer loads is damaged, and not the user's work."""
    has_results = run.backbone.is_dir() or (summary and summary.status == "finished")
    if has_results and not checkpoints.any_saved(run.checkpoints):
        raise InputError(f"{run.path} has no checkpoint to go on from; use `tutee eval`, or a new --out with --init")
    run.report_output(request.overwrite).check()
    if (output := run.backbone_output(request.overwrite)).recorded() and _has_backbone(run):
        output.check()


def _keep_result(run: RunFolder, terminal: Terminal) -> None:
    if (summary := run.read_summary()) and _has_backbone(run):
        terminal.say(f"The result after {summary.steps:,} steps is kept in {run.keep_result(summary.steps)}.")


def _within(budget: float, request: Request, built: BuiltRun, world: World) -> tuple[BuiltRun, Table, Estimate]:
    """The run that fits the budget. The first rank measures and chooses for all."""
    chosen, gflop, cost = world.on_first(lambda: plan_time(request, built, request.began + budget))
    return (
        build_run(resolve(request, built.resolved.inputs, beneath(chosen, request), gflop), in_parts=True),
        chosen,
        cost,
    )


def _say_estimate(built: BuiltRun, cost: Estimate | None, budget: float | None, done: int, terminal: Terminal) -> None:
    with terminal.waiting("Trying a step"):
        cost, resolved = cost or estimate(built), built.resolved
        steps = max(0, (Length.of(resolved.settings, resolved.timeline).end or 0) - done)
        seconds = budget or expected_seconds(built, cost, steps)
    terminal.fields(
        {
            "Estimate": f"about {timedelta(seconds=round(seconds))}, at {cost.step_seconds:.2g} s a step; "
            f"{cost.memory_bytes / 2**30:.2g} GB of memory for the training's tensors on each device"
        }
    )


def _claim(run: RunFolder, world: World, held: contextlib.ExitStack, seen: tuple[bool, str, int, int]) -> None:
    """Lock the run, once all ranks are known to see the same (started, name, images, steps)."""
    if len(set(world.gather(seen))) > 1:
        raise InputError(
            "the ranks see different runs, data or settings; every machine needs the same command and files. "
            "For a separate run in each task of srun, give --devices 1"
        )

    def lock() -> None:
        held.enter_context(run.locked())
        if run.started != seen[0]:
            raise InputError(f"another process has just started a run in {run.path}")

    world.on_first(lock)


def _begin_folder(request: Request, chosen: Table, resolved: ResolvedRun, run: RunFolder) -> None:
    inputs = resolved.inputs
    origin = {"request": request.given, "chosen": chosen, "checksums": inputs.checksums()}
    origin["revisions"] = inputs.revisions()
    if request.overwrite and run.marker.is_file():
        run.discard()
    assert inputs.split
    run.start(origin, resolved.settings, manifest_bytes(inputs.train), inputs.split.stored())


def _start(request: Request, built: BuiltRun, run: RunFolder, evaluator: Evaluator, changes: list[str]) -> Reporter:
    """Make what the run needs of other models, place the networks, and restore the checkpoint if there is one."""
    resolved, world, terminal = built.resolved, evaluator.world, evaluator.terminal

    def keep_models() -> None:
        for folder, model in ((run.init_copy, resolved.inputs.init), (run.teacher_copy, resolved.online_teacher)):
            if model and not is_whole_copy(folder):
                keep_copy(folder, model)

    world.on_first(keep_models)
    if resolved.stored_targets:
        resolved.targets = stored_targets(resolved, run, world, built.workers, terminal)
    train_step = TrainStep(make_plan(built.method, world, built.layout))
    path, progress = world.on_first(lambda: resume_point(request, run, train_step.length, terminal.warn))
    train_step.length.end = progress.end or (None if progress.budget else train_step.length.end)
    reporter = Reporter(run, train_step, evaluator, progress, terminal)
    reporter.measure_baselines()
    if path:
        wait_until_visible(path)
        train_step.load_state(checkpoints.open_tensors(path))
        if train_step.loss_scale and progress.loss_scale:
            train_step.loss_scale = LossScale(**progress.loss_scale)
        terminal.say(f"Resuming from step {progress.step:,}.")
        for change in changes:
            progress.notices.append(f"At step {progress.step}, {change}.")
            terminal.say(progress.notices[-1])
    reporter.overwrite = request.overwrite
    reporter.write_settings()
    return reporter


def _train(built: BuiltRun, reporter: Reporter, budget: Budget, loggers: Sequence[Logger]) -> None:
    run, progress, train_step = reporter.run, reporter.progress, reporter.train_step
    steps = range(progress.step, train_step.length.end or sys.maxsize)
    if train_step.plan.world.first:
        files = (
            JsonLines(run.metrics, steps.start),
            TensorBoard(run.tensorboard, steps.start),
            PictureFiles(run.pictures),
        )
        reporter.loggers = [*files, reporter.terminal, *loggers]

    def join_wandb() -> None:
        progress.wandb_id = progress.wandb_id or uuid.uuid4().hex[:12]
        reporter.loggers = [*reporter.loggers, WeightsAndBiases(run.path, train_step.settings, progress.wandb_id)]

    if train_step.settings.monitor.wandb:
        train_step.plan.world.on_first(join_wandb)
    reporter.summarise("running")
    reporter.terminal.begin(steps.start, reporter.planned_steps)
    try:
        with (
            keeping_freed_memory(built.device),
            explaining_exhaustion(train_step.settings, built.layout.replicas),
            reporter.terminal.training(),
        ):
            batches = step_inputs(built.resolved, train_step.plan, steps, built.workers)
            Trainer(train_step, reporter, progress, budget).train(batches)
        if not steps:  # Killed between the last checkpoint and the summary.
            reporter.loss = {row["step"]: row.get("loss") for row in read_metrics(run.metrics)}.get(progress.step)
            reporter.evaluate()
        reporter.summarise("finished")
    except BaseException as error:
        for logger in reporter.loggers:
            logger.failed()
        with contextlib.suppress(OSError):
            interrupted = isinstance(error, Stopped | KeyboardInterrupt)
            reporter.summarise(
                "interrupted" if interrupted else "collapsed" if isinstance(error, Collapsed) else "failed"
            )
        if isinstance(error, TrainingError):
            reporter.report()
        if isinstance(error, Stopped | Collapsed):  # Decided together. The launcher ends all ranks when one exits.
            train_step.plan.world.gather(None)
        raise
    else:
        reporter.report()
    finally:
        for logger in reporter.loggers:
            logger.close()


def _say_result(run: RunFolder, summary: Summary, terminal: Terminal) -> None:
    for line in result_lines(summary, run.read_assessment(summary), run.path):
        terminal.say(line)
    if run.report.is_file():
        terminal.say(f"Open {run.report} for the curves and pictures.")
    terminal.say(f"The backbone is in {run.backbone}. To use it:\n")
    terminal.say(loading_snippet(run.backbone, open_pretrained(run.backbone).preprocessing), "cyan")
