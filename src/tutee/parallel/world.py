"""The processes of a job, and what they decide together."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from tutee.parallel.cluster import choose_gloo_interface
from tutee.system.devices import limit_threads
from tutee.system.errors import InputError, TrainingError

Value = TypeVar("Value")
PATIENCE = timedelta(hours=2)
"""For collectives in a step. Ranks may reach the first one far apart, after indexing or compiling."""
_HOST_PATIENCE = timedelta(days=2)  # Here ranks wait for the first one's own work. A dead rank is noticed at once.


class RankCount(NamedTuple):
    """How many ranks a job has."""

    total: int
    local: int
    """The number of ranks on this machine."""


def launched() -> RankCount | None:
    """Return the number of ranks, if a launcher started this process."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    size = int(os.environ["WORLD_SIZE"])
    # Only torchrun says how many ranks are on this machine.
    return RankCount(size, int(os.environ.get("LOCAL_WORLD_SIZE", min(size, torch.cuda.device_count() or size))))


def has_its_own_gpu() -> bool:
    """Whether Slurm shows this task only the one GPU that is meant for it, as --gpus-per-task=1 does."""
    by_srun = "SLURM_STEP_ID" in os.environ and "RANK" in os.environ and "TORCHELASTIC_RUN_ID" not in os.environ
    return by_srun and torch.cuda.device_count() == 1


class World:
    """This process's place among the ranks. It is alone, unless made by `joined`."""

    def __init__(self, device: torch.device, host_group: Any = None) -> None:
        self.device = device
        self._host = host_group
        """Python values and whole checkpoints travel over gloo, so they cost no device memory."""
        self.rank = 0
        self.size = 1
        if host_group:
            self.rank = dist.get_rank()
            self.size = dist.get_world_size()

    @property
    def first(self) -> bool:
        """Whether this is the first rank, which prints and writes."""
        return self.rank == 0

    def add(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor)

    def gather(self, value: Value, everywhere: bool = True) -> list[Value]:
        """Return each rank's value, in rank order. Unless `everywhere`, only the first rank gets them."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        if everywhere:
            dist.all_gather_object(values, value, group=self._host)
        else:
            dist.gather_object(value, values if self.first else None, 0, group=self._host)
        return values if everywhere or self.first else []

    def on_first(self, work: Callable[[], Value]) -> Value:
        """Do `work` on the first rank. Every rank gets its result, or its refusal."""
        result: Any = None
        try:
            if self.first:
                result = work()
        except (InputError, TrainingError) as error:
            result = error
        result = self.gather(result)[0]
        if isinstance(result, InputError | TrainingError):
            raise result
        return result


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[World]:
    """Join the job that this process was launched into, and yield its `World`, with this rank's own device."""
    size, local_size = launched() or (1, 1)
    limit_threads(local_size)
    if size == 1:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        yield World(device)
        return
    if device.type == "cuda":
        device = torch.device("cuda", 0 if has_its_own_gpu() else int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if size > local_size:
        choose_gloo_interface()
    ours = not dist.is_initialized()
    if ours:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
    host = dist.new_group(backend="gloo", timeout=_HOST_PATIENCE)
    yield World(device, host)
    # Not after a failure: it would wait for ranks that are gone. A caller's own default group stays.
    dist.destroy_process_group(None if ours else host)
