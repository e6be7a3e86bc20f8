"""`tutee bench`: the input path alone, the step alone, and both together."""

import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from tutee.data.views import Batch
from tutee.engine.launch import launch
from tutee.engine.learner import Learner
from tutee.engine.memory import keeping_freed_memory, peak_resident_mb
from tutee.engine.plans.choose import make_plan
from tutee.engine.prepare import Prepared, make_feed, prepare, step_inputs
from tutee.engine.setup import Job
from tutee.engine.spans import trace
from tutee.engine.trial import perturb, trial_setup
from tutee.engine.world import World, cores, joined
from tutee.errors import InputError
from tutee.outputs.atomic import write_json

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


def _input_cpu_ms(prepared: Prepared, learner: Learner, start: int) -> float:
    """One core's time for one image, here rather than in workers so that the clock sees all of it."""
    feed, threads = make_feed(prepared.setup, learner.plan), torch.get_num_threads()
    pieces = ((step, piece) for step in itertools.count(start) for piece in range(len(feed.pieces)))
    torch.set_num_threads(1)
    feed[next(pieces)]
    images, began = 0, time.process_time()
    while (spent := time.process_time() - began) < _SECONDS / 4:
        item = next(pieces)
        feed[item]
        images += len(feed.pieces[item[1]])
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


def _advice(prepared: Prepared, result: dict[str, Any]) -> tuple[str, str]:
    runtime = prepared.setup.settings.runtime
    if (
        result["images_per_s"] < 0.85 * result["step_images_per_s"]
        and result["input_images_per_s"] < 6 * result["step_images_per_s"]
    ):
        needed = result["step_images_per_s"] * result["input_cpu_ms_per_image"] / 1000
        remedy = f"Feeding the step takes about {needed:.1f} cores. "
        if (
            prepared.workers < needed / prepared.layout.replicas
            and (prepared.workers + 1) * prepared.layout.devices < cores()
        ):
            remedy += f"Raise --workers from {prepared.workers}."
        else:
            remedy += "Give the job more cores, or store the images smaller and on a local disk."
        return ("input" if result["input_images_per_s"] < result["step_images_per_s"] else "both"), remedy
    remedies = ["leaving out --no-fast"] * (not runtime.fast) + ["--precision bf16"] * (
        runtime.precision in ("fp32", "fp64")
    )
    remedies += ["--compile"] * (not runtime.compile) + ["runtime.recompute=false"] * runtime.recompute
    return "step", f"Try {', '.join([*remedies, 'more --devices'])}, or a smaller backbone or image size."


def bench(job: Job, count: int | None = None, trace_file: Path | None = None) -> dict[str, Any]:
    """The timings. Empty on all ranks but the first."""
    if count is not None and count < 1:
        raise InputError(f"--steps must be at least 1, not {count}")
    if trace_file and not trace_file.parent.is_dir():
        raise InputError(f"{trace_file.parent} does not exist")
    prepared = prepare(trial_setup(job))
    if prepared.needs_launch:
        return launch(prepared.layout.devices, bench, job, count, trace_file)
    setup, batch_size, lines = prepared.setup, prepared.setup.settings.train.batch_size, prepared.describe()
    profile = setup.settings.monitor.profile or (3 if trace_file else 0)
    perturb(prepared.method)
    with keeping_freed_memory(prepared.device), joined(prepared.device) as world:
        learner = Learner(make_plan(prepared.method, world, prepared.layout))
        plan, middle = learner.plan, setup.timeline.steps // 2
        steps = itertools.count(middle)

        def stream() -> Iterator[tuple[Batch, Batch | None]]:
            return step_inputs(setup, plan, range(middle, sys.maxsize), prepared.workers)

        cpu_ms = _input_cpu_ms(prepared, learner, middle) if world.first else 0.0
        # Workers fill a queue while the first batch is awaited. Timing starts once it has been drained.
        inputs, queued = stream(), _WARM_UP + 2 * prepared.workers
        input_seconds, _ = _seconds_each(world, lambda: next(inputs), count and max(count, queued), queued)
        synthetic = _synthetic(next(inputs)[0])
        inputs = stream()  # Ends the workers, so that the step has the cores to itself.
        step_seconds, _ = _seconds_each(world, lambda: learner.step(next(steps), synthetic, synthetic), count)

        def both() -> None:
            with plan.spans("data"):
                batches = next(inputs)
            learner.step(next(steps), *batches)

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
            ranks, path = world.gather(plan.spans.recorded), trace_file or Path("trace.json")
            world.on_first(lambda: write_json(path, trace(ranks)))
            result["trace"] = os.fspath(path)
    result["limit"], result["advice"] = _advice(prepared, result)
    return result if world.first else {}
