"""Pipeline schedules as pure functions, and the simulator that times them.

A schedule gives each rank its operations in order. All ranks' orders agree with one global order of the messages, so
the schedule cannot deadlock even if every send and receive blocks until its partner arrives, as NCCL's may.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

Kind = Literal["teach", "ahead", "preview", "forward", "backward", "weights"]
"""`ahead` is the teacher's pass for the next batch, and `preview` a pass of the student without gradient. `weights`
is the half of a split backward pass that no other rank waits for."""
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
    split: bool = False
    """A backward pass may leave the weights' gradients, half of its cost, to a task of their own."""

    @property
    def ranks(self) -> int:
        return len(self.forward)

    def cost(self, task: Task) -> float:
        if task.kind in ("backward", "weights"):
            return self.backward[task.rank] / (1 + self.split)
        if task.kind in ("teach", "ahead"):
            return self.teacher[task.rank]
        return self.forward[task.rank]

    def needs(self, task: Task) -> Iterator[Task]:
        """Yield the tasks that must end before this one can start."""
        kind, micro, rank = task
        if kind == "weights":
            yield Task("backward", micro, rank)
        elif kind == "backward":
            yield Task("forward", micro, rank)
            if rank < self.ranks - 1:
                yield Task("backward", micro, rank + 1)
        elif rank > 0:
            yield Task(kind, micro, rank - 1)
        if kind == "forward":
            yield from self._forward_needs(micro, rank)
        elif kind == "preview" and self.teach and self.guided and rank == 0:
            yield Task("teach", micro, self.ranks - 1)

    def _forward_needs(self, micro: int, rank: int) -> Iterator[Task]:
        """Yield the previews and the teacher's passes that a forward pass of the student waits for."""
        last_rank = self.ranks - 1
        last_micro = self.micro_batches - 1
        computes_loss = rank == last_rank
        if computes_loss and self.previews:
            yield Task("preview", last_micro, last_rank)
        if not self.teach:
            return
        if computes_loss or (rank == 0 and self.guided):
            yield Task("teach", micro, last_rank)
        if computes_loss and self.batch_wide:
            yield Task("teach", last_micro, last_rank)

    def destination(self, task: Task) -> int | None:
        """Return the rank that the task's output is sent to, or None if it is not sent."""
        if task.kind == "weights":
            return None
        if task.kind == "backward":
            return task.rank - 1 if task.rank else None
        if task.rank < self.ranks - 1:
            return task.rank + 1
        if task.kind in ("teach", "ahead") and self.guided:
            return 0
        return None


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
    split: bool


def _order(work: Workload, rank: int, in_flight: int) -> list[Task]:
    """Return a rank's tasks for the current batch, in order.

    Forward passes run until `in_flight` of them await their backward pass. After that the two kinds alternate.
    """
    count = work.micro_batches
    teacher_first = work.guided or work.batch_wide or work.previews or not work.student
    order = []
    if work.teach and teacher_first:
        order += [Task("teach", micro, rank) for micro in range(count)]
    if not work.student:
        return order
    if work.previews:
        order += [Task("preview", micro, rank) for micro in range(count)]
    for micro in range(count + in_flight):
        if micro >= in_flight:
            order.append(Task("backward", micro - in_flight, rank))
        if micro < count:
            if work.teach and not teacher_first:
                order.append(Task("teach", micro, rank))
            order.append(Task("forward", micro, rank))
    return order


_Queue = list[Task]
"""Tasks in reverse order, so that `pop` gives the next one."""


def _fillers(work: Workload, rank: int) -> list[_Queue]:
    """Return the queues of the tasks that a rank may run in the gaps of its order."""
    kinds: list[Kind] = []
    if work.ahead:
        kinds.append("ahead")
    if work.split and work.student:
        kinds.append("weights")
    return [[Task(kind, micro, rank) for micro in reversed(range(work.micro_batches))] for kind in kinds]


class _Choice(NamedTuple):
    """The queue whose task a rank would run next, and when that task could start."""

    start: float
    queue: _Queue


class _Simulator:
    """Times one step by always starting the task that can start first."""

    def __init__(self, work: Workload, in_flight: list[int], patient: bool) -> None:
        self.work = work
        self.most_in_flight = in_flight[0]
        self.patient = patient
        self.orders = [_order(work, rank, in_flight[rank])[::-1] for rank in range(work.ranks)]
        self.fillers = [_fillers(work, rank) for rank in range(work.ranks)]
        self.free_at = [0.0] * work.ranks
        self.ends: dict[Task, float] = {}

    def run(self) -> dict[Task, float]:
        starts: dict[Task, float] = {}
        choices = [self._choose(rank) for rank in range(self.work.ranks)]
        task_count = sum(len(queue) for queue in itertools.chain(self.orders, *self.fillers))
        for _ in range(task_count):
            start, queue = min(choices, key=lambda choice: choice.start)
            task = queue.pop()
            end = start + self.work.cost(task)
            starts[task] = start
            self.ends[task] = end
            self.free_at[task.rank] = end
            for rank in (task.rank, self.work.destination(task)):
                if rank is not None:
                    choices[rank] = self._choose(rank)
        return starts

    def _earliest_start(self, queue: _Queue) -> float:
        """Return when the queue's next task can start, or infinity if there is none or that is not yet known."""
        if not queue:
            return math.inf
        task = queue[-1]
        needs = list(self.work.needs(task))
        if self.work.split and task.kind == "forward" and task.micro >= self.most_in_flight:
            # An earlier micro-batch holds its activations until its weights' gradients are done.
            needs.append(Task("weights", task.micro - self.most_in_flight, task.rank))
        return max([self.free_at[task.rank], *(self.ends.get(need, math.inf) for need in needs)])

    def _choose(self, rank: int) -> _Choice:
        """Return the earliest filler that fits before the rank's next task in order, or else that task."""
        due = self._earliest_start(self.orders[rank])
        best = _Choice(due, self.orders[rank])
        for queue in self.fillers[rank]:
            start = self._earliest_start(queue)
            if start < best.start and (not self.patient or start + self.work.cost(queue[-1]) <= due):
                best = _Choice(start, queue)
        return best


def _simulate(work: Workload, in_flight: list[int], patient: bool) -> dict[Task, float]:
    """Return each task's start time, in the order in which the tasks were started.

    The next batch's teacher passes and the weights' gradients fill a rank's gaps. If `patient`, they fill only gaps
    that they are not known to overrun. No rank holds the activations of more micro-batches than the first.
    """
    return _Simulator(work, in_flight, patient).run()


def _tabulate(work: Workload, starts: dict[Task, float], peak: int) -> Schedule:
    """Turn start times into each rank's operations, with a send and a receive for every message."""
    # A message takes its place at the moment it is made, before any task that starts then. Tasks that cost
    # nothing start and end at once, so the simulator's own order breaks the remaining ties.
    events: list[tuple[float, int, bool, Task]] = []
    for number, (task, start) in enumerate(starts.items()):
        events.append((start, number, False, task))
        events.append((start + work.cost(task), number, True, task))
    operations: list[list[Operation]] = [[] for _ in range(work.ranks)]
    for _, _, finished, task in sorted(events):
        if not finished:
            operations[task.rank].append(Operation("run", task))
        elif (destination := work.destination(task)) is not None:
            operations[task.rank].append(Operation("send", task, destination))
            operations[destination].append(Operation("receive", task, task.rank))
    step_time = max(time for time, *_ in events)
    busy = sum(map(work.cost, starts))
    idle_share = 1 - busy / (step_time * work.ranks or 1)
    return Schedule(tuple(map(tuple, operations)), starts, step_time, idle_share, peak, work.split)


@functools.lru_cache(maxsize=32)
def make_schedule(name: ScheduleName, work: Workload) -> Schedule:
    """Return the quickest of several simulated schedules, since no single greedy rule fills the gaps best."""
    count = work.micro_batches
    ranks = work.ranks
    if name == "gpipe":
        depths = [[count] * ranks]
    else:
        depths = [[ranks - rank for rank in range(ranks)]]
    patience = [True]
    if work.ahead or work.split:
        # Up to twice 1f1b's activations, which lets the gaps gather at the ends.
        depths.append([2 * (ranks - rank) - 1 for rank in range(ranks)])
        patience.append(False)

    schedules = []
    if work.split:  # The unsplit schedule is simpler, so it comes first and wins a tie.
        schedules.append(make_schedule(name, replace(work, split=False)))
    for depth_by_rank in depths:
        in_flight = [min(depth, count) for depth in depth_by_rank]
        for patient in patience:
            starts = _simulate(work, in_flight, patient)
            schedules.append(_tabulate(work, starts, in_flight[0]))
    return min(schedules, key=lambda candidate: candidate.step_time)
