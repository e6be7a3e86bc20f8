"""Making items in worker processes, in order."""

import contextlib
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
    """OpenCV's threads only compete with torch's and with the workers, and a fork would inherit them half alive.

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
    for name in {"SIGINT", "SIGHUP"} & set(dir(signal)):
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo"):
        return
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})

    def await_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    threading.Thread(target=await_parent, daemon=True).start()


def check_shared_memory(needed: int) -> None:
    """Workers hand their views over through /dev/shm, and die of a bus error when it is full."""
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


def _started(items: Dataset[Any], order: Iterable[Any], workers: int, pin: bool, ahead: int) -> Any:
    with warnings.catch_warnings(), without_opencv_threads():
        warnings.filterwarnings("ignore", message="This DataLoader will create")  # The count was asked for.
        torch_loader = DataLoader(
            _Guarded(items),
            batch_size=None,
            sampler=order,
            num_workers=workers,
            collate_fn=_as_is,
            pin_memory=pin,
            worker_init_fn=_start_worker,
            prefetch_factor=ahead if workers else None,
            # A launched rank would inherit `spawn`, and import torch again in every worker.
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            generator=torch.Generator(),  # Otherwise starting a loader draws from the global generator.
        )
        made = iter(torch_loader)
    if workers and made._worker_pids_set:  # type: ignore[attr-defined]
        # torch would raise a worker's death from a signal handler, in the middle of whatever step is running.
        torch._C._remove_worker_pids(id(made))
        made._worker_pids_set = False  # type: ignore[attr-defined]
    return made


def in_workers(
    items: Dataset[Any], order: Iterable[Any], workers: int, *, pin: bool = False, ahead: int = PREFETCH
) -> Iterator[Any]:
    """`items[i]` for each i of `order`, in that order, made by `workers` processes or by this one.

    If a worker is killed, new ones make the items that were under way.
    """
    keys, under_way = iter(order), deque[Any]()

    def asked(again: list[Any]) -> Iterator[Any]:
        yield from again
        for key in keys:
            under_way.append(key)
            yield key

    def delivered(made: Any) -> Iterator[Any]:
        deaths = 0
        while True:
            try:
                with contextlib.nullcontext() if workers else without_opencv_threads():
                    item = next(made)
            except StopIteration:
                return
            except (RuntimeError, OSError, EOFError):
                if not (workers and wait([worker.sentinel for worker in made._workers], 1)):
                    raise
                for worker in made._workers:  # The others may wait for a lock that the dead one held.
                    worker.kill()
                made._shutdown_workers()
                if (deaths := deaths + 1) == _MOST_DEATHS:
                    raise TrainingError(
                        f"a loading worker was killed {deaths} times in a row, perhaps for lack of memory; "
                        "give fewer --workers"
                    ) from None
                made = _started(items, asked([*under_way]), workers, pin, ahead)
                continue
            if isinstance(item, _Failure):
                raise item.error
            deaths = 0
            under_way.popleft()
            yield item

    return delivered(_started(items, asked([]), workers, pin, ahead))
