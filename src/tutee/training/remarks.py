"""What there is to say about a run's data, models and settings. It is printed with the plan, and stored."""

import contextlib
import logging
from collections.abc import Iterator

from tutee.system import messages

logger = logging.getLogger(__name__)

# These report damage to the run's own files, which is repaired and so does not belong in its summary.
_ABOUT_THE_FOLDER = ("tutee.runs.", "tutee.training.resume")


class Remarks(logging.Handler):
    """Holds messages back until this process is sure to train, and not to start ranks or find the run complete."""

    def __init__(self) -> None:
        super().__init__()
        self._notices: list[str] = []
        self._warnings: list[str] = []
        self._about_the_folder: list[logging.LogRecord] = []

    @contextlib.contextmanager
    def collecting(self) -> Iterator[None]:
        with messages.held_back(), messages.sent_to(self):
            yield
        while self._about_the_folder:
            logger.handle(self._about_the_folder.pop(0))

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith(_ABOUT_THE_FOLDER):
            self._about_the_folder.append(record)
        elif record.levelno >= logging.WARNING:
            self._warnings.append(record.getMessage())
        else:
            self._notices.append(record.getMessage())

    def log_notices(self) -> None:
        for text in dict.fromkeys(self._notices):
            logger.info(text)

    def log_warnings(self) -> None:
        for text in dict.fromkeys(self._warnings):
            logger.warning(text)

    @property
    def texts(self) -> list[str]:
        """Each distinct message, with the warnings first."""
        return list(dict.fromkeys([*self._warnings, *self._notices]))
