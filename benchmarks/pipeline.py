"""Two ranks of one thread each: layer-wise model parallelism, gpipe, 1f1b, tspipe and ddp side by side.

python benchmarks/pipeline.py [--rounds 5]
"""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"

import torch

from tutee.data.preprocess import Preprocessing
from tutee.model_io.timm_folder import write_timm_folder
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import fitted
from tutee.parallel.choose import make_plan
from tutee.parallel.launch import launch
from tutee.parallel.pipeline.schedule import make_schedule
from tutee.parallel.world import joined
from tutee.system.allocator import keeping_freed_memory
from tutee.training.build import build_run, make_loader
from tutee.training.request import TrainingRequest
from tutee.training.step import TrainStep
from tutee.training.trial import perturb, resolve_trial

BATCH, MICRO, SIZE = 128, 16, 96
CASES = {
    "layer-wise": {"schedule": "gpipe", "micro_batch_size": BATCH},
    "gpipe": {"schedule": "gpipe", "micro_batch_size": MICRO},
    "1f1b": {"schedule": "1f1b", "micro_batch_size": MICRO},
    "tspipe": {"schedule": "tspipe", "micro_batch_size": MICRO},
    "ddp": {"plan": "ddp", "micro_batch_size": 2 * MICRO},
}


def peak_tensor_mb(step):
    """The most that one step allocates on top of what was live before it."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda e: e.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak / 2**20


def compare(world, options, rounds):
    steps, forecasts, memory = {}, {}, {}
    for name, case in CASES.items():
        request = TrainingRequest.of(
            backbone="vit_tiny_patch16_224", image_size=SIZE, batch_size=BATCH, **options, **case
        )
        built = build_run(resolve_trial(request))
        perturb(built.method)
        train_step, layout = TrainStep(make_plan(built.method, world, built.layout)), built.layout
        batch, numbers = (
            next(make_loader(built.resolved, train_step.plan).batches(range(1), 0, world.device)),
            iter(range(500, 999)),
        )
        steps[name] = lambda train_step=train_step, batch=batch, numbers=numbers: train_step.step(
            next(numbers), batch, batch
        )
        steps[name]()
        held = sum(
            w.nbytes for network in (train_step.plan.student, train_step.plan.teacher) for w in network.parameters()
        )
        held += sum(x.nbytes for x in train_step.optimizer.state().values())
        memory[name] = world.gather(round(held / 2**20 + peak_tensor_mb(steps[name])))
        if layout.partition:
            work = layout.work(built.method, len(train_step.plan.micro_batches))
            forecasts[name] = make_schedule(layout.schedule, work).step_time * case["micro_batch_size"]
    times = {name: [] for name in CASES}
    for _ in range(rounds):  # In turn, so that a slow spell of the machine hits all alike.
        for name, step in steps.items():
            world.gather(None)
            start = time.perf_counter()
            step()
            times[name].append(max(world.gather(time.perf_counter() - start)))
    if world.first:
        # The simulator counts operations. The layer-wise case turns them into seconds.
        unit = statistics.median(times["layer-wise"]) / forecasts["layer-wise"]
        print(f"\n{options['method']:11} s a step  x layer-wise  x gpipe  simulated s  tensor MB by rank")
        for name, measured in times.items():
            ratios = [
                statistics.median(b / a for a, b in zip(measured, times[base], strict=True))
                for base in ("layer-wise", "gpipe")
            ]
            simulated = f"{forecasts[name] * unit:.3f}" if name in forecasts else ""
            print(
                f"{name:11}{statistics.median(measured):9.3f}{ratios[0]:14.2f}{ratios[1]:9.2f}"
                f"{simulated:>13}  {memory[name]}",
                flush=True,
            )


def on_ranks(teacher, rounds):
    with keeping_freed_memory(cpu := torch.device("cpu")), joined(cpu) as world:
        compare(world, {"method": "byol"}, rounds)
        compare(world, {"method": "distill", "teacher": teacher}, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as teacher:  # A ViT-S; its speed does not depend on its weights.
        architecture = fitted(Architecture("vit_small_patch16_224"), (SIZE, SIZE), 3)
        preprocessing = Preprocessing((SIZE, SIZE), (0.5,) * 3, (0.5,) * 3)
        write_timm_folder(Path(teacher), architecture, architecture.create().state_dict(), preprocessing)
        launch(2, on_ranks, teacher, rounds)


if __name__ == "__main__":
    main()
