"""One check: python -m benchmarks.gpu_check.checks DEVICE NAME ARGUMENT... Its findings go to the file $RESULT."""

import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch
from torch import distributed as dist

import tutee
from tests import support
from tutee.parallel.choose import make_plan
from tutee.parallel.layout import Layout
from tutee.parallel.pipeline.partition import partition_stages
from tutee.parallel.world import World
from tutee.training.build import step_inputs
from tutee.training.step import TrainStep


def align(device, scratch, how, precisions, methods):

    def one(method, precision):
        torch.compiler.reset()
        settings = support.tiny(method, {"runtime.device": device})
        found = tutee.align(settings=settings, precision=precision, compile=how == "compiled", steps=2)
        assert found["aligned"], [row for row in found["rows"] if not row["ok"]][:3]

    pairs = itertools.product(methods.split(","), precisions.split(","))
    return {f"{method} {precision}": functools.partial(one, method, precision) for method, precision in pairs}


def plans(device, scratch):
    """Each plan's own code and collectives, in a job of one rank, against no plan at all."""
    images, place = support.write_images(scratch / "images", 24), torch.device(device, 0 if device == "cuda" else None)
    dist.init_process_group("nccl" if device == "cuda" else "gloo", f"file://{scratch}/store", rank=0, world_size=1)
    world = World(place, dist.new_group(backend="gloo"))

    def trained(name, precision):
        resolved = support.resolved_for(images, support.tiny("dinov2-sinkhorn", {"runtime.precision": precision}))
        method, layout = support.perturbed_method(resolved), Layout(name)
        if name in ("gpipe", "1f1b"):
            layout = Layout("pipeline", schedule=name, partition=partition_stages(method, 1))
        train_step, steps = TrainStep(make_plan(method, world, layout)), range(3, 6)
        for step, inputs in zip(steps, step_inputs(resolved, train_step.plan, steps, 0), strict=True):
            assert not train_step.step(step, *inputs).skipped
        return train_step.state()

    def one(name):
        support.assert_same(trained(name, "fp64"), trained("single", "fp64"), 1e-8)
        trained(name, "bf16")

    return {name: functools.partial(one, name) for name in ("ddp", "fsdp", "gpipe", "1f1b")}


def resume(device, scratch):
    images = support.write_images(scratch / "images", 24)

    def one(name, method, *more):
        own = {"runtime.device": device, "runtime.workers": 1, "train.steps": 60, "checkpoint.every": 4}
        settings, run = support.tiny(method, own, *more), scratch / name
        with subprocess.Popen(support.command("pretrain", images, "--out", run, *support.flags(settings))) as process:
            while process.poll() is None and not list(run.glob("checkpoints/step-*")):
                time.sleep(0.005)
            process.kill()
        assert process.returncode < 0 and not (run / "backbone").exists(), "it was not killed while it trained"
        for folder in (run, scratch / f"{name}-whole"):
            support.pretrain(images, folder, settings)
        support.assert_same(support.final_state(run), support.final_state(scratch / f"{name}-whole"))

    return {"vit": lambda: one("vit", "dino"), "resnet": lambda: one("resnet", "byol", support.RESNET)}


def main(device, name, *arguments):
    findings = {}
    with tempfile.TemporaryDirectory() as scratch:
        for case, check in globals()[name](device, Path(scratch), *arguments).items():
            try:
                check()
                findings[case] = "passed"
            except Exception:
                findings[case] = traceback.format_exc()[-2000:]
            Path(os.environ["RESULT"]).write_text(json.dumps(findings))
    if dist.is_initialized():
        dist.destroy_process_group()
    sys.exit(set(findings.values()) != {"passed"})


if __name__ == "__main__":
    main(*sys.argv[1:])
