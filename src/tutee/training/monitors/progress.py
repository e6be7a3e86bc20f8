"""What a person sees while a run trains: a live bar in a terminal, and plain lines anywhere else."""

import contextlib
import time
from datetime import timedelta

from rich.progress import BarColumn, Progress, TaskID, TextColumn

from tutee.system import terminal
from tutee.training.monitors.base import FinishedStep, LiveRun, Metrics, Monitor

_SECONDS_BETWEEN_LINES = 10.0


class ProgressMonitor(Monitor):
    """Shows the step, the loss, the speed and the time that is left."""

    def __init__(self, run: LiveRun) -> None:
        self._run = run
        self._showing = contextlib.ExitStack()
        self._bar: Progress | None = None
        self._task = TaskID(0)
        self._last_line = 0.0

    def start(self) -> None:
        columns = (TextColumn("{task.completed}/{task.total}"), BarColumn(None), TextColumn("{task.description}"))
        self._bar = self._showing.enter_context(terminal.live_bar(*columns, refresh_per_second=2))
        if self._bar is not None:
            run = self._run
            self._task = self._bar.add_task("starting", total=run.planned_steps, completed=run.progress.step)
        self._showing.enter_context(terminal.waiting(self._status))

    def _status(self) -> str | None:
        if self._bar is not None:
            return None
        return f"step {self._run.progress.step}/{self._run.planned_steps}"

    def after_step(self, step: FinishedStep) -> None:
        if self._bar is not None:
            self._bar.update(self._task, completed=self._run.progress.step, total=self._run.planned_steps)

    def log(self, row: Metrics, provisional: bool) -> None:
        if provisional:
            return
        step = self._run.progress.step
        steps = self._run.planned_steps
        time_left = timedelta(seconds=round(row["seconds_left"]))
        text = (
            f"loss {row['loss']:.4f}  {row['images_per_s']:,.0f} images/s"
            f"  {row['data_wait']:.0%} waiting for data  {time_left} left"
        )
        if self._bar is not None:
            self._bar.update(self._task, description=text)
        elif step == steps or time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            terminal.say(f"step {step}/{steps}  {text}")
        if "knn" in row and step < steps:
            terminal.say(f"step {step}: kNN {row['knn']:.1%}")

    def close(self, error: BaseException | None) -> None:
        self._showing.close()
