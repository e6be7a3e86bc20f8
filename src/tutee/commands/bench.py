"""`tutee bench`: the input path alone, the step alone, and both together."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from tutee.data.augment.views import Batch
from tutee.parallel.choose import make_plan
from tutee.parallel.launch import launch
from tutee.parallel.spans import trace
from tutee.parallel.world import World, joined
from tutee.system.allocator import keeping_freed_memory
from tutee.system.devices import cores
from tutee.system.errors import InputError
from tutee.system.files import strict_json
from tutee.system.outputs import OutputFile
from tutee.training.build import BuiltRun, StepInputs, build_run, make_loader, step_inputs
from tutee.training.clock import time_after_device
from tutee.training.description import describe
from tutee.training.memory import peak_resident_mb
from tutee.training.request import TrainingRequest
from tutee.training.step import TrainStep
from tutee.training.trial import perturb, resolve_trial

Limit = Literal["input", "step", "both"]

_SECONDS = 4.0  # For each of the three timings, unless the number of steps is given.
_WARM_UP = 2
_TRACED_STEPS = 3


@dataclass(frozen=True)
class Speeds:
    """How fast a set-up is. Rates count the images of all ranks."""

    input_cpu_ms_per_image: float
    input_images_per_s: float
    step_images_per_s: float
    images_per_s: float
    """Of the input path and the step together."""
    peak_memory_mb: float | None
    phases_ms: dict[str, float]


@dataclass(frozen=True)
class Benchmark:
    """The speeds of a set-up, and what holds it back."""

    speeds: Speeds
    setup: dict[str, str]
    """The lines of its plan, by their headings."""
    limit: Limit
    advice: str
    trace: Path | None


class _Timing(NamedTuple):
    """The slowest rank's time for one call, and how many calls were timed."""

    seconds: float
    calls: int


def bench(request: TrainingRequest, steps: int | None = None, trace_file: Path | None = None) -> Benchmark | None:
    """Time so many `steps`, or as many as take a few seconds. Only the first rank gets a result."""
    if steps is not None and steps < 1:
        raise InputError(f"--steps must be at least 1, not {steps}")
    traced_steps = request.given.monitor.profile
    if trace_file and not traced_steps:
        traced_steps = _TRACED_STEPS
    output = OutputFile(trace_file or Path("trace.json"), "bench", request.overwrite, "--trace")
    if traced_steps:
        output.check()

    built = build_run(resolve_trial(request))
    if built.needs_launch:
        return launch(built.layout.devices, bench, request, steps, trace_file)
    setup = describe(built)
    perturb(built.method)
    with keeping_freed_memory(built.device), joined(built.device) as world:
        timer = _Timer(built, world, steps)
        speeds = timer.measure()
        if traced_steps:
            timer.write_trace(traced_steps, output)
    if not world.first:
        return None

    limit = _limit(speeds)
    advice = _advice_on_step(built) if limit == "step" else _advice_on_input(built, speeds)
    return Benchmark(speeds, setup, limit, advice, trace=output.path if traced_steps else None)


class _Timer:
    """One rank's part in the timings, which run from the middle of the run on."""

    def __init__(self, built: BuiltRun, world: World, timed_steps: int | None) -> None:
        self._built = built
        self._world = world
        self._timed_steps = timed_steps
        self._plan = make_plan(built.method, world, built.layout)
        self._train_step = TrainStep(self._plan)
        self._middle = built.resolved.timeline.steps // 2
        self._steps = itertools.count(self._middle)
        self._inputs = self._new_inputs()
        # Workers fill a queue while the first batch is awaited. Timing starts once it has been drained.
        self._queued = _WARM_UP + 2 * built.workers

    def _new_inputs(self) -> Iterator[StepInputs]:
        return step_inputs(self._built.resolved, self._plan, range(self._middle, sys.maxsize), self._built.workers)

    def measure(self) -> Speeds:
        cpu_ms = self._input_cpu_ms() if self._world.first else 0.0
        input_calls = max(self._timed_steps, self._queued) if self._timed_steps else None
        input_alone = self._time(lambda: next(self._inputs), input_calls, warm_up=self._queued)

        batch, _ = next(self._inputs)
        noise = _noise_like(batch)
        self._inputs = self._new_inputs()  # This ends the workers, so that the step has the cores to itself.
        step_alone = self._time(lambda: self._train_step.step(next(self._steps), noise, noise), self._timed_steps)

        for _ in range(self._queued if input_alone.seconds > step_alone.seconds else 1):
            self._fetch_and_step()
        self._plan.spans.read(1)
        together = self._time(self._fetch_and_step, self._timed_steps)
        phases = self._plan.spans.read(together.calls + _WARM_UP)

        batch_size = self._built.resolved.settings.train.batch_size
        return Speeds(
            input_cpu_ms_per_image=cpu_ms,
            input_images_per_s=batch_size / input_alone.seconds,
            step_images_per_s=batch_size / step_alone.seconds,
            images_per_s=batch_size / together.seconds,
            peak_memory_mb=max(self._world.gather(_peak_memory_mb(self._world.device) or 0)) or None,
            phases_ms={name.removesuffix("_ms"): ms for name, ms in phases.items()},
        )

    def write_trace(self, steps: int, output: OutputFile) -> None:
        self._plan.spans.recorded = []
        for _ in range(steps):
            self._fetch_and_step()
        ranks = self._world.gather(self._plan.spans.recorded)

        def write() -> None:
            with output.claimed(), output.writing() as draft:
                draft.write_text(strict_json(trace(ranks)))

        self._world.on_first(write)

    def _fetch_and_step(self) -> None:
        with self._plan.spans("data"):
            batch, upcoming = next(self._inputs)
        self._train_step.step(next(self._steps), batch, upcoming)

    def _time(self, work: Callable[[], Any], calls: int | None, warm_up: int = _WARM_UP) -> _Timing:
        for _ in range(warm_up - 1):
            work()
        once = self._seconds_each(work, 1)  # The last call of the warm-up shows how many to time.
        calls = calls or min(200, max(3, round(_SECONDS / max(once, 1e-6))))
        return _Timing(self._seconds_each(work, calls), calls)

    def _seconds_each(self, work: Callable[[], Any], calls: int) -> float:
        world = self._world
        world.gather(None)
        began = time_after_device(world.device)
        for _ in range(calls):
            work()
        return max(world.gather(time_after_device(world.device) - began)) / calls

    def _input_cpu_ms(self) -> float:
        """Return one core's time for one image. It is spent here and not in workers, so that the clock sees it all."""
        loader = make_loader(self._built.resolved, self._plan)
        pieces = ((step, piece) for step in itertools.count(self._middle) for piece in range(len(loader.pieces)))
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        loader[next(pieces)]

        images = 0
        began = time.process_time()
        while time.process_time() - began < _SECONDS / 4:
            step, piece = next(pieces)
            loader[step, piece]
            images += len(loader.pieces[piece])
        seconds = time.process_time() - began
        torch.set_num_threads(threads)
        return 1000 * seconds / images


def _noise_like(batch: Batch) -> Batch:
    generator = torch.Generator().manual_seed(0)
    noise = {}
    for name, pixels in batch.pixels.items():
        white = 255 if pixels.dtype == torch.uint8 else 1
        noise[name] = (white * torch.rand(pixels.shape, generator=generator)).to(pixels.dtype).to(pixels.device)
    return Batch(noise, batch.colour, batch.largest_sigma)


def _peak_memory_mb(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return peak_resident_mb()


def _limit(speeds: Speeds) -> Limit:
    is_held_back = speeds.images_per_s < 0.85 * speeds.step_images_per_s
    input_could_be_why = speeds.input_images_per_s < 6 * speeds.step_images_per_s
    if not (is_held_back and input_could_be_why):
        return "step"
    return "input" if speeds.input_images_per_s < speeds.step_images_per_s else "both"


def _advice_on_input(built: BuiltRun, speeds: Speeds) -> str:
    cores_needed = speeds.step_images_per_s * speeds.input_cpu_ms_per_image / 1000
    finding = f"Feeding the step takes about {cores_needed:.1f} cores."
    has_few_workers = built.workers < cores_needed / built.layout.replicas
    has_spare_cores = (built.workers + 1) * built.layout.devices < cores()
    if has_few_workers and has_spare_cores:
        return f"{finding} Raise --workers from {built.workers}."
    return f"{finding} Give the job more cores, or store the images smaller and on a local disk."


def _advice_on_step(built: BuiltRun) -> str:
    runtime = built.resolved.settings.runtime
    remedies = []
    if not runtime.fast:
        remedies.append("leaving out --no-fast")
    if runtime.precision in ("fp32", "tf32", "fp64"):
        remedies.append("--precision bf16")
    if not runtime.compile:
        remedies.append("--compile")
    if runtime.recompute:
        remedies.append("runtime.recompute=false")
    remedies.append("more --devices")
    return f"Try {', '.join(remedies)}, or a smaller backbone or image size."
