"""What a person sees while a run trains: a live bar in a terminal, plain lines anywhere else."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn

from tutee.errors import printable
from tutee.runs.loggers import Logger, Metrics

_PLAIN_SECONDS = 10.0


class Terminal(Logger):
    """Prints messages and progress, on the first rank only."""

    def __init__(self, quiet: bool = False, stderr: bool = False) -> None:
        quiet = quiet or os.environ.get("RANK", "0") != "0"  # One rank prints.
        self.console = Console(quiet=quiet, stderr=stderr, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._steps = 0
        self._bar: tuple[Progress, TaskID] | None = None
        self._last_line = 0.0

    def say(self, text: str, style: str = "") -> None:
        self.console.print(printable(text), style=style)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}", "yellow")

    def fields(self, rows: dict[str, str]) -> None:
        for name, text in rows.items():
            self.say(f"{name:10}{text}")

    @contextlib.contextmanager
    def counting(self, what: str, total: int) -> Iterator[Callable[[int], None]]:
        """A bar that goes away when the work is done. In a log, a line now and then."""
        live, done, said = self.console.is_terminal or self.console.is_jupyter, 0, time.monotonic()
        with Progress(console=self.console, transient=True) if live else contextlib.nullcontext() as bar:
            task = bar.add_task(what, total=total) if bar else TaskID(0)

            def advance(count: int) -> None:
                nonlocal done, said
                done += count
                if bar:
                    bar.advance(task, count)
                elif time.monotonic() - said >= _PLAIN_SECONDS:
                    said = time.monotonic()
                    self.say(f"{what}: {done:,} of {total:,}")

            yield advance

    def begin(self, step: int, steps: int) -> None:
        self._steps = steps
        if self.console.is_terminal or self.console.is_jupyter:
            columns = TextColumn("{task.completed}/{task.total}"), BarColumn(None), TextColumn("{task.description}")
            bar = Progress(*columns, console=self.console, refresh_per_second=2)
            self._bar = bar, bar.add_task("starting", total=steps, completed=step)
            bar.start()

    def advance(self, step: int) -> None:
        if self._bar:
            self._bar[0].update(self._bar[1], completed=step)

    def metrics(self, row: Metrics) -> None:
        step = int(row["step"])
        left = timedelta(seconds=round(row["seconds_left"]))
        text = f"loss {row['loss']:.4f}  {row['images_per_s']:,.0f} images/s"
        text += f"  {row['data_wait']:.0%} waiting for data  {left} left"
        if self._bar:
            self._bar[0].update(self._bar[1], description=text)
        elif time.monotonic() - self._last_line >= _PLAIN_SECONDS or step == self._steps:
            self._last_line = time.monotonic()
            self.say(f"step {step}/{self._steps}  {text}")
        if "knn" in row and step < self._steps:
            self.say(f"step {step}: kNN {row['knn']:.1%}")

    def close(self) -> None:
        if self._bar:
            self._bar[0].stop()
            self._bar = None
