"""What a person sees while a command works: lines of text, and progress. Only the first rank prints.

A command opens the terminal with `showing`. Outside that block, everything here prints nothing.
"""

import contextlib
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress

from tutee.system import messages
from tutee.system.errors import printable
from tutee.system.streams import Unfailing

_SILENT_SECONDS = 5.0

Advance = Callable[[int], None]
"""Takes the number of items that have just been done."""
Status = Callable[[], str | None]
"""Gives the line that says what is going on, or None while a bar says it."""


@dataclass
class _Terminal:
    console: Console
    last_printed: float = field(default_factory=time.monotonic)
    statuses: list[Status] = field(default_factory=list)
    """Of the `waiting` blocks that are open, the outermost first."""
    has_bar: bool = False

    def say(self, text: str, style: str) -> None:
        self.last_printed = time.monotonic()
        encoding = self.console.encoding
        self.console.print(printable(text).encode(encoding, "backslashreplace").decode(encoding), style=style)

    def break_silences(self, done: threading.Event) -> None:
        while not done.wait(_SILENT_SECONDS / 10):
            if time.monotonic() - self.last_printed < _SILENT_SECONDS:
                continue
            for innermost in self.statuses[-1:]:
                if line := innermost():
                    self.say(line, "dim")


_SILENT = _Terminal(Console(quiet=True))
_current = ContextVar("terminal", default=_SILENT)


class _PrintingHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._printed: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        if text in self._printed:
            return
        self._printed.add(text)
        if record.levelno >= logging.WARNING:
            say(f"Warning: {text}", "yellow")
        else:
            say(text)


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def is_quiet() -> bool:
    return _current.get().console.quiet


@contextlib.contextmanager
def showing(quiet: bool = False, stderr: bool = False) -> Iterator[None]:
    """Print within the block, unless `quiet`."""
    stream = sys.stderr if stderr else sys.stdout
    file: Any = stream and Unfailing(stream)
    silent = quiet or not is_first_rank()
    console = Console(file=file, quiet=silent, highlight=False, markup=False, emoji=False, soft_wrap=True)
    token = _current.set(_Terminal(console))
    try:
        yield
    finally:
        _current.reset(token)


def printing_messages() -> contextlib.AbstractContextManager[None]:
    """Print each distinct notice and warning as it is logged, for a command that is too long to wait for."""
    return messages.sent_to(_PrintingHandler())


def say(text: str, style: str = "") -> None:
    """Print a line that is not kept with the result. Log whatever should be."""
    _current.get().say(text, style)


def fields(rows: Mapping[str, str]) -> None:
    for name, text in rows.items():
        say(f"{name:10}{text}")


@contextlib.contextmanager
def waiting(what: str | Status) -> Iterator[None]:
    """Say what is going on whenever nothing has been printed for a few seconds."""
    terminal = _current.get()
    done = threading.Event()
    terminal.statuses.append(what if callable(what) else lambda: f"{what}...")
    if len(terminal.statuses) == 1 and not terminal.console.quiet:
        threading.Thread(target=terminal.break_silences, args=(done,), name="terminal", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        terminal.statuses.pop()


@contextlib.contextmanager
def live_bar(*columns: Any, **options: Any) -> Iterator[Progress | None]:
    """A rich `Progress`; or None where the output goes to a log, or a bar is showing already."""
    terminal = _current.get()
    if terminal.has_bar or not (terminal.console.is_terminal or terminal.console.is_jupyter):
        yield None
        return
    terminal.has_bar = True
    try:
        with Progress(*columns, console=terminal.console, **options) as bar:
            yield bar
    finally:
        terminal.has_bar = False


@contextlib.contextmanager
def counting(what: str, total: int) -> Iterator[Advance]:
    """Show a bar that goes away when the work is done. A log gets a line now and then."""
    done = 0
    with live_bar(transient=True) as bar, waiting(lambda: None if bar else f"{what}: {done:,} of {total:,}"):
        if bar:
            task = bar.add_task(escape(printable(what)), total=total)

        def advance(count: int) -> None:
            nonlocal done
            done += count
            if bar:
                bar.advance(task, count)

        yield advance
