"""Turning Ctrl-C and SIGTERM into a request that the loop honours between steps."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """An event that the first signal sets. A second Ctrl-C ends the process at once."""
    requested = threading.Event()

    def handle(number: int, _: Any) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()

    main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
