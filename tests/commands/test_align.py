"""Clean set-ups align, and planted faults are found where they are."""

import contextlib
import json
from unittest import mock

import pytest
import torch
from torch import nn

import tutee
from tests.support import METHODS, RESNET, flags, heavy_but, tiny
from tutee.cli.main import run
from tutee.commands.align.record import Record
from tutee.commands.align.replay import check_record
from tutee.commands.align.run import record_steps
from tutee.parallel.loss_accumulator import LossAccumulator
from tutee.parallel.plan import Plan
from tutee.training import optimizers
from tutee.training.request import TrainingRequest

WIDE = {"backbone.args": {"embed_dim": 192, "depth": 3, "num_heads": 3}, "runtime.micro_batch_size": 4}


def first_divergence(settings):
    return tutee.align(settings=settings, steps=2).get("first_divergence")


@pytest.mark.parametrize("method", METHODS)
def test_every_method_aligns_in_fp32(images, method):
    result = tutee.align(images, settings=tiny(method), steps=2)
    assert result["aligned"], result["first_divergence"]
    assert {"views", "student", "loss", "gradient", "updated"} <= {
        row["name"].partition("/")[0] for row in result["rows"]
    }


@pytest.mark.parametrize("method", ["dino", "hpm"])
@pytest.mark.parametrize(
    "runtime",
    [
        {"runtime.micro_batch_size": 3},
        {"runtime.precision": "bf16"},
        {"runtime.precision": "fp16"},
        {"runtime.precision": "fp64"},
    ],
    ids=str,
)
def test_accumulation_and_precisions_align(method, runtime):
    assert first_divergence(tiny(method, runtime)) is None


def test_a_resnet_aligns():
    assert first_divergence(tiny("byol", RESNET, {"views.size": 32})) is None


@pytest.mark.soak
def test_compiled_stages_align():
    assert first_divergence(tiny("dino", {"runtime.compile": True, "views.local_crops": 0})) is None


@pytest.mark.heavy
@pytest.mark.parametrize("method", heavy_but(["dino", "hpm"], soak=["hpm"]))
@pytest.mark.parametrize("plan", ["plan=ddp", "plan=fsdp", "schedule=gpipe", "schedule=1f1b", "schedule=tspipe"])
def test_every_plan_aligns(two_ranks, method, plan):
    name, value = plan.split("=")
    assert two_ranks(first_divergence, tiny(method, {f"runtime.{name}": value, "runtime.micro_batch_size": 4})) is None


def in_block(change):
    place = Plan.place

    def planted(self, network):
        for stage in network.stages:
            if stage.name == "backbone.blocks.1" and network.role == "student":
                change(stage.chain[0])
        return place(self, network)

    return mock.patch.object(Plan, "place", planted)


def ema_per_micro_batch():
    score = Plan.score

    def planted(self, output, *rest):
        if "local" in output:
            student, teacher = self.student.weights(), self.teacher.weights()
            optimizers.ema_update([w.data for w in teacher.values()], [student[n].data for n in teacher], 0.996, True)
        return score(self, output, *rest)

    return mock.patch.object(Plan, "score", planted)


def centre_not_reduced():
    reduce = LossAccumulator.all_reduce

    def planted(self, *arguments):
        own = self.totals["center"].clone(), self.counts["center"].clone()
        reduce(self, *arguments)
        self.totals["center"], self.counts["center"] = own

    return mock.patch.object(LossAccumulator, "all_reduce", planted)


def dropped_micro_batch():
    arrange = Plan.arrange
    return mock.patch.object(Plan, "arrange", lambda self: (arrange(self), self.micro_batches.pop()))


def summed_gradients():
    run_passes = Plan.run
    return mock.patch.object(
        Plan, "run", lambda self, step, batch, scale, *_: run_passes(self, step, batch, scale * len(self.micro_batches))
    )


FAULTS = {
    "none": contextlib.nullcontext,
    "tanh GELU": lambda: in_block(lambda block: setattr(block.mlp, "act", nn.GELU("tanh"))),
    "epsilon": lambda: in_block(lambda block: [setattr(norm, "eps", 1e-5) for norm in (block.norm1, block.norm2)]),
    "EMA per micro-batch": ema_per_micro_batch,
    "EMA momentum": lambda: mock.patch.object(
        optimizers, "ema_update", lambda t, s, m, _: torch._foreach_lerp_(t, s, 1.01 * (1 - m))
    ),
    "centre": centre_not_reduced,
    "summed": summed_gradients,
    "dropped": dropped_micro_batch,
}


def find(fault, folder):
    request, record = TrainingRequest.of(settings=tiny("dino", WIDE)), Record(folder)
    with FAULTS[fault]():
        wrote = record_steps(request, record, 1)
    return wrote and check_record(request, record, {}).first_divergence


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ("none", None),
        ("tanh GELU", "student/backbone.blocks.1/global"),
        ("epsilon", "student/backbone.blocks.1/global"),
        ("EMA per micro-batch", "teacher/backbone.embed/global"),
        ("EMA momentum", "updated/teacher.backbone.blocks.0.attn.proj.bias"),
        ("summed", "gradient/head.last_layer.weight_v"),
        ("dropped", "views/global"),
    ],
)
def test_a_planted_fault_is_named(tmp_path, fault, place):
    assert find(fault, tmp_path) == place


@pytest.mark.heavy
def test_a_centre_that_is_not_reduced_over_ranks_is_named(two_ranks, tmp_path):
    assert two_ranks(find, "centre", tmp_path) == "statistic/center"


def test_a_record_replays_elsewhere_and_a_missing_tensor_fails(images, tmp_path, capsys):
    record = str(tmp_path / "record")
    assert run(["align", str(images), "--record", record, "--steps", "1", *flags(tiny("byol"))]) == 0
    assert {path.suffix for path in (tmp_path / "record").glob("[!.]*")} == {".json", ".safetensors"}
    assert run(["align", "--record", str(images)]) == run(["align", "--against", record, "--lr", "1"]) == 2
    assert run(["align", "--against", record, "--precision", "fp64", "--no-fast"]) == 0
    assert "ALIGNED: all" in capsys.readouterr().out

    tensors = Record(tmp_path / "record").load("step-4")
    del tensors["gradient/backbone.cls_token"]
    Record(tmp_path / "record").save("step-4", {name: x.clone() for name, x in tensors.items()})
    assert run(["align", "--against", record, "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert (result["aligned"], result["first_divergence"]) == (False, "gradient/backbone.cls_token")
    assert run(["align", "--against", record, "--only", "student/*"]) == 0
    assert run(["align", "--against", record, "--only", "nothing"]) == 2


def test_names_and_tolerances_from_the_command_line(capsys):
    assert run(["align", "--list", *flags(tiny("dino"))]) == 0
    names = capsys.readouterr().out.splitlines()
    assert names[0] == "views/global" and names[-1] == "updated/method.center"
    assert run(["align", "--steps", "1", "--tolerance", "stage=1e-12", *flags(tiny("dino"))]) == 1
    assert "First to diverge: teacher/backbone.embed/global" in capsys.readouterr().out
    assert run(["align", "--tolerance", "stag=1"]) == 2


def test_a_missing_blur_is_named():
    with mock.patch("cv2.sepFilter2D", lambda plane, *_, **__: plane):
        assert (
            first_divergence(tiny("byol", {"views.size": 96, "views.blur": 1.0, "backbone.args.patch_size": 16}))
            == "views/first/sharpness"
        )
