"""Running a model on several devices of one machine. Each takes whole batches, so the result is that of one."""

import contextvars
import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import nn

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_devices(
    model: nn.Module,
    devices: Sequence[torch.device],
    prepare: Callable[[nn.Module], Callable[[Item], Result]],
    items: Iterable[Item],
) -> Iterator[tuple[Item, Result]]:
    """Each item with its result, in order. `prepare` makes the work from a device's own copy of the model."""
    copies = [model, *(copy.deepcopy(model) for _ in devices[1:])]
    works = [prepare(each.to(device)) for each, device in zip(copies, devices, strict=True)]
    if len(works) == 1:
        yield from ((item, works[0](item)) for item in items)
        return
    running: deque[tuple[Item, Future[Result]]] = deque()
    with ExitStack() as threads:
        lanes = [(threads.enter_context(ThreadPoolExecutor(1)), work) for work in works]
        for item, (thread, work) in zip(items, itertools.cycle(lanes)):
            running.append((item, thread.submit(contextvars.copy_context().run, work, item)))
            if len(running) > 2 * len(lanes):
                yield running[0][0], running.popleft()[1].result()
        yield from ((item, future.result()) for item, future in running)
