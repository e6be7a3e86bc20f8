"""Making items in worker processes, in order."""

import contextlib
import itertools
import os
import shutil
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import wait
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from tutee.system.errors import InputError, TrainingError

PREFETCH = 2
"""How many items each worker makes in advance, by default."""
_MOST_DEATHS = 3


class _Guarded(Dataset[Any]):
    """Hands a failure over as a value. Raised in a worker, it would come back wrapped in a traceback."""

    def __init__(self, items: Dataset[Any]) -> None:
        self.items = items

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.items[key]
        except (InputError, TrainingError) as error:
            return _Failure(error)


@dataclass
class _Failure:
    """What stopped a worker."""

    error: Exception


def _as_is(item: Any) -> Any:
    return item


@contextlib.contextmanager
def without_opencv_threads() -> Iterator[None]:
    """Turn OpenCV's threads off within the block.

    They only compete with torch's and with the workers, and a fork would inherit them half alive.
    The setting belongs to the user's whole program, so it is put back.
    """
    threads = cv2.getNumThreads()
    cv2.setNumThreads(0)
    try:
        yield
    finally:
        cv2.setNumThreads(threads)


def _start_worker(_: int) -> None:
    """Ctrl-C and a scheduler's SIGTERM reach every process. A worker obeys only its parent."""
    cv2.setNumThreads(0)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def await_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=await_parent, daemon=True).start()


def check_shared_memory(needed: int) -> None:
    """Refuse if /dev/shm lacks `needed` bytes. Workers hand their views over there, and die when it is full."""
    try:
        free = shutil.disk_usage("/dev/shm").free
    except OSError:  # Other systems have no such limit.
        return
    if needed > free:
        raise InputError(
            f"the loading workers need {needed / 2**20:,.0f} MB of shared memory "
            f"and /dev/shm has {free / 2**20:,.0f} MB; "
            "enlarge it (docker run --shm-size=8g), or use fewer --workers (0 needs none)"
        )


def in_workers(
    items: Dataset[Any], order: Iterable[Any], workers: int, *, pin: bool = False, ahead: int = PREFETCH
) -> Iterator[Any]:
    """Yield `items[key]` for each key of `order`, in that order. The workers start at once.

    Args:
        items: Makes an item from its key.
        order: The keys.
        workers: The number of processes. With 0, this process makes the items. If a worker is killed, new ones make
            the items that were under way.
        pin: Whether to put the items in pinned memory, for a quick copy to a GPU.
        ahead: How many items each worker makes in advance.
    """
    return _Pool(items, order, workers, pin, ahead).results()


def _noting(keys: Iterator[Any], noted: deque[Any]) -> Iterator[Any]:
    for key in keys:
        noted.append(key)
        yield key


class _Pool:
    """torch's DataLoader, started again where it was whenever one of its workers is killed."""

    def __init__(self, items: Dataset[Any], order: Iterable[Any], workers: int, pin: bool, ahead: int) -> None:
        self._items = items
        self._keys = iter(order)
        self._workers = workers
        self._pin = pin
        self._ahead = ahead
        self._under_way: deque[Any] = deque()
        """The keys that the loader has taken, and whose items have not yet been yielded."""
        self._loader = self._start()

    def results(self) -> Iterator[Any]:
        while True:
            try:
                item = self._next_from_workers() if self._workers else self._next_from_here()
            except StopIteration:
                return
            if isinstance(item, _Failure):
                raise item.error
            self._under_way.popleft()
            yield item

    def _next_from_here(self) -> Any:
        with without_opencv_threads():
            return next(self._loader)

    def _next_from_workers(self) -> Any:
        for attempt in range(_MOST_DEATHS):
            if attempt:
                self._loader = self._start()
            try:
                return next(self._loader)
            except (RuntimeError, OSError, EOFError):
                if not self._has_dead_worker():
                    raise
                self._kill_workers()
        raise TrainingError(
            f"a loading worker was killed {_MOST_DEATHS} times in a row, perhaps for lack of memory; "
            "give fewer --workers"
        )

    def _has_dead_worker(self) -> bool:
        return bool(wait([worker.sentinel for worker in self._loader._workers], timeout=1))

    def _kill_workers(self) -> None:
        for worker in self._loader._workers:  # The others may wait for a lock that the dead one held.
            worker.kill()
        self._loader._shutdown_workers()

    def _start(self) -> Any:
        """Return the iterator of a new DataLoader, which begins with the keys that were under way."""
        keys = itertools.chain(list(self._under_way), _noting(self._keys, self._under_way))
        # A launched rank would inherit `spawn`, and import torch again in every worker.
        forks = self._workers and sys.platform == "linux"
        with warnings.catch_warnings(), without_opencv_threads():
            warnings.filterwarnings("ignore", message="This DataLoader will create")  # The count was asked for.
            loader = DataLoader(
                _Guarded(self._items),
                batch_size=None,
                sampler=keys,
                num_workers=self._workers,
                collate_fn=_as_is,
                pin_memory=self._pin,
                worker_init_fn=_start_worker,
                prefetch_factor=self._ahead if self._workers else None,
                multiprocessing_context="fork" if forks else None,
                generator=torch.Generator(),  # Otherwise starting a loader draws from the global generator.
            )
            iterator: Any = iter(loader)
        if self._workers and iterator._worker_pids_set:
            # torch would raise a worker's death from a signal handler, in the middle of whatever step is running.
            torch._C._remove_worker_pids(id(iterator))
            iterator._worker_pids_set = False
        return iterator
