"""The terminal as an object that is passed around."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress, TaskID

from tutee.system.errors import printable
from tutee.system.streams import Unfailing

_SILENT_SECONDS = 5.0


class Terminal:  # BRIDGE: use `tutee.system.terminal`.
    """Prints messages and progress, on the first rank only."""

    def __init__(self, quiet: bool = False, stderr: bool = False) -> None:
        self.first = os.environ.get("RANK", "0") == "0"
        quiet = quiet or not self.first
        stream = sys.stderr if stderr else sys.stdout
        file: Any = stream and Unfailing(stream)
        self.console = Console(file=file, quiet=quiet, highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._last_said = time.monotonic()
        self._waits: list[Callable[[], str | None]] = []

    @property
    def _live(self) -> bool:
        return self.console.is_terminal or self.console.is_jupyter

    def say(self, text: str, style: str = "") -> None:
        self._last_said = time.monotonic()
        encoding = self.console.encoding
        self.console.print(printable(text).encode(encoding, "backslashreplace").decode(encoding), style=style)

    @contextlib.contextmanager
    def waiting(self, what: str | Callable[[], str | None]) -> Iterator[None]:
        """Say what is going on whenever nothing has been said for a few seconds. The innermost wait speaks."""
        done = threading.Event()

        def speak() -> None:
            while not done.wait(_SILENT_SECONDS / 10):
                silent = time.monotonic() - self._last_said >= _SILENT_SECONDS
                if silent and (text := next((wait() for wait in self._waits[-1:]), None)):
                    self.say(text, "dim")

        self._waits.append(what if callable(what) else lambda: f"{what}...")
        if len(self._waits) == 1 and not self.console.quiet:
            threading.Thread(target=speak, name="terminal", daemon=True).start()
        try:
            yield
        finally:
            done.set()
            self._waits.pop()

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}", "yellow")

    def fields(self, rows: dict[str, str]) -> None:
        for name, text in rows.items():
            self.say(f"{name:10}{text}")

    @contextlib.contextmanager
    def counting(self, what: str, total: int) -> Iterator[Callable[[int], None]]:
        """A bar that goes away when the work is done. In a log, a line now and then."""
        done, live = 0, self._live
        with (
            Progress(console=self.console, transient=True) if live else contextlib.nullcontext() as bar,
            self.waiting(lambda: None if live else f"{what}: {done:,} of {total:,}"),
        ):
            task = bar.add_task(escape(printable(what)), total=total) if bar else TaskID(0)

            def advance(count: int) -> None:
                nonlocal done
                done += count
                if bar:
                    bar.advance(task, count)

            yield advance
