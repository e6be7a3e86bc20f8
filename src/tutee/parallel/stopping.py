"""Turning Ctrl-C and SIGTERM into a request that the loop honours between steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


def stop_signals() -> list[signal.Signals]:
    """A hang-up counts too, unless nohup has said to ignore it."""
    hang_up = [signal.SIGHUP] if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN else []
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


@contextlib.contextmanager
def stop_requests(patient: bool) -> Iterator[threading.Event]:
    """An event that the first signal sets. A second Ctrl-C ends the process at once, unless `patient`:
    a launcher passes the first one on, so its ranks get it twice."""
    requested = threading.Event()

    def handle(number: int, _: Any) -> None:
        if requested.is_set() and number == signal.SIGINT and not patient:
            raise KeyboardInterrupt
        requested.set()

    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in stop_signals() if main}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
