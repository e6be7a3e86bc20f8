"""Each rank's peak memory while a ViT-L is built, saved and resumed, beside one process's.

python -m benchmarks.rank_memory SCRATCH [--plan fsdp] [--ranks 4]

The gradients are made up, so that the optimiser has its state without a pass's activations. Mapped files count.
"""

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from tutee.parallel.choose import make_plan
from tutee.parallel.launch import launch
from tutee.parallel.world import joined
from tutee.runs import checkpoints
from tutee.training.build import build_run
from tutee.training.memory import peak_resident_mb
from tutee.training.request import TrainingRequest
from tutee.training.step import TrainStep
from tutee.training.trial import resolve_trial


def peaks(folder, backbone, plan):
    request = TrainingRequest.of(method="dino", backbone=backbone, image_size=32, batch_size=8, device="cpu", plan=plan)
    found = {"imports": peak_resident_mb()}
    built = build_run(resolve_trial(request), in_parts=True)
    with joined(built.device) as world:
        train_step = TrainStep(make_plan(built.method, world, built.layout))
        found["build"] = peak_resident_mb()
        local = {name: train_step.plan.local(weight) for name, weight in train_step.trained.items()}
        train_step.optimizer.step({name: torch.ones_like(weight) for name, weight in local.items()}, 1e-3, 0.0, ())
        if plan:
            checkpoints.save_parts(folder, train_step.own_state(), checkpoints.Progress(), 1, world)
        else:
            checkpoints.save(folder, train_step.state(), checkpoints.Progress(), 1)
        found["save"] = peak_resident_mb()
        train_step.load_state(checkpoints.open_tensors(checkpoints.saved(folder)[-1]))
        found["resume"] = peak_resident_mb()
        return {name: round(max(world.gather(value))) for name, value in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch")
    parser.add_argument("--backbone", default="vit_large_patch16_224")
    parser.add_argument("--plan", nargs="+", default=["fsdp"])
    parser.add_argument("--ranks", type=int, default=4)
    given = parser.parse_args()
    for plan in (None, *given.plan):
        with tempfile.TemporaryDirectory(dir=given.scratch) as scratch:
            if plan:
                found = launch(given.ranks, peaks, Path(scratch), given.backbone, plan)
            else:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                    found = fresh.submit(peaks, Path(scratch), given.backbone, None).result()
        print(f"{plan or 'one process'}: the largest peak so far in MB: {found}", flush=True)


if __name__ == "__main__":
    main()
