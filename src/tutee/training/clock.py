"""When things are due, and how fast the run is going."""

import time

import torch

from tutee.config.settings import parse_seconds
from tutee.parallel.spans import Spans


def time_after_device(device: torch.device) -> float:
    """Wait until the device has done its queued work, and return the time."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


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
    """The speed over the steps since it was last read, without the time spent evaluating or saving."""

    def __init__(self, batch_size: int, spans: Spans) -> None:
        self._batch_size = batch_size
        self._spans = spans
        self._steps = 0
        self._seconds = 0.0
        self._smoothed_step_seconds: float | None = None

    def add_step(self, seconds: float) -> None:
        self._steps += 1
        self._seconds += seconds

    def read(self, steps_left: int) -> dict[str, float]:
        """Return the metrics of speed, and start counting anew."""
        step_seconds = self._seconds / self._steps
        phases = self._spans.read(self._steps)
        self._steps = 0
        self._seconds = 0.0
        if self._smoothed_step_seconds is None:
            self._smoothed_step_seconds = step_seconds
        else:
            self._smoothed_step_seconds = 0.7 * self._smoothed_step_seconds + 0.3 * step_seconds
        return {
            "images_per_s": self._batch_size / step_seconds,
            "data_wait": phases["data_ms"] / 1000 / step_seconds,
            "seconds_left": self._smoothed_step_seconds * steps_left,
            **phases,
        }
