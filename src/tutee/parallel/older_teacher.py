"""The EMA teacher as it was one step ago, which is the one that `tspipe` learns from."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import Tensor


class OlderTeacher:
    """A copy of the teacher's weights that can be swapped in for a pass."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._current = dict(weights)
        self.weights = {name: weight.clone() for name, weight in weights.items()}

    def remember(self) -> None:
        """Copy the teacher's present weights. Call it once a step, before the EMA update."""
        for name, weight in self._current.items():
            self.weights[name].copy_(weight)

    def _swap(self) -> None:
        for name, weight in self._current.items():
            held = weight.clone()
            weight.copy_(self.weights[name])
            self.weights[name].copy_(held)

    @contextlib.contextmanager
    def in_place(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()
