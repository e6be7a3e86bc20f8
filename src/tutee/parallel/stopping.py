"""Turning Ctrl-C and SIGTERM into a request that the loop honours between steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


def stop_signals() -> list[signal.Signals]:
    """Return the signals that ask a run to stop. A hang-up is one, unless nohup has said to ignore it."""
    signals = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signals.append(signal.SIGHUP)
    return signals


@contextlib.contextmanager
def stop_requests(patient: bool) -> Iterator[threading.Event]:
    """Yield an event that the first stop signal sets.

    A second Ctrl-C ends the process at once, unless `patient`. A launcher's ranks need that, as they get each twice.
    """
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
