"""Pipeline schedules as pure functions, and the simulator that times them.

A table gives each rank its operations in order. All ranks' orders agree with one global order of the messages, so
the table cannot deadlock even if every send and receive blocks until its partner arrives, as NCCL's may.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

Kind = Literal["teach", "ahead", "forward", "backward"]
"""`ahead` is the teacher's pass for the next batch."""
Schedule = Literal["gpipe", "1f1b", "tspipe"]


class Task(NamedTuple):
    kind: Kind
    micro: int
    stage: int


class Operation(NamedTuple):
    action: Literal["run", "send", "receive"]
    task: Task
    """The task to run, or whose output travels."""
    peer: int = -1


@dataclass(frozen=True)
class Work:
    """What one step asks of a pipeline. Costs are for one micro-batch on each stage."""

    micro_batches: int
    teacher: tuple[float, ...]
    forward: tuple[float, ...]
    backward: tuple[float, ...]
    teach: bool = True
    """This batch's teacher passes are still to do."""
    ahead: bool = False
    student: bool = True
    guided: bool = False
    """The student's first stage needs the teacher's last."""
    batch_wide: bool = False
    """The loss needs the teacher's output for every micro-batch."""

    @property
    def stages(self) -> int:
        return len(self.forward)

    def cost(self, task: Task) -> float:
        return {"forward": self.forward, "backward": self.backward}.get(task.kind, self.teacher)[task.stage]

    def needs(self, task: Task) -> Iterator[Task]:
        kind, micro, stage = task
        last = self.stages - 1
        if kind == "backward":
            yield Task("forward", micro, stage)
            if stage < last:
                yield Task(kind, micro, stage + 1)
        elif stage:
            yield Task(kind, micro, stage - 1)
        if kind == "forward" and self.teach:
            if stage == last or (stage == 0 and self.guided):
                yield Task("teach", micro, last)
            if stage == last and self.batch_wide:
                yield Task("teach", self.micro_batches - 1, last)

    def destination(self, task: Task) -> int | None:
        """The stage that the task's output travels to."""
        if task.kind == "backward":
            return task.stage - 1 if task.stage else None
        if task.stage < self.stages - 1:
            return task.stage + 1
        return 0 if task.kind != "forward" and self.guided else None


@dataclass(frozen=True)
class Table:
    operations: tuple[tuple[Operation, ...], ...]
    """For each stage."""
    starts: dict[Task, float]
    step_time: float
    idle_share: float
    peak_activations: int
    """The most micro-batches whose activations any stage holds at once."""


def _order(work: Work, stage: int, in_flight: int) -> list[Task]:
    """A stage's own batch: forward passes until `in_flight` are waiting, then one backward for each."""
    count = work.micro_batches
    teacher_first = work.guided or work.batch_wide or not work.student
    order = [Task("teach", micro, stage) for micro in range(count) if work.teach and teacher_first]
    for micro in range(count + in_flight if work.student else 0):
        if micro >= in_flight:
            order.append(Task("backward", micro - in_flight, stage))
        if micro < count:
            order += [Task("teach", micro, stage)] * (work.teach and not teacher_first) + [
                Task("forward", micro, stage)
            ]
    return order


def _simulate(work: Work, in_flight: list[int], patient: bool) -> dict[Task, float]:
    """Start times, in order. `ahead` passes fill gaps; if `patient`, only gaps that they are not known to overrun."""
    queues = [
        (
            _order(work, stage, in_flight[stage])[::-1],
            [Task("ahead", m, stage) for m in range(work.micro_batches) if work.ahead][::-1],
        )
        for stage in range(work.stages)
    ]
    free = [0.0] * work.stages
    starts: dict[Task, float] = {}
    ends: dict[Task, float] = {}

    def earliest(queue: list[Task]) -> float:
        return (
            max([free[queue[-1].stage], *(ends.get(need, math.inf) for need in work.needs(queue[-1]))])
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
        free[task.stage] = ends[task] = start + work.cost(task)
    return starts


def _tabulate(work: Work, starts: dict[Task, float], peak: int) -> Table:
    # A message takes its place at the moment it is made, before any task that starts then. Tasks that cost
    # nothing start and end at once, so the simulator's own order breaks the remaining ties.
    events: list[tuple[float, int, int, Task]] = []
    for number, (task, start) in enumerate(starts.items()):
        events += [(start, number, 0, task), (start + work.cost(task), number, 1, task)]
    operations: list[list[Operation]] = [[] for _ in range(work.stages)]
    for _, _, finished, task in sorted(events):
        if not finished:
            operations[task.stage].append(Operation("run", task))
        elif (destination := work.destination(task)) is not None:
            operations[task.stage].append(Operation("send", task, destination))
            operations[destination].append(Operation("receive", task, task.stage))
    step_time = max(time for time, *_ in events)
    busy = sum(map(work.cost, starts))
    return Table(tuple(map(tuple, operations)), starts, step_time, 1 - busy / (step_time * work.stages or 1), peak)


@functools.lru_cache(maxsize=32)
def table(schedule: Schedule, work: Work) -> Table:
    """No single greedy rule wins everywhere, so where there are gaps to fill, several are simulated."""
    count, stages = work.micro_batches, work.stages
    depths = [[count if schedule == "gpipe" else stages - stage for stage in range(stages)]]
    if work.ahead:  # Up to twice 1f1b's activations, which lets the gaps gather at the ends.
        depths.append([2 * (stages - stage) - 1 for stage in range(stages)])
    tables = (
        _tabulate(work, _simulate(work, [min(depth, count) for depth in in_flight], patient), min(in_flight[0], count))
        for in_flight in depths
        for patient in (True, False)[: 1 + work.ahead]
    )
    return min(tables, key=lambda candidate: candidate.step_time)
