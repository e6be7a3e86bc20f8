"""No rank holds a whole model: weights made a stage at a time, and checkpoints in parts."""

import shutil

import numpy as np
import pytest
import torch
from torch import distributed as dist
from torch import nn

import tutee
from tests.support import (
    FIXTURES,
    METHODS,
    RESNET,
    assert_same,
    final_state,
    heavy_but,
    pretrain,
    resolved_for,
    teacher_folder,
    tiny,
)
from tutee.data.augment.views import Batch
from tutee.nets import deferred
from tutee.parallel import replicated
from tutee.parallel.layout import Layout
from tutee.parallel.replicated import Fsdp
from tutee.parallel.world import World
from tutee.runs import checkpoints
from tutee.training.build import make_loader
from tutee.training.networks import build_in_parts, build_method
from tutee.training.request import TrainingRequest
from tutee.training.trial import resolve_trial


def tensors_of(method):
    networks = filter(None, (method.student, method.teacher))
    return {f"{network.role}.{name}": x for network in networks for name, x in network.state_dict().items()}


@pytest.mark.parametrize("case", heavy_but([*METHODS, "resnet", "init"], "dinov2-gram", "distill", "resnet", "init"))
def test_deferred_weights_have_the_bits_of_an_ordinary_build(images, monkeypatch, case):
    monkeypatch.setattr(deferred, "LEAST_ELEMENTS", 16)
    settings = tiny("byol", RESNET) if case == "resnet" else tiny("byol" if case == "init" else case)
    if case == "init":
        settings = {n: v for n, v in settings.items() if "backbone" not in n} | {"backbone.init": teacher_folder("vit")}
    method = build_in_parts(resolved := resolved_for(images, settings))
    backbone = [x for name, x in method.student.weights().items() if name.startswith("backbone.")]
    assert sum(x.untyped_storage().nbytes() for x in backbone) < 0.3 * sum(x.nbytes for x in backbone)
    for network in filter(None, (method.student, method.teacher)):
        deferred.make_weights(network)
    assert_same(tensors_of(method), tensors_of(build_method(resolved)))


def test_an_initialisation_that_is_not_understood_still_gives_the_right_weights():
    def build():
        torch.manual_seed(0)
        first, second, third = layers = nn.Sequential(*(nn.Linear(128, 128) for _ in range(3)))
        nn.init.orthogonal_(first.weight)
        second.weight.data[:5] = 1
        second.weight.data.mul_(2)
        with torch.no_grad():
            third.weight.copy_(first.weight.T @ second.weight)
        layers.register_buffer("kept", torch.cat([third.weight.detach(), torch.randn(1, 128)]))
        return layers

    with deferred.deferring_weights(lambda: [layers]):
        layers = build()
    deferred.make_weights(layers)
    assert_same(layers.state_dict(), build().state_dict())


def test_rows_are_taken_across_parts():
    whole = torch.arange(14).view(7, 2)
    rows = checkpoints.Rows(whole.split([3, 3, 1, 0]))
    assert all(torch.equal(rows[a:b], whole[a:b]) for a in range(9) for b in range(a, 10))


@pytest.mark.heavy
@pytest.mark.parametrize("plan", heavy_but(["fsdp", "pipeline"], soak=["pipeline"]))
def test_each_rank_saves_its_part_and_one_process_goes_on(images, tmp_path, plan):
    wide = {"backbone.args": {"embed_dim": 128, "depth": 2, "num_heads": 2}}  # So that its weights are deferred.
    settings = tiny("dino", wide, {"runtime.precision": "fp64", "train.steps": 4, "checkpoint.every": 2})
    pretrain(images, tmp_path / "one", settings)
    pretrain(images, run := tmp_path / "two", settings, devices=2, plan=plan)
    assert_same(final_state(run), final_state(tmp_path / "one"), 1e-8)
    sizes = [file.stat().st_size for file in run.glob("checkpoints/step-*4/*.safetensors")]
    assert max(sizes) < 0.7 * sum(sizes)
    next(run.glob("checkpoints/step-*4/tensors-00001*")).write_bytes(b"damaged")
    shutil.rmtree(run / "backbone")
    pretrain(images, run, settings)
    assert_same(final_state(run), final_state(tmp_path / "one"), 1e-8)


def test_a_stored_checkpoint_in_parts_opens_whole():
    path, progress = checkpoints.newest(FIXTURES / "stored/checkpoint-2")
    assert progress.step == 3
    assert_same(checkpoints.load_tensors(path), {"split": torch.arange(10.0).view(5, 2), "scalar": torch.tensor(3.0)})


@pytest.mark.soak
def test_a_giant_vits_step_has_the_right_shapes_on_256_ranks(monkeypatch):
    """With tensors that have shapes and no values, and a process group that sends nothing."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.testing._internal.distributed.fake_pg import FakeStore

    giant = {"backbone.args": {"embed_dim": 1536, "depth": 40, "num_heads": 24, "mlp_ratio": 2 * 4096 / 1536}}
    options = {"batch_size": 512, "device": "cpu", "precision": "bf16", "settings": giant}
    resolved = resolve_trial(TrainingRequest.of(recipe="dinov2-long", **options))
    dist.init_process_group("fake", rank=5, world_size=256, store=FakeStore())
    try:
        mesh = replicated.init_device_mesh("cpu", (256,))  # It needs real values.
        monkeypatch.setattr(replicated, "init_device_mesh", lambda *_: mesh)
        with torch.device("meta"):
            method = build_method(resolved)
        monkeypatch.setattr(nn.Module, "to", lambda module, *_: module)  # They are in place, and cannot be swapped.
        with FakeTensorMode(allow_non_fake_inputs=True):
            for module in (*method.student.modules(), *method.teacher.modules()):
                for name, weight in list(module.named_parameters(recurse=False)):
                    setattr(module, name, nn.Parameter(torch.empty(weight.shape), weight.requires_grad))
            plan = Fsdp(method, World(torch.device("cpu"), dist.group.WORLD), Layout("fsdp", 256))
            shapes = make_loader(resolved, plan).maker.shapes(2)
            plan.run(1000, Batch({name: torch.zeros(shape, dtype=torch.uint8) for name, shape in shapes.items()}), 1.0)
            weights = method.student.weights()
            assert sum(x.numel() for name, x in weights.items() if name.startswith("backbone.")) > 1.1e9
            assert sum(plan.local(x).numel() for x in weights.values()) < 6e6
            assert all(plan.local(x.grad).shape == plan.local(x).shape for x in weights.values() if x.requires_grad)
    finally:
        dist.destroy_process_group()


def test_several_devices_give_the_answers_of_one(run, split, scenes, tmp_path, monkeypatch):
    options = {"workers": 0, "quiet": True}
    tiles = {"settings": {"data.tile": 4}}  # Enough for several batches.
    one, two = (tutee.embed(run, split, devices=n, precision="bf16", **tiles, **options) for n in (1, 2))
    assert len(one["paths"]) > 5 * 256
    assert one["paths"] == two["paths"]
    assert np.array_equal(one["embeddings"], two["embeddings"])
    one, two = (tutee.evaluate(run, probe="knn", baselines=False, devices=n, **options)["results"] for n in (1, 2))
    assert one == two
    tutee.fit(teacher_folder("convnext"), scenes, tmp_path / "run", **options)
    for count in (1, 2):
        tutee.predict(tmp_path / "run", scenes, tmp_path / str(count), devices=count, **options)
    one, two = ({file.name: file.read_bytes() for file in (tmp_path / name).rglob("*.png")} for name in "12")
    assert (len(one), one) == (22, two)
