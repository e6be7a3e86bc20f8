"""Two ranks of one thread each: layer-wise model parallelism, gpipe, 1f1b, tspipe and ddp side by side.

python benchmarks/pipeline.py [--rounds 5]
"""

import argparse
import itertools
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

BATCH = 128
MICRO = 16
SIZE = 96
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


class Contender:
    """One case, built and warmed up, with its measurements."""

    def __init__(self, world, options):
        request = TrainingRequest.of(backbone="vit_tiny_patch16_224", image_size=SIZE, batch_size=BATCH, **options)
        self.built = build_run(resolve_trial(request))
        perturb(self.built.method)
        self.world = world
        self.plan = make_plan(self.built.method, world, self.built.layout)
        self.train_step = TrainStep(self.plan)
        self.batch = next(make_loader(self.built.resolved, self.plan).batches(range(1), 0, world.device))
        self.step_numbers = itertools.count(500)
        self.seconds = []
        self.step()
        self.megabytes = world.gather(round(self.held_mb() + peak_tensor_mb(self.step)))

    def step(self):
        self.train_step.step(next(self.step_numbers), self.batch, self.batch)

    def time_a_step(self):
        self.world.gather(None)
        start = time.perf_counter()
        self.step()
        self.seconds.append(max(self.world.gather(time.perf_counter() - start)))

    def held_mb(self):
        weights = [*self.plan.student.parameters(), *self.plan.teacher.parameters()]
        return sum(tensor.nbytes for tensor in (*weights, *self.train_step.optimizer.state().values())) / 2**20

    def forecast(self):
        """Return the simulator's time for a step, in counted operations, or None if this is no pipeline."""
        layout = self.built.layout
        if not layout.partition:
            return None
        work = layout.work(self.built.method, len(self.plan.micro_batches))
        return make_schedule(layout.schedule, work).step_time * self.plan.settings.micro_batch_size

    def speed_against(self, other):
        return statistics.median(theirs / own for own, theirs in zip(self.seconds, other.seconds, strict=True))


def compare(world, options, rounds):
    contenders = {name: Contender(world, options | case) for name, case in CASES.items()}
    for _ in range(rounds):  # In turn, so that a slow spell of the machine hits all alike.
        for contender in contenders.values():
            contender.time_a_step()
    if world.first:
        print_table(options["method"], contenders)


def print_table(method, contenders):
    layer_wise = contenders["layer-wise"]
    # The simulator counts operations. The layer-wise case turns them into seconds.
    unit = statistics.median(layer_wise.seconds) / layer_wise.forecast()
    print(f"\n{method:11} s a step  x layer-wise  x gpipe  simulated s  tensor MB by rank")
    for name, contender in contenders.items():
        forecast = contender.forecast()
        simulated = f"{forecast * unit:.3f}" if forecast else ""
        print(
            f"{name:11}{statistics.median(contender.seconds):9.3f}{contender.speed_against(layer_wise):14.2f}"
            f"{contender.speed_against(contenders['gpipe']):9.2f}{simulated:>13}  {contender.megabytes}",
            flush=True,
        )


def on_ranks(teacher, rounds):
    cpu = torch.device("cpu")
    with keeping_freed_memory(cpu), joined(cpu) as world:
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
