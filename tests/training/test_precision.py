"""`--precision auto` and `tf32`, in training and in the commands that only run a model."""

import tomllib

import numpy as np
import pytest
import torch

import tutee
from tests.ranks import Ranks, trained_on_ranks
from tests.support import assert_same, pretrain, resolved_for, teacher_folder, tiny, trained
from tutee.system.devices import configure_cuda


def has_bf16(monkeypatch, has):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": has})


def test_auto_is_stored_and_outlasts_a_change_of_machine(images, tmp_path, monkeypatch):
    for steps, has in ((2, True), (3, False)):
        has_bf16(monkeypatch, has)
        pretrain(images, tmp_path, tiny("dino", {"train.steps": steps}), precision="auto")
        assert tomllib.loads((tmp_path / "config.toml").read_text())["runtime"]["precision"] == "bf16"
    assert resolved_for(images, tiny("dino", {"runtime.precision": "auto"})).settings.runtime.precision == "fp32"


@pytest.mark.parametrize(("capability", "name"), [((9, 0), "bf16"), ((7, 0), "fp32")])
def test_a_new_run_on_cuda_takes_auto(images, monkeypatch, capability, name):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert resolved_for(images, tiny("dino", {"runtime.device": "cuda"})).settings.runtime.precision == name


def test_tf32_and_determinism_reach_torch():
    for name, on in (("tf32", True), ("fp32", False)):
        configure_cuda(torch.device("cuda"), name, deterministic=not on)
        cudnn = torch.backends.cudnn
        assert {torch.backends.cuda.matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark, not cudnn.deterministic} == {
            on
        }


@pytest.mark.parametrize("patches", [False, True])
def test_embeddings_in_bf16_differ_by_its_rounding(images, patches):
    exact, rounded, again = (
        tutee.embed(teacher_folder("vit"), images, precision=name, patches=patches, workers=0)["embeddings"]
        for name in (None, "bf16", "tf32")
    )
    assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 3e-2
    assert np.array_equal(again, exact)


def test_eval_fit_and_predict_take_a_precision(run, split, scenes, tmp_path):
    options = {"precision": "bf16", "workers": 0, "quiet": True}
    assert tutee.evaluate(run, probe="knn", baselines=False, **options)["knn"]["20"] > 0.8
    assert tutee.fit(teacher_folder("convnext"), split, tmp_path / "classes", **options)["scores"]["accuracy"] > 0.8
    assert tutee.fit(teacher_folder("convnext"), scenes, tmp_path / "masks", **options)["scores"]["miou"] > 0.5
    assert tutee.predict(tmp_path / "classes", split, tmp_path / "said.csv", **options)["images"] == 33
    with pytest.raises(tutee.InputError, match="fp64 is for training"):
        tutee.embed(run, split, precision="fp64")


@pytest.mark.parametrize("method", ["dinov2", "moco"])
def test_packed_patches_and_batch_norm_on_a_young_vit_align_in_bf16(method):
    assert tutee.align(settings=tiny(method), precision="bf16", steps=1)["first_divergence"] is None


@pytest.mark.heavy
def test_fsdp_aligns_with_weights_gathered_in_bf16():
    assert tutee.align(settings=tiny("dinov2"), devices=2, plan="fsdp", precision="bf16")["first_divergence"] is None


@pytest.mark.heavy
def test_fsdp_trains_shards_that_three_ranks_split_unevenly(images):
    settings, ranks = tiny("dino", {"runtime.precision": "fp64", "train.batch_size": 6}), Ranks(3)
    try:
        found = ranks(trained_on_ranks, images, settings | {"runtime.plan": "fsdp"})
    finally:
        ranks.close()
    assert_same({name: torch.from_numpy(x) for name, x in found.items()}, trained(images, settings), 1e-8)
