"""A pretraining command from start to finish: check, say the plan, start or resume, train, and report."""

import contextlib
import os
from collections import Counter
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from tutee.data.feed import Feed
from tutee.data.manifest import manifest_bytes
from tutee.data.pixels import PixelFormat
from tutee.data.preprocess import Preprocessing
from tutee.data.views import ViewMaker, input_path
from tutee.engine import checkpoints
from tutee.engine.allocator import keep_freed_memory
from tutee.engine.assemble import build_method, rehearse
from tutee.engine.checkpoints import Progress
from tutee.engine.learner import Learner
from tutee.engine.monitor import Monitor
from tutee.engine.observer import Observer
from tutee.engine.plans.local import Plan
from tutee.engine.precision import LossScale, choose_device
from tutee.engine.resume import resumed_setup
from tutee.engine.setup import Job, Setup, method_type_of, open_sources, resolve
from tutee.engine.trainer import Trainer
from tutee.errors import InputError, Stopped
from tutee.methods.base import Method
from tutee.outputs.loggers import JsonLines, PictureFiles, TensorBoard
from tutee.outputs.messages import recipe_lines, result_lines
from tutee.outputs.run_folder import RunFolder
from tutee.outputs.terminal import Terminal
from tutee.outputs.timm_folder import loading_snippet


def default_workers(device: torch.device) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(8, cores // 4) if device.type == "cpu" else min(16, cores - 1)


def make_feed(setup: Setup, plan: Plan) -> Feed:
    settings = setup.settings
    maker = ViewMaker(
        setup.sources.train,
        plan.method.views(),
        settings.views,
        PixelFormat.of(settings.data),
        settings.train.seed,
        input_path(settings, plan.device),
    )
    return Feed(maker, settings.train.batch_size, plan.positions)


def _plan_lines(setup: Setup, method: Method[Any], device: torch.device, workers: int) -> dict[str, str]:
    settings, sources, runtime = setup.settings, setup.sources, setup.settings.runtime
    height, width = sources.survey.typical_size
    weights = sum(w.numel() for name, w in method.student.weights().items() if name.startswith("backbone."))
    views = Counter(group.size(settings.views) for group in method.views() for _ in group.roles)
    switches = [
        word
        for word, on in (
            ("compiled", runtime.compile),
            ("recomputing", runtime.recompute),
            ("plain paths", not runtime.fast),
        )
        if on
    ]
    return {
        "Data": f"{len(sources.train):,} images of about {height}x{width}, "
        f"{settings.data.channels} x {settings.data.dtype}"
        + (f"; {len(sources.val):,} held out" if sources.val else ""),
        "Backbone": f"{settings.backbone.name}, {weights / 1e6:.1f}M parameters"
        + (f", from {settings.backbone.init}" if sources.init else ""),
        **recipe_lines(settings, setup.timeline, views, bool(method.teacher and method.teacher.weights())),
        "Runs on": ", ".join(
            [
                str(device),
                runtime.precision,
                f"micro-batches of {settings.micro_batch_size}",
                f"{workers} workers",
                *switches,
            ]
        ),
    }


def _say_result(run: RunFolder, setup: Setup, terminal: Terminal) -> None:
    for line in result_lines(run.read_summary()):
        terminal.say(line)
    terminal.say(f"The backbone is in {run.backbone}. To use it:\n")
    terminal.say(loading_snippet(run.backbone, Preprocessing.of(setup.settings)), "cyan")


def pretrain(job: Job, out: Path | None, terminal: Terminal, *, dry_run: bool = False) -> dict[str, Any]:
    """Train in `out`, and return the summary; for a dry run, the resolved settings."""
    run = RunFolder(out or os.devnull)  # A dry run needs no folder.
    if out:
        run.check_ours()
    method_type_of(job)  # Said before a large folder is indexed.
    sources = open_sources(job)
    resuming = run.started
    setup, changes = resumed_setup(job, sources, run) if resuming else (resolve(job, sources), [])
    settings = setup.settings
    if run.read_summary().get("status") == "finished" and run.backbone.is_dir():
        terminal.say(f"{run.path} has already finished its {setup.timeline.steps:,} steps.", "bold")
        _say_result(run, setup, terminal)
        return settings.table() if dry_run else run.read_summary()

    device = choose_device(settings.runtime.device, settings.runtime.precision)
    workers = default_workers(device) if settings.runtime.workers is None else settings.runtime.workers
    method = build_method(setup)
    rehearse(method)
    monitor = Monitor(setup, device, workers)
    for notice in (*sources.notices, *monitor.notices):
        terminal.say(notice)
    for warning in sources.survey.warnings:
        terminal.warn(warning)
    terminal.fields(_plan_lines(setup, method, device, workers))
    if dry_run:
        return settings.table()

    with run.locked():
        if run.started != resuming:  # Another process began here while this one was preparing.
            raise InputError(f"another process has just started a run in {run.path}")
        learner = Learner(Plan(method, settings, device))
        path, progress = checkpoints.newest(run.checkpoints, terminal.warn) or (None, Progress())
        frozen = sources.teacher.checksum() if sources.teacher else None
        if path and progress.teacher_crc32 != frozen:
            raise InputError(f"the teacher {settings.teacher.model} has other weights than when {run.path} began")
        progress.teacher_crc32 = frozen
        observer = Observer(run, learner, monitor, progress, terminal)
        observer.measure_baselines()
        if path:
            _restore(learner, path, progress, changes, terminal)
        if resuming:
            run.write_settings(settings)
        else:
            run.start(job.request, settings, manifest_bytes(sources.train))
        _train(setup, learner, observer, workers)
    terminal.say(f"Finished {progress.step:,} steps in {timedelta(seconds=round(progress.seconds))}.", "bold")
    _say_result(run, setup, terminal)
    return run.read_summary()


def _restore(learner: Learner, path: Path, progress: Progress, changes: list[str], terminal: Terminal) -> None:
    learner.load_state(checkpoints.load_tensors(path))
    if learner.loss_scale and progress.loss_scale:
        learner.loss_scale = LossScale(**progress.loss_scale)
    terminal.say(f"Resuming from step {progress.step:,}.")
    for change in changes:
        progress.notices.append(f"At step {progress.step}, {change}.")
        terminal.say(progress.notices[-1])


def _train(setup: Setup, learner: Learner, observer: Observer, workers: int) -> None:
    run, progress, terminal = observer.run, observer.progress, observer.terminal
    steps = range(progress.step, setup.timeline.steps)
    keep_freed_memory()
    observer.loggers = [
        JsonLines(run.metrics, progress.step),
        TensorBoard(run.tensorboard, progress.step),
        PictureFiles(run.pictures),
        terminal,
    ]
    observer.summarise("running")
    terminal.begin(progress.step, steps.stop)
    try:
        Trainer(learner, observer, progress).train(
            make_feed(setup, learner.plan).batches(steps, workers, learner.plan.device)
        )
        if not steps:  # Killed between the last checkpoint and the summary.
            observer.evaluate()
        observer.summarise("finished")
    except BaseException as error:
        with contextlib.suppress(OSError):
            observer.summarise("interrupted" if isinstance(error, Stopped | KeyboardInterrupt) else "failed")
        raise
    finally:
        for logger in observer.loggers:
            logger.close()
