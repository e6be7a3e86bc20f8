"""How a run is spread over devices. A layout that cannot work is refused before anything starts."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from tutee.config.settings import Runtime
from tutee.methods.base import Method
from tutee.parallel.pipeline.partition import Partition, partition_stages
from tutee.parallel.pipeline.schedule import ScheduleName, Workload, make_schedule
from tutee.parallel.world import RankCount, has_its_own_gpu, launched
from tutee.system.errors import InputError


@dataclass(frozen=True)
class Layout:
    """The plan's name, and how it arranges the ranks."""

    plan: str = "single"
    devices: int = 1
    depth: int = 1
    """The ranks in one pipeline, which `--stages` sets."""
    schedule: ScheduleName | None = None
    partition: Partition | None = None
    sync_steps: int = 0

    @property
    def replicas(self) -> int:
        return self.devices // self.depth

    @property
    def needs_launch(self) -> bool:
        """Whether this process has yet to start the ranks."""
        return self.devices > 1 and not launched()

    def lags(self, step: int) -> bool:
        """Whether this step learns from the teacher of the step before."""
        return self.schedule == "tspipe" and step >= self.sync_steps

    def work(self, method: Method[Any], micro_batches: int) -> Workload:
        """Return the workload of a typical step, in the middle of the run."""
        assert self.partition
        taught = method.teacher is not None
        ahead = self.schedule == "tspipe"
        runtime = method.settings.runtime
        return Workload(
            micro_batches,
            self.partition.teacher,
            self.partition.student,
            tuple(2 * cost for cost in self.partition.student),
            teach=taught and not ahead,
            ahead=taught and ahead,
            guided=bool(method.guides),
            batch_wide=method.needs_all_targets,
            previews=bool(method.coupled) and micro_batches > 1,
            split=ahead and runtime.fast and not (runtime.compile or runtime.recompute),
        )

    def describe(self, method: Method[Any]) -> dict[str, str]:
        if self.partition is None or self.schedule is None:
            if self.devices == 1:
                return {}
            return {"Plan": f"{self.plan} on {self.devices} devices"}
        settings = method.settings
        work = self.work(method, math.ceil(settings.train.batch_size / settings.micro_batch_size))
        forecast = make_schedule(self.schedule, work)
        lines = {"Plan": f"pipeline of {self.depth} stages x {self.replicas} replicas, {self.schedule}"}
        costs = [
            teacher + 3 * student
            for teacher, student in zip(self.partition.teacher, self.partition.student, strict=True)
        ]
        for rank, cost in enumerate(costs):
            held = [name for name, place in self.partition.ranks.items() if place == rank]
            lines[f"Stage {rank}"] = f"{_describe_stages(held)} ({cost / sum(costs):.0%} of the work)"
        lines["Forecast"] = (
            f"simulated: {self.depth * (1 - forecast.idle_share):.2f}x one device, {forecast.idle_share:.0%} idle, "
            f"activations of {forecast.peak_activations} of {work.micro_batches} micro-batches at the peak"
        )
        if work.micro_batches < self.depth:
            lines["Forecast"] += "; a smaller --micro-batch-size would fill the pipeline"
        return lines


def _describe_stages(names: list[str]) -> str:
    """Name the first and the last of a rank's trained stages, and likewise of its frozen teacher's."""
    trained = [name for name in names if not name.startswith("frozen")]
    frozen = [name for name in names if name.startswith("frozen")]
    ranges = []
    for group in (trained, frozen):
        if len(group) == 1:
            ranges.append(group[0])
        elif group:
            ranges.append(f"{group[0]} to {group[-1]}")
    return " and ".join(ranges)


def _count_ranks(runtime: Runtime) -> RankCount:
    """Return the number of ranks that a launcher started, or else the number that the settings ask for."""
    ranks = launched()
    if ranks is None:
        devices = runtime.devices or 1
        ranks = RankCount(total=devices, local=devices)
    if runtime.devices not in (None, ranks.total, ranks.local):
        raise InputError(f"--devices is {runtime.devices}, but the launcher started {ranks.total} ranks; leave it out")
    return ranks


def _requested_plan(runtime: Runtime) -> str | None:
    """Return the plan that the settings name or imply, if any."""
    pipeline_settings = [name for name in ("stages", "schedule", "cut") if getattr(runtime, name)]
    if not pipeline_settings:
        return runtime.plan
    if runtime.plan and runtime.plan != "pipeline":
        raise InputError(f"runtime.{pipeline_settings[0]} is for --plan pipeline, not {runtime.plan}")
    return "pipeline"


def _check_device(device: torch.device, local_ranks: int) -> None:
    """Refuse a device that cannot serve several ranks."""
    if device.type == "mps" or device.index is not None:
        raise InputError(f"several ranks need --device cpu or cuda, not {device}; CUDA_VISIBLE_DEVICES picks the GPUs")
    if device.type == "cuda" and local_ranks > torch.cuda.device_count() and not has_its_own_gpu():
        raise InputError(f"{local_ranks} ranks need as many GPUs, and torch sees {torch.cuda.device_count()}")


def arrange_ranks(runtime: Runtime, device: torch.device) -> Layout:
    """Return the part of a layout that needs no network: its plan, its ranks and the depth of a pipeline."""
    ranks = _count_ranks(runtime)
    plan = _requested_plan(runtime)
    if ranks.total == 1:
        if plan:
            raise InputError(f"--plan {plan} needs two devices or more; give --devices, or leave the plan out")
        return Layout()
    _check_device(device, ranks.local)
    if plan != "pipeline":
        return Layout(plan or "ddp", ranks.total)
    depth = runtime.stages or ranks.total
    if depth < 2 or ranks.total % depth:
        raise InputError(f"--stages {depth} must be at least 2 and divide the {ranks.total} devices")
    return Layout(plan, ranks.total, depth)


def plan_layout(method: Method[Any], device: torch.device) -> Layout:
    """Return the whole layout, with a pipeline's schedule and its cuts through the method's networks."""
    settings = method.settings
    runtime = settings.runtime
    layout = arrange_ranks(runtime, device)
    for name, size in (("batch", settings.train.batch_size), ("micro-batch", settings.micro_batch_size)):
        if size % layout.replicas:
            raise InputError(
                f"the {name} size {size} cannot be split evenly over {layout.replicas} data-parallel ranks"
            )
    if layout.plan != "pipeline":
        return layout
    exact_ahead = method.teacher is not None and not method.has_ema_teacher
    schedule = runtime.schedule or ("tspipe" if exact_ahead else "1f1b")
    return replace(
        layout, schedule=schedule, partition=partition_stages(method, layout.depth), sync_steps=runtime.sync_steps
    )
