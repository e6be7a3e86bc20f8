"""Pipeline schedules as pure functions, and the simulator that times them.

A schedule gives each rank its operations in order. All ranks' orders agree with one global order of the messages, so
the schedule cannot deadlock even if every send and receive blocks until its partner arrives, as NCCL's may.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["teach", "ahead", "preview", "forward", "backward"]
"""`ahead` is the teacher's pass for the next batch, and `preview` a pass of the student without gradient."""
ScheduleName = Literal["gpipe", "1f1b", "tspipe"]


class Task(NamedTuple):
    """One pass of one micro-batch through one rank's stages."""

    kind: Kind
    micro: int
    rank: int


class Operation(NamedTuple):
    """One entry in a rank's order of work."""

    action: Literal["run", "send", "receive"]
    task: Task
    """The task to run, or whose output travels."""
    peer: int = -1


@dataclass(frozen=True)
class Workload:
    """What one step asks of a pipeline. Costs are for one micro-batch on each rank."""

    micro_batches: int
    teacher: tuple[float, ...]
    forward: tuple[float, ...]
    backward: tuple[float, ...]
    teach: bool = True
    """This batch's teacher passes are still to do."""
    ahead: bool = False
    student: bool = True
    guided: bool = False
    """The student's first rank needs the teacher's last."""
    batch_wide: bool = False
    """The loss needs the teacher's output for every micro-batch."""
    previews: bool = False
    """The loss needs the student's output for every micro-batch."""

    @property
    def ranks(self) -> int:
        return len(self.forward)

    def cost(self, task: Task) -> float:
        return {"preview": self.forward, "forward": self.forward, "backward": self.backward}.get(
            task.kind, self.teacher
        )[task.rank]

    def needs(self, task: Task) -> Iterator[Task]:
        kind, micro, rank = task
        last = self.ranks - 1
        if kind == "backward":
            yield Task("forward", micro, rank)
            if rank < last:
                yield Task(kind, micro, rank + 1)
        elif rank:
            yield Task(kind, micro, rank - 1)
        if kind == "preview" and self.teach and self.guided and rank == 0:
            yield Task("teach", micro, last)
        if kind == "forward" and self.previews and rank == last:
            yield Task("preview", self.micro_batches - 1, last)
        if kind == "forward" and self.teach:
            if rank == last or (rank == 0 and self.guided):
                yield Task("teach", micro, last)
            if rank == last and self.batch_wide:
                yield Task("teach", self.micro_batches - 1, last)

    def destination(self, task: Task) -> int | None:
        """The rank that the task's output travels to."""
        if task.kind == "backward":
            return task.rank - 1 if task.rank else None
        if task.rank < self.ranks - 1:
            return task.rank + 1
        return 0 if task.kind in ("teach", "ahead") and self.guided else None


@dataclass(frozen=True)
class Schedule:
    """Each rank's operations for one step, with their simulated times."""

    operations: tuple[tuple[Operation, ...], ...]
    """For each rank."""
    starts: dict[Task, float]
    step_time: float
    idle_share: float
    peak_activations: int
    """The most micro-batches whose activations any rank holds at once."""


def _order(work: Workload, rank: int, in_flight: int) -> list[Task]:
    """A rank's own batch: forward passes until `in_flight` are waiting, then one backward for each."""
    count = work.micro_batches
    teacher_first = work.guided or work.batch_wide or work.previews or not work.student
    order = [Task("teach", micro, rank) for micro in range(count) if work.teach and teacher_first]
    order += [Task("preview", micro, rank) for micro in range(count) if work.previews and work.student]
    for micro in range(count + in_flight if work.student else 0):
        if micro >= in_flight:
            order.append(Task("backward", micro - in_flight, rank))
        if micro < count:
            order += [Task("teach", micro, rank)] if work.teach and not teacher_first else []
            order.append(Task("forward", micro, rank))
    return order


def _simulate(work: Workload, in_flight: list[int], patient: bool) -> dict[Task, float]:
    """Start times, in order. `ahead` passes fill gaps; if `patient`, only gaps that they are not known to overrun."""
    queues = [
        (
            _order(work, rank, in_flight[rank])[::-1],
            [Task("ahead", m, rank) for m in range(work.micro_batches) if work.ahead][::-1],
        )
        for rank in range(work.ranks)
    ]
    free = [0.0] * work.ranks
    starts: dict[Task, float] = {}
    ends: dict[Task, float] = {}

    def earliest(queue: list[Task]) -> float:
        return (
            max([free[queue[-1].rank], *(ends.get(need, math.inf) for need in work.needs(queue[-1]))])
            if queue
            else math.inf
        )

    while any(own or fill for own, fill in queues):
        choices = []
        for own, fill in queues:
            own_start, fill_start = earliest(own), earliest(fill)
            fits = fill_start < own_start and (not patient or fill_start + work.cost(fill[-1]) <= own_start)
            choices.append((fill_start, fill) if fits else (own_start, own))
        start, queue = min(choices, key=lambda choice: choice[0])
        task = queue.pop()
        starts[task] = start
        free[task.rank] = ends[task] = start + work.cost(task)
    return starts


def _tabulate(work: Workload, starts: dict[Task, float], peak: int) -> Schedule:
    # A message takes its place at the moment it is made, before any task that starts then. Tasks that cost
    # nothing start and end at once, so the simulator's own order breaks the remaining ties.
    events: list[tuple[float, int, int, Task]] = []
    for number, (task, start) in enumerate(starts.items()):
        events += [(start, number, 0, task), (start + work.cost(task), number, 1, task)]
    operations: list[list[Operation]] = [[] for _ in range(work.ranks)]
    for _, _, finished, task in sorted(events):
        if not finished:
            operations[task.rank].append(Operation("run", task))
        elif (destination := work.destination(task)) is not None:
            operations[task.rank].append(Operation("send", task, destination))
            operations[destination].append(Operation("receive", task, task.rank))
    step_time = max(time for time, *_ in events)
    busy = sum(map(work.cost, starts))
    return Schedule(tuple(map(tuple, operations)), starts, step_time, 1 - busy / (step_time * work.ranks or 1), peak)


@functools.lru_cache(maxsize=32)
def make_schedule(name: ScheduleName, work: Workload) -> Schedule:
    """No single greedy rule wins everywhere, so where there are gaps to fill, several are simulated."""
    count, ranks = work.micro_batches, work.ranks
    depths = [[count if name == "gpipe" else ranks - rank for rank in range(ranks)]]
    if work.ahead:  # Up to twice 1f1b's activations, which lets the gaps gather at the ends.
        depths.append([2 * (ranks - rank) - 1 for rank in range(ranks)])
    schedules = (
        _tabulate(work, _simulate(work, [min(depth, count) for depth in in_flight], patient), min(in_flight[0], count))
        for in_flight in depths
        for patient in (True, False)[: 1 + work.ahead]
    )
    return min(schedules, key=lambda candidate: candidate.step_time)
