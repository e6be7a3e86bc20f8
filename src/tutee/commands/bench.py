"""`tutee bench`: the input path alone, the step alone, and both together."""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tutee.data.augment.views import Batch
from tutee.parallel.choose import make_plan
from tutee.parallel.launch import launch
from tutee.parallel.spans import trace
from tutee.parallel.world import World, joined
from tutee.request import Request
from tutee.system.allocator import keeping_freed_memory
from tutee.system.devices import cores
from tutee.system.errors import InputError
from tutee.system.files import strict_json
from tutee.system.outputs import OutputFile
from tutee.training.build import BuiltRun, build_run, make_loader, step_inputs
from tutee.training.memory import peak_resident_mb
from tutee.training.step import TrainStep
from tutee.training.trial import perturb, resolve_trial

_SECONDS = 4.0  # For each of the three timings, unless the number of steps is given.
_WARM_UP = 2


def _seconds_each(
    world: World, work: Callable[[], Any], count: int | None, warm_up: int = _WARM_UP
) -> tuple[float, int]:
    """The slowest rank's time for one call, and how many calls were timed."""

    def timed(calls: int) -> float:
        world.gather(None)
        start = time.perf_counter()
        for _ in range(calls):
            work()
        if world.device.type != "cpu":
            torch.accelerator.synchronize()
        return max(world.gather(time.perf_counter() - start)) / calls

    timed(warm_up - 1)
    once = timed(1)
    count = count or min(200, max(3, round(_SECONDS / max(once, 1e-6))))
    return timed(count), count


def _input_cpu_ms(built: BuiltRun, train_step: TrainStep, start: int) -> float:
    """One core's time for one image, here rather than in workers so that the clock sees all of it."""
    loader, threads = make_loader(built.resolved, train_step.plan), torch.get_num_threads()
    pieces = ((step, piece) for step in itertools.count(start) for piece in range(len(loader.pieces)))
    torch.set_num_threads(1)
    loader[next(pieces)]
    images, began = 0, time.process_time()
    while (spent := time.process_time() - began) < _SECONDS / 4:
        item = next(pieces)
        loader[item]
        images += len(loader.pieces[item[1]])
    torch.set_num_threads(threads)
    return 1000 * spent / images


def _synthetic(batch: Batch) -> Batch:
    generator = torch.Generator().manual_seed(0)
    noise = {name: torch.rand(x.shape, generator=generator) for name, x in batch.pixels.items()}
    pixels = {
        name: (noise[name] * (255 if x.dtype == torch.uint8 else 1)).to(x.dtype).to(x.device)
        for name, x in batch.pixels.items()
    }
    return Batch(pixels, batch.colour, batch.largest_sigma)


def _peak_memory_mb(device: torch.device) -> float | None:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return peak_resident_mb()


def _advice(built: BuiltRun, result: dict[str, Any]) -> tuple[str, str]:
    runtime = built.resolved.settings.runtime
    if (
        result["images_per_s"] < 0.85 * result["step_images_per_s"]
        and result["input_images_per_s"] < 6 * result["step_images_per_s"]
    ):
        needed = result["step_images_per_s"] * result["input_cpu_ms_per_image"] / 1000
        remedy = f"Feeding the step takes about {needed:.1f} cores. "
        if built.workers < needed / built.layout.replicas and (built.workers + 1) * built.layout.devices < cores():
            remedy += f"Raise --workers from {built.workers}."
        else:
            remedy += "Give the job more cores, or store the images smaller and on a local disk."
        return ("input" if result["input_images_per_s"] < result["step_images_per_s"] else "both"), remedy
    applies = {
        "leaving out --no-fast": not runtime.fast,
        "--precision bf16": runtime.precision in ("fp32", "tf32", "fp64"),
        "--compile": not runtime.compile,
        "runtime.recompute=false": runtime.recompute,
    }
    remedies = [remedy for remedy, applying in applies.items() if applying]
    return "step", f"Try {', '.join([*remedies, 'more --devices'])}, or a smaller backbone or image size."


def _write_trace(output: OutputFile, events: Any) -> None:
    with output.claimed(), output.writing() as draft:
        draft.write_text(strict_json(events))


def bench(request: Request, count: int | None = None, trace_file: Path | None = None) -> dict[str, Any]:
    """The timings. Empty on all ranks but the first."""
    if count is not None and count < 1:
        raise InputError(f"--steps must be at least 1, not {count}")
    output = OutputFile(trace_file or Path("trace.json"), "bench", request.overwrite, "--trace")
    if trace_file or request.asked("monitor.profile"):
        output.check()
    built = build_run(resolve_trial(request))
    if built.needs_launch:
        return launch(built.layout.devices, bench, request, count, trace_file)
    resolved, batch_size, lines = built.resolved, built.resolved.settings.train.batch_size, built.describe()
    profile = resolved.settings.monitor.profile or (3 if trace_file else 0)
    perturb(built.method)
    with keeping_freed_memory(built.device), joined(built.device) as world:
        train_step = TrainStep(make_plan(built.method, world, built.layout))
        plan, middle = train_step.plan, resolved.timeline.steps // 2
        steps = itertools.count(middle)

        def stream() -> Iterator[tuple[Batch, Batch | None]]:
            return step_inputs(resolved, plan, range(middle, sys.maxsize), built.workers)

        cpu_ms = _input_cpu_ms(built, train_step, middle) if world.first else 0.0
        # Workers fill a queue while the first batch is awaited. Timing starts once it has been drained.
        inputs, queued = stream(), _WARM_UP + 2 * built.workers
        input_seconds, _ = _seconds_each(world, lambda: next(inputs), count and max(count, queued), queued)
        synthetic = _synthetic(next(inputs)[0])
        inputs = stream()  # Ends the workers, so that the step has the cores to itself.
        step_seconds, _ = _seconds_each(world, lambda: train_step.step(next(steps), synthetic, synthetic), count)

        def both() -> None:
            with plan.spans("data"):
                batches = next(inputs)
            train_step.step(next(steps), *batches)

        for _ in range(queued if input_seconds > step_seconds else 1):
            both()
        plan.spans.read(1)
        seconds, timed = _seconds_each(world, both, count)
        result: dict[str, Any] = {
            "input_cpu_ms_per_image": cpu_ms,
            "input_images_per_s": batch_size / input_seconds,
            "step_images_per_s": batch_size / step_seconds,
            "images_per_s": batch_size / seconds,
            "peak_memory_mb": max(world.gather(_peak_memory_mb(world.device) or 0)) or None,
            "phases_ms": {name.removesuffix("_ms"): ms for name, ms in plan.spans.read(timed + _WARM_UP).items()},
            "setup": lines,
        }
        if profile:
            plan.spans.recorded = []
            for _ in range(profile):
                both()
            ranks = world.gather(plan.spans.recorded)
            world.on_first(lambda: _write_trace(output, trace(ranks)))
            result["trace"] = os.fspath(output.path)
    result["limit"], result["advice"] = _advice(built, result)
    return result if world.first else {}
