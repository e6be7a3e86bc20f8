"""What tutee tells its user, through Python's `logging`.

A module logs a notice, which is a fact that the user should know, with `logger.info`. It logs what is probably a
mistake with `logger.warning`. A command decides who hears them: the terminal, its result, or both.
"""

import contextlib
import logging
from collections.abc import Iterator

_LOGGER = logging.getLogger("tutee")
_LOGGER.setLevel(logging.INFO)
_LOGGER.addHandler(logging.NullHandler())
_LOGGER.propagate = False  # The root logger's handlers would print each message a second time.


class Messages(logging.Handler):
    """Keeps each distinct message, in the order in which they were logged."""

    def __init__(self) -> None:
        super().__init__()
        self._records: dict[str, logging.LogRecord] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self._records.setdefault(record.getMessage(), record)

    @property
    def texts(self) -> list[str]:
        return list(self._records)

    def pass_on(self) -> None:
        """Log the messages that `held_back` kept from everyone else."""
        for record in self._records.values():
            _LOGGER.handle(record)


@contextlib.contextmanager
def sent_to(handler: logging.Handler) -> Iterator[None]:
    """Give `handler` every message that is logged within the block."""
    _LOGGER.addHandler(handler)
    try:
        yield
    finally:
        _LOGGER.removeHandler(handler)


@contextlib.contextmanager
def recorded() -> Iterator[Messages]:
    """Keep a copy of the messages, for a result or a report."""
    messages = Messages()
    with sent_to(messages):
        yield messages


@contextlib.contextmanager
def held_back() -> Iterator[Messages]:
    """Keep the messages of an attempt from everyone else. Call their `pass_on` after the block if it is adopted."""
    messages = Messages()
    others = _LOGGER.handlers
    _LOGGER.handlers = [messages]
    try:
        yield messages
    finally:
        _LOGGER.handlers = others
