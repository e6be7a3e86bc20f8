import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

import tutee
from tests.support import assert_same, final_state, pretrain, resolved_for, teacher_folder, tiny, train_step_for
from tutee.features.cache import FeatureCache
from tutee.methods.base import STORED_TARGET
from tutee.training.build import make_loader

STORED = {"train.steps": 2, "method.target_dim": 4}


def test_targets_are_the_main_components_of_the_teachers_joined_features(images, tmp_path):
    teachers, features = [teacher_folder("vit"), teacher_folder("convnext")], []
    pretrain(images, tmp_path, tiny("distill-stored", STORED, {"teacher.model": teachers}))
    for folder in teachers:
        model = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()
        config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1.0, "crop_mode": "squash"}
        transform = timm.data.create_transform(**config)
        found = (
            model(torch.stack([transform(Image.open(path)) for path in sorted(images.glob("*/*"))])).detach().numpy()
        )
        features.append(normalize(found - found.mean(0)))
    pca = PCA(4).fit(joined := np.concatenate(features, 1))
    ours, theirs = load_file(tmp_path / "targets.safetensors")["targets"].float().numpy(), joined @ pca.components_.T
    np.testing.assert_allclose(ours @ ours.T, theirs @ theirs.T, atol=0.06)


def test_the_cache_spares_the_teacher_and_changes_nothing(images, tmp_path, monkeypatch):
    settings = tiny("distill-stored", STORED)
    monkeypatch.setenv("TUTEE_CACHE", str(tmp_path / "cache"))
    pretrain(images, tmp_path / "cold", settings)
    with monkeypatch.context() as patch:
        get = FeatureCache.get
        patch.setattr(FeatureCache, "get", lambda cache, pixels, compute: get(cache, pixels, None))
        pretrain(shutil.copytree(images, tmp_path / "moved"), tmp_path / "warm", settings)
    entries = sorted((tmp_path / "cache").glob("features-*/*/*.bin"))
    assert len(entries) == 24
    for file in entries[::2]:
        file.write_bytes(bytes(file.stat().st_size))
    pretrain(images, tmp_path / "zeroed", settings)
    for file in entries:
        file.write_bytes(b"damaged" * 999)
    pretrain(images, tmp_path / "none", settings)
    for name in ("warm", "zeroed", "none"):
        assert_same(final_state(tmp_path / name), final_state(tmp_path / "cold"))


def test_an_image_that_replaces_an_unreadable_one_brings_its_own_target(tmp_path):
    for number in range(8):
        Image.new("RGB", (16, 16), (30 * number,) * 3).save(tmp_path / f"{number}.png")
    (tmp_path / "3.png").write_bytes(b"")
    resolved = resolved_for(tmp_path, tiny("distill-stored"))
    resolved.targets = 30.0 * torch.arange(8)[:, None]
    batch = make_loader(resolved, train_step_for(resolved).plan)[0, 0]
    assert batch.carried[STORED_TARGET][:, 0].tolist() == batch.pixels["image"][:, 0, 0, 0, 0].tolist()


@pytest.mark.heavy
def test_ranks_share_the_teachers_pass(two_ranks, images, tmp_path):
    settings = tiny("distill-stored", STORED, {"train.images": 17})
    pretrain(images, tmp_path / "one", settings)
    two_ranks(pretrain, images, tmp_path / "two", settings | {"runtime.plan": "pipeline"})
    assert_same(*(load_file(tmp_path / name / "targets.safetensors") for name in ("one", "two")))
    assert len(load_file(tmp_path / "one/targets.safetensors")["targets"]) == 17


def test_several_teachers_need_stored_targets(images):
    teachers = {"teacher.model": [teacher_folder("vit"), teacher_folder("convnext")]}
    assert resolved_for(images, {"method.name": "distill"} | teachers).settings.method["targets"] == "stored"
    with pytest.raises(tutee.InputError, match="takes one --teacher"):
        pretrain(images, None, tiny("distill", teachers), dry_run=True)


def test_a_run_grows_when_one_of_its_teachers_is_gone(images, tmp_path):
    second = shutil.copytree(teacher_folder("vit"), tmp_path / "teacher")
    options = {"method": "distill", "teacher": [teacher_folder("convnext"), second], "batch_size": 8}
    pretrain(images, tmp_path / "run", {"monitor.report": False}, steps=1, **options)
    shutil.rmtree(second)
    assert pretrain(images, tmp_path / "run", {"monitor.report": False}, steps=2, **options)["steps"] == 2
