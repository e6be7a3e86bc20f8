"""Dividing a method's stages among the ranks of a pipeline."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from tutee.methods.base import Method, sample_views
from tutee.nets.stage import Context, Flow, Network, spare_buffers
from tutee.system.errors import InputError, unknown

# Norms and activations cost time without multiplying; this many operations for each output element stand for them.
_ELEMENT_COST = 200


@dataclass(frozen=True)
class Partition:
    """Which rank holds each stage, and the work that each rank then has."""

    ranks: dict[str, int]
    """The rank of each stage, by name. An EMA teacher's stage shares its student's name, and so its rank."""
    teacher: tuple[float, ...]
    """Forward cost on each rank."""
    student: tuple[float, ...]


def balanced(costs: Sequence[float], parts: int, loads: Sequence[float] | None = None) -> list[int]:
    """Cut the items into contiguous parts so that the costliest is as cheap as it can be, and return each one's part.

    On top of existing `loads` a part may stay empty; otherwise each gets an item.
    """
    sums = [0.0, *itertools.accumulate(costs)]
    least = 0 if loads else 1

    @functools.cache
    def best(start: int, part: int) -> tuple[float, tuple[int, ...]]:
        if part == parts:
            return (0.0 if start == len(costs) else np.inf), ()
        options: list[tuple[float, tuple[int, ...]]] = [(np.inf, ())]
        for stop in range(start + least, len(costs) + 1):
            worst, rest = best(stop, part + 1)
            load = sums[stop] - sums[start] + (loads[part] if loads else 0)
            options.append((max(worst, load), (part,) * (stop - start) + rest))
        return min(options)

    return list(best(0, 0)[1])


@torch.no_grad()
def _costs(network: Network, flow: Flow, context: Context, fast: bool) -> tuple[dict[str, float], Flow]:
    """Return each stage's cost and the network's output. Costs are counted, not timed, so all ranks agree on them."""
    costs = dict.fromkeys((stage.name for stage in network.stages), 0.0)
    with spare_buffers(network):
        for stage in network.stages:
            if not (stage.unused and fast):
                with FlopCounterMode(display=False) as counter:
                    flow = stage(flow, context)
                written = sum(flow[name].numel() for name in stage.written)
                costs[stage.name] = counter.get_total_flops() + _ELEMENT_COST * written
    return costs, flow


def _by_hand(names: list[str], starts: Sequence[str], parts: int) -> list[int]:
    for start in starts:
        if start not in names:
            raise unknown("stage in runtime.cut", start, names)
    places = [names.index(start) for start in starts]
    if len(places) != parts - 1 or places != sorted(set(places) - {0}):
        raise InputError(f"runtime.cut must name, in order, the first stage of each of the {parts - 1} later ranks")
    return [sum(place <= number for place in places) for number in range(len(names))]


def partition_stages(method: Method[Any], parts: int) -> Partition:
    runtime = method.settings.runtime
    teacher = method.teacher or Network([])
    if len(method.student.stages) < parts:
        raise InputError(
            f"{method.name} on this backbone has {len(method.student.stages)} stages, too few for {parts} ranks"
        )
    views = sample_views(method)
    context = Context(0, 0, np.arange(2), torch.device("cpu"))
    teacher_input = method.teacher_input(views, context) if method.teacher else {}
    taught, target = _costs(teacher, teacher_input, context, runtime.fast)
    guide = {name: target[name] for name in method.guides}
    learnt, _ = _costs(method.student, method.student_input(views, guide, context), context, runtime.fast)
    totals = {name: 3 * cost + taught.get(name, 0) for name, cost in learnt.items()}  # Backward costs two forwards.
    if runtime.cut:
        placed = _by_hand(list(totals), runtime.cut, parts)
    else:
        placed = balanced(list(totals.values()), parts)
    ranks = dict(zip(totals, placed, strict=True))

    ranks |= {stage.name: ranks[stage.beside] for stage in teacher.stages if stage.beside}

    def on_each(costs: dict[str, float]) -> tuple[float, ...]:
        return tuple(float(sum(cost for name, cost in costs.items() if ranks[name] == rank)) for rank in range(parts))

    frozen = {name: cost for name, cost in taught.items() if name not in ranks}
    ranks |= zip(frozen, balanced(list(frozen.values()), parts, on_each(totals)), strict=True)
    return Partition(ranks, on_each(taught), on_each(learnt))
