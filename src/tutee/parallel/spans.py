"""Where a step's time goes: totals for the metrics and, while profiling, every span for a Perfetto trace."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch

Span = tuple[str, float, float]
"""Name, start and length, in seconds."""


class Spans:
    """Times the named phases of a step. A nested phase does not count towards the outer one."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.recorded: list[Span] | None = None
        """Not None while profiling."""
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._nested = [0.0]
        self._epoch = time.time() - time.perf_counter()  # Lines the ranks' clocks up.

    def _now(self) -> float:
        if self.recorded is not None and self.device.type in ("cuda", "mps"):
            torch.accelerator.synchronize(self.device)  # Otherwise the host's clock sees only the launches.
        return time.perf_counter()

    @contextlib.contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = self._now()
        self._nested.append(0.0)
        try:
            yield
        finally:
            length = self._now() - start
            self._totals[name] += length - self._nested.pop()
            self._nested[-1] += length
            if self.recorded is not None:
                self.recorded.append((name, self._epoch + start, length))

    def read(self, steps: int) -> dict[str, float]:
        """Return the milliseconds that a step spent in each phase, on average since the last reading."""
        totals = {f"{name}_ms": 1000 * seconds / steps for name, seconds in self._totals.items()}
        self._totals.clear()
        return totals


def trace(ranks: Sequence[Sequence[Span]]) -> dict[str, Any]:
    """Return the spans in Chrome's trace format, with a lane for each rank."""
    origin = min((start for spans in ranks for _, start, _ in spans), default=0.0)
    events: list[dict[str, Any]] = []
    for rank, spans in enumerate(ranks):
        lane = {"pid": rank, "tid": 0}
        events.append({"ph": "M", "name": "process_name", "args": {"name": f"rank {rank}"}, **lane})
        events += [
            {"ph": "X", "name": name, "ts": 1e6 * (start - origin), "dur": 1e6 * length, **lane}
            for name, start, length in spans
        ]
    return {"traceEvents": events, "displayTimeUnit": "ms"}
