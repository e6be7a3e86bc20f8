"""Running a model on several devices of one machine. Each takes whole batches, so the result is that of one."""

import contextvars
import copy
import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Generic, TypeVar

import torch
from torch import nn

Item = TypeVar("Item")
Prepared = TypeVar("Prepared")
Result = TypeVar("Result")

_WAITING_PER_DEVICE = 2


class Replicas(Generic[Prepared]):
    """One copy of a model on each device. None is built until some work asks for one, as cached work does not.

    Args:
        model: Builds the model.
        prepare: Makes what the work needs from a device's own copy.
    """

    def __init__(
        self,
        model: Callable[[], nn.Module],
        devices: Sequence[torch.device],
        prepare: Callable[[nn.Module], Prepared],
    ) -> None:
        self._model = model
        self._devices = devices
        self._prepare = prepare
        self._prepared: list[Prepared] = []
        self._building = threading.Lock()

    def first(self) -> Prepared:
        return self._on(0)

    def map(
        self, work: Callable[[Callable[[], Prepared], Item], Result], items: Iterable[Item]
    ) -> Iterator[tuple[Item, Result]]:
        """Yield each item with its result, in order. `work` is given a function that returns its device's copy."""
        if len(self._devices) == 1:
            for item in items:
                yield item, work(self.first, item)
            return

        running: deque[tuple[Item, Future[Result]]] = deque()
        with ExitStack() as stack:
            threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in self._devices]
            for item, (place, thread) in zip(items, itertools.cycle(enumerate(threads))):
                context = contextvars.copy_context()  # It holds the precision.
                running.append((item, thread.submit(context.run, work, functools.partial(self._on, place), item)))
                if len(running) > _WAITING_PER_DEVICE * len(threads):
                    oldest, future = running.popleft()
                    yield oldest, future.result()
            for item, future in running:
                yield item, future.result()

    def _on(self, place: int) -> Prepared:
        with self._building:
            if not self._prepared:
                model = self._model()
                copies = [model, *(copy.deepcopy(model) for _ in self._devices[1:])]
                self._prepared = [self._prepare(own.to(to)) for own, to in zip(copies, self._devices, strict=True)]
        return self._prepared[place]
