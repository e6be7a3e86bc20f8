"""A pretraining command from start to finish: check, say the plan, start or resume, train, and report."""

import contextlib
import os
import uuid
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from tutee.data.preprocess import Preprocessing
from tutee.data.sources.manifest import manifest_bytes
from tutee.errors import Collapsed, InputError, Stopped, TrainingError, require
from tutee.model_io.timm_folder import loading_snippet
from tutee.parallel.choose import make_plan
from tutee.parallel.launch import launch
from tutee.parallel.precision import LossScale
from tutee.parallel.world import World, joined
from tutee.request import Request
from tutee.runs import checkpoints
from tutee.runs.checkpoints import Progress
from tutee.runs.folder import RunFolder
from tutee.runs.loggers import JsonLines, Logger, PictureFiles, TensorBoard, WeightsAndBiases, read_metrics
from tutee.runs.messages import result_lines
from tutee.runs.summary import Summary
from tutee.runs.terminal import Terminal
from tutee.training.build import BuiltRun, build_run, step_inputs
from tutee.training.evaluator import Evaluator
from tutee.training.memory import explaining_exhaustion, keeping_freed_memory
from tutee.training.reporter import Reporter
from tutee.training.resolve import ResolvedRun, open_inputs, resolve
from tutee.training.resume import resolve_resumed
from tutee.training.step import TrainStep
from tutee.training.trainer import Trainer


def pretrain(
    request: Request, out: Path | None, quiet: bool = False, dry_run: bool = False, loggers: Sequence[Logger] = ()
) -> dict[str, Any]:
    """Train in `out`, and return the summary; for a dry run, the resolved settings."""
    terminal = Terminal(quiet)
    run = RunFolder(out or os.devnull)  # A dry run needs no folder.
    if out:
        run.check_ours()
    _ = request.method_type  # An unknown name is refused before a large folder is indexed.
    inputs = open_inputs(request)
    resolved, changes = resolve_resumed(request, inputs, run) if run.started else (resolve(request, inputs), None)
    if (summary := run.read_summary()) and summary.status == "finished" and run.backbone.is_dir():
        terminal.say(f"{run.path} has already finished its {resolved.timeline.steps:,} steps.", "bold")
        _say_result(run, summary, resolved, terminal)
        return resolved.settings.table() if dry_run else summary.model_dump()

    if resolved.settings.monitor.wandb:
        require("--wandb", "wandb")
    built = build_run(resolved)
    evaluator = Evaluator(resolved, built.method, built.workers)
    if built.needs_launch and not dry_run:
        devices = built.layout.devices
        del built, evaluator, resolved, inputs  # Each rank builds its own.
        return launch(devices, pretrain, request, out, quiet, False, loggers)
    for notice in (*inputs.notices, *evaluator.notices):
        terminal.say(notice)
    for warning in (concerns := inputs.survey.concerns(inputs.train, inputs.val)):
        terminal.warn(warning)
    terminal.fields(built.describe())
    if dry_run:
        return resolved.settings.table()

    with joined(built.device) as world, contextlib.ExitStack() as held:
        _claim(run, world, held, (changes is not None, len(inputs.train), resolved.timeline.steps))
        evaluator.spread_over(world)
        reporter = _start(request, built, run, evaluator, terminal, changes)
        reporter.warnings = [*concerns, *inputs.notices, *evaluator.notices]
        _train(built, reporter, loggers)
        summary = world.on_first(run.read_summary)
    assert summary
    if world.first:
        terminal.say(f"Finished {summary.steps:,} steps in {timedelta(seconds=round(summary.train_seconds))}.", "bold")
        _say_result(run, summary, resolved, terminal)
    return summary.model_dump()


def _claim(run: RunFolder, world: World, held: contextlib.ExitStack, seen: tuple[bool, int, int]) -> None:
    """Lock the run, once all ranks are known to see the same (resuming, images, steps)."""
    if len(set(world.gather(seen))) > 1:
        raise InputError(
            "the ranks see different runs, data or settings; every machine needs the same command and files"
        )

    def lock() -> None:
        held.enter_context(run.locked())
        if run.started != seen[0]:
            raise InputError(f"another process has just started a run in {run.path}")

    world.on_first(lock)


def _start(
    request: Request,
    built: BuiltRun,
    run: RunFolder,
    evaluator: Evaluator,
    terminal: Terminal,
    changes: list[str] | None,
) -> Reporter:
    """Place the networks, then restore the newest checkpoint or begin the run's folder."""
    resolved, world = built.resolved, evaluator.world
    train_step = TrainStep(make_plan(built.method, world, built.layout))
    path, progress = world.on_first(lambda: checkpoints.newest(run.checkpoints, terminal.warn)) or (None, Progress())
    reporter = Reporter(run, train_step, evaluator, progress, terminal)
    reporter.measure_baselines()
    if path:
        train_step.load_state(checkpoints.load_tensors(path))
        if train_step.loss_scale and progress.loss_scale:
            train_step.loss_scale = LossScale(**progress.loss_scale)
        terminal.say(f"Resuming from step {progress.step:,}.")
        for change in changes or ():
            progress.notices.append(f"At step {progress.step}, {change}.")
            terminal.say(progress.notices[-1])
    if changes is None:
        world.on_first(
            lambda: run.start(
                request.given, resolved.inputs.checksums(), resolved.settings, manifest_bytes(resolved.inputs.train)
            )
        )
    else:
        world.on_first(lambda: run.write_settings(resolved.settings))
    return reporter


def _train(built: BuiltRun, reporter: Reporter, loggers: Sequence[Logger]) -> None:
    run, progress, train_step = reporter.run, reporter.progress, reporter.train_step
    steps = range(progress.step, built.resolved.timeline.steps)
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
    reporter.terminal.begin(steps.start, steps.stop)
    try:
        with keeping_freed_memory(built.device), explaining_exhaustion(train_step.settings, built.layout.replicas):
            Trainer(train_step, reporter, progress).train(
                step_inputs(built.resolved, train_step.plan, steps, built.workers)
            )
        if not steps:  # Killed between the last checkpoint and the summary.
            reporter.loss = (read_metrics(run.metrics) or [{}])[-1].get("loss")
            reporter.evaluate()
        reporter.summarise("finished")
    except BaseException as error:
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


def _say_result(run: RunFolder, summary: Summary, resolved: ResolvedRun, terminal: Terminal) -> None:
    for line in result_lines(summary, run.read_assessment(summary)):
        terminal.say(line)
    if run.report.is_file():
        terminal.say(f"Open {run.report} for the curves and pictures.")
    terminal.say(f"The backbone is in {run.backbone}. To use it:\n")
    terminal.say(loading_snippet(run.backbone, Preprocessing.of(resolved.settings)), "cyan")
