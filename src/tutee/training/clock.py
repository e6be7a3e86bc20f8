"""When things are due, and how fast the run is going."""

import time

from tutee.config.settings import parse_seconds
from tutee.parallel.spans import Spans


class Every:
    """An interval in steps, or in time such as "10m". Zero steps is never."""

    def __init__(self, interval: int | str) -> None:
        self.interval = interval
        self.reset()

    def reset(self) -> None:
        self._last = time.monotonic()

    def due(self, step: int) -> bool:
        if isinstance(self.interval, int):
            return self.interval > 0 and step % self.interval == 0
        return time.monotonic() - self._last >= parse_seconds(self.interval)


class Pace:
    """Speed over the steps since it was last read, without the time spent evaluating or saving."""

    def __init__(self, batch_size: int, spans: Spans) -> None:
        self.batch_size, self.spans = batch_size, spans
        self._steps, self._seconds = 0, 0.0
        self._smooth: float | None = None

    def add(self, seconds: float) -> float:
        self._steps += 1
        self._seconds += seconds
        return seconds

    def read(self, steps_left: int) -> dict[str, float]:
        per_step, phases = self._seconds / self._steps, self.spans.read(self._steps)
        self._smooth = per_step if self._smooth is None else 0.7 * self._smooth + 0.3 * per_step
        self._steps, self._seconds = 0, 0.0
        return {
            "images_per_s": self.batch_size / per_step,
            "data_wait": phases["data_ms"] / 1000 / per_step,
            "seconds_left": self._smooth * steps_left,
            **phases,
        }
