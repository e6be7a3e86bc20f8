"""A pretraining command from start to finish: check, say the plan, start or resume, train, and report."""

import contextlib
import os
import uuid
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from tutee.data.manifest import manifest_bytes
from tutee.data.preprocess import Preprocessing
from tutee.engine import checkpoints
from tutee.engine.checkpoints import Progress
from tutee.engine.launch import launch
from tutee.engine.learner import Learner
from tutee.engine.memory import explaining_exhaustion, keeping_freed_memory
from tutee.engine.monitor import Monitor
from tutee.engine.observer import Observer
from tutee.engine.plans.choose import make_plan
from tutee.engine.precision import LossScale
from tutee.engine.prepare import Prepared, prepare, step_inputs
from tutee.engine.resume import resumed_setup
from tutee.engine.setup import Job, Setup, method_type_of, open_sources, resolve
from tutee.engine.trainer import Trainer
from tutee.engine.world import World, joined
from tutee.errors import Collapsed, InputError, Stopped, TrainingError, require
from tutee.outputs.loggers import JsonLines, Logger, PictureFiles, TensorBoard, WeightsAndBiases, read_metrics
from tutee.outputs.messages import result_lines
from tutee.outputs.run_folder import RunFolder
from tutee.outputs.terminal import Terminal
from tutee.outputs.timm_folder import loading_snippet


def pretrain(
    job: Job, out: Path | None, quiet: bool = False, dry_run: bool = False, loggers: Sequence[Logger] = ()
) -> dict[str, Any]:
    """Train in `out`, and return the summary; for a dry run, the resolved settings."""
    terminal = Terminal(quiet)
    run = RunFolder(out or os.devnull)  # A dry run needs no folder.
    if out:
        run.check_ours()
    method_type_of(job)  # Said before a large folder is indexed.
    sources = open_sources(job)
    setup, changes = resumed_setup(job, sources, run) if run.started else (resolve(job, sources), None)
    if run.read_summary().get("status") == "finished" and run.backbone.is_dir():
        terminal.say(f"{run.path} has already finished its {setup.timeline.steps:,} steps.", "bold")
        _say_result(run, setup, terminal)
        return setup.settings.table() if dry_run else run.read_summary()

    if setup.settings.monitor.wandb:
        require("--wandb", "wandb")
    prepared = prepare(setup)
    monitor = Monitor(setup, prepared.workers)
    if prepared.needs_launch and not dry_run:
        devices = prepared.layout.devices
        del prepared, monitor, setup, sources  # Each rank builds its own.
        return launch(devices, pretrain, job, out, quiet, False, loggers)
    for notice in (*sources.notices, *monitor.notices):
        terminal.say(notice)
    for warning in (concerns := sources.survey.concerns(sources.train, sources.val)):
        terminal.warn(warning)
    terminal.fields(prepared.describe())
    if dry_run:
        return setup.settings.table()

    with joined(prepared.device) as world, contextlib.ExitStack() as held:
        _claim(run, world, held, (changes is not None, len(sources.train), setup.timeline.steps))
        monitor.spread_over(world)
        observer = _start(job, prepared, run, monitor, terminal, changes)
        observer.warnings = [*concerns, *sources.notices, *monitor.notices]
        _train(prepared, observer, loggers)
        summary = world.on_first(run.read_summary)
    if world.first:
        terminal.say(
            f"Finished {summary['steps']:,} steps in {timedelta(seconds=round(summary['train_seconds']))}.", "bold"
        )
        _say_result(run, setup, terminal)
    return summary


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
    job: Job, prepared: Prepared, run: RunFolder, monitor: Monitor, terminal: Terminal, changes: list[str] | None
) -> Observer:
    """Place the networks, then restore the newest checkpoint or begin the run's folder."""
    setup, world = prepared.setup, monitor.world
    learner = Learner(make_plan(prepared.method, world, prepared.layout))
    path, progress = world.on_first(lambda: checkpoints.newest(run.checkpoints, terminal.warn)) or (None, Progress())
    observer = Observer(run, learner, monitor, progress, terminal)
    observer.measure_baselines()
    if path:
        learner.load_state(checkpoints.load_tensors(path))
        if learner.loss_scale and progress.loss_scale:
            learner.loss_scale = LossScale(**progress.loss_scale)
        terminal.say(f"Resuming from step {progress.step:,}.")
        for change in changes or ():
            progress.notices.append(f"At step {progress.step}, {change}.")
            terminal.say(progress.notices[-1])
    if changes is None:
        world.on_first(
            lambda: run.start(
                job.request, setup.sources.checksums(), setup.settings, manifest_bytes(setup.sources.train)
            )
        )
    else:
        world.on_first(lambda: run.write_settings(setup.settings))
    return observer


def _train(prepared: Prepared, observer: Observer, loggers: Sequence[Logger]) -> None:
    run, progress, learner = observer.run, observer.progress, observer.learner
    steps = range(progress.step, prepared.setup.timeline.steps)
    if learner.plan.world.first:
        files = (
            JsonLines(run.metrics, steps.start),
            TensorBoard(run.tensorboard, steps.start),
            PictureFiles(run.pictures),
        )
        observer.loggers = [*files, observer.terminal, *loggers]

    def join_wandb() -> None:
        progress.wandb_id = progress.wandb_id or uuid.uuid4().hex[:12]
        observer.loggers = [*observer.loggers, WeightsAndBiases(run.path, learner.settings, progress.wandb_id)]

    if learner.settings.monitor.wandb:
        learner.plan.world.on_first(join_wandb)
    observer.summarise("running")
    observer.terminal.begin(steps.start, steps.stop)
    try:
        with keeping_freed_memory(prepared.device), explaining_exhaustion(learner.settings, prepared.layout.replicas):
            Trainer(learner, observer, progress).train(
                step_inputs(prepared.setup, learner.plan, steps, prepared.workers)
            )
        if not steps:  # Killed between the last checkpoint and the summary.
            observer.loss = (read_metrics(run.metrics) or [{}])[-1].get("loss")
            observer.evaluate()
        observer.summarise("finished")
    except BaseException as error:
        with contextlib.suppress(OSError):
            interrupted = isinstance(error, Stopped | KeyboardInterrupt)
            observer.summarise(
                "interrupted" if interrupted else "collapsed" if isinstance(error, Collapsed) else "failed"
            )
        if isinstance(error, TrainingError):
            observer.report()
        if isinstance(error, Stopped | Collapsed):  # Decided together. The launcher ends all ranks when one exits.
            learner.plan.world.gather(None)
        raise
    else:
        observer.report()
    finally:
        for logger in observer.loggers:
            logger.close()


def _say_result(run: RunFolder, setup: Setup, terminal: Terminal) -> None:
    for line in result_lines(run.read_summary()):
        terminal.say(line)
    if run.report.is_file():
        terminal.say(f"Open {run.report} for the curves and pictures.")
    terminal.say(f"The backbone is in {run.backbone}. To use it:\n")
    terminal.say(loading_snippet(run.backbone, Preprocessing.of(setup.settings)), "cyan")
