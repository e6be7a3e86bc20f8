"""A user's own network, in every place that takes a backbone or a model."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file
from torch import nn

import tutee
from tests import own_networks
from tests.support import CPU, assert_same, final_state, teacher_folder
from tutee.cli.main import run as run_command
from tutee.features.backbone import Backbone
from tutee.model_io.given_networks import model_name
from tutee.model_io.locate import open_pretrained
from tutee.nets.backbones import own_makers
from tutee.system.errors import Stopped

SETTINGS = {"monitor.report": False, "monitor.log_every": 1, "optimizer.eps": 1e-4}
SHORT = {"image_size": 16, "batch_size": 8, "steps": 4, "workers": 0, "device": "cpu", "quiet": True}
SMALL = "tests.own_networks:small"


@pytest.fixture(autouse=True)
def _as_a_new_process(monkeypatch):
    monkeypatch.setattr(own_makers, "GIVEN", {})


def train(data, out, settings=None, **options):
    return tutee.pretrain(data, out, settings=SETTINGS | (settings or {}), **SHORT | {"method": "simclr"} | options)


@pytest.fixture(scope="module")
def trained(images, tmp_path_factory):
    out = tmp_path_factory.mktemp("own") / "run"
    train(images, out, backbone=SMALL)
    return out


def features_by_hand(network, folder, files):
    config = json.loads((folder / "config.json").read_text())["pretrained_cfg"]
    transform = timm.data.create_transform(**timm.data.resolve_data_config(config))
    with torch.no_grad():
        return network.eval()(torch.stack([transform(Image.open(file)) for file in files])).numpy()


def test_the_weights_load_into_the_network_itself_and_give_embed_s_features(trained, images):
    network = own_networks.small()
    network.load_state_dict(load_file(trained / "backbone/model.safetensors"))
    found = tutee.embed(trained, images, backbone=SMALL, quiet=True)
    expected = features_by_hand(network, trained / "backbone", found["paths"])
    np.testing.assert_allclose(found["embeddings"], expected, atol=1e-4)


def test_opening_a_run_imports_nothing_that_it_names(trained, images, tmp_path, monkeypatch):
    with pytest.raises(tutee.InputError, match=r"your own Small.*--backbone"):
        tutee.embed(trained, images)
    assert SMALL not in (trained / "config.toml").read_text()

    (tmp_path / "planted.py").write_text("import pathlib; pathlib.Path(__file__).with_name('ran').touch()")
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"architecture": "planted:network"}))
    (tmp_path / "settings.toml").write_text("[backbone]\nname = 'planted:network'")
    with pytest.raises(tutee.InputError, match="unknown backbone"):
        tutee.load(tmp_path)
    with pytest.raises(tutee.InputError, match="unknown backbone"):
        train(images, tmp_path / "run", config=tmp_path / "settings.toml")
    assert not (tmp_path / "ran").exists()


def test_a_network_with_the_same_layers_and_another_forward_pass_is_refused(trained):
    with pytest.raises(tutee.InputError, match="computes something else"):
        tutee.load(trained, backbone=own_networks.Small(torch.tanh))


def test_two_networks_with_the_same_weights_are_kept_apart(images):
    first, second = own_networks.Small(), own_networks.Small(torch.tanh)
    second.load_state_dict(first.state_dict())
    found = [tutee.embed(network, images, image_size=16, quiet=True)["embeddings"] for network in (first, second)]
    assert not np.allclose(*found, atol=1e-3)


@pytest.mark.parametrize("method", ["dino", "byol", "moco", "lejepa", "distill"])
def test_it_trains_and_the_user_s_object_is_left_alone(method, images, tmp_path):
    network = own_networks.with_map()
    before = {name: tensor.clone() for name, tensor in network.state_dict().items()}
    teacher = {"teacher": own_networks.small()} if method == "distill" else {}
    train(images, tmp_path, backbone=network, method=method, **teacher)
    assert_same(network.state_dict(), before)
    after = load_file(tmp_path / "backbone/model.safetensors")
    assert after.keys() == before.keys()
    assert 0 < (after["0.weight"] - before["0.weight"]).abs().max() < 0.1


def test_a_resume_is_exact(trained, images, tmp_path):
    def stop(row):
        if row["step"] == 3:
            raise Stopped("stopped")

    with pytest.raises(Stopped):
        train(images, tmp_path, backbone=SMALL, callback=stop, checkpoint_every=1)
    own_makers.GIVEN.clear()
    with pytest.raises(tutee.InputError, match="was own/Small"):
        train(images, tmp_path)
    train(images, tmp_path, backbone=SMALL)
    assert_same(final_state(tmp_path), final_state(trained))


@pytest.mark.heavy
@pytest.mark.parametrize("plan", ["ddp", "fsdp"])
def test_two_ranks_give_the_weights_of_one(plan, images, tmp_path):
    network = own_networks.small()
    train(images, tmp_path / "one", backbone=network, precision="fp64")
    train(images, tmp_path / "two", backbone=network, precision="fp64", devices=2, plan=plan)
    assert_same(final_state(tmp_path / "two"), final_state(tmp_path / "one"), 1e-8)


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"method": "mae"}, {}),
        ({"method": "dinov2"}, {}),
        ({"plan": "pipeline", "devices": 2}, {}),
        ({}, {"backbone.trained_blocks": 1}),
        ({}, {"backbone.drop_path": 0.1}),
    ],
)
def test_what_needs_blocks_or_patches_is_refused(options, settings, images, tmp_path):
    with pytest.raises(tutee.InputError, match="blocks, and tutee knows nothing of the inside"):
        train(images, tmp_path / "run", settings, backbone=SMALL, **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("network", "reason"),
    [
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(2)), r"gives the shape \(2, 4, 3844\)"),
        (nn.Flatten(), "has no weights"),
        (nn.LazyConv2d(4, 3), "lazy layers"),
        ("tests.own_networks:absent", "cannot be imported"),
        ("os:getcwd", "must return an nn.Module"),
        ("torchvision/shufflenet_v2", "did you mean"),
    ],
)
def test_what_is_no_backbone_is_refused(network, reason, images, tmp_path):
    with pytest.raises(tutee.InputError, match=reason):
        train(images, tmp_path, backbone=network)


def test_the_images_follow_a_network_of_one_size_and_one_channel(images, tmp_path):
    train(images, tmp_path, backbone=own_networks.grey_28(), image_size=None)
    config = json.loads((tmp_path / "backbone/config.json").read_text())
    assert config["pretrained_cfg"]["input_size"] == [1, 28, 28]


def test_the_other_verbs_take_the_result(trained, split, tmp_path):
    fitted = tutee.fit(f"{trained}@{SMALL}", split, tmp_path / "fit", quiet=True)
    own_makers.GIVEN.clear()
    arguments = ["predict", tmp_path / "fit", split, "--out", tmp_path / "found.csv", "--backbone", SMALL]
    assert run_command(list(map(str, arguments))) == 0
    again = tutee.evaluate(tmp_path / "fit", val=split, backbone=SMALL, quiet=True)
    assert again["scores"]["accuracy"] == fitted["scores"]["accuracy"]
    compared = tutee.evaluate([trained, own_networks.with_map()], split, probe="knn", quiet=True)
    assert len(compared["results"]) >= 2


def test_adapt_starts_from_its_weights(images, tmp_path):
    network = own_networks.with_map()
    tutee.adapt(images, tmp_path, init=network, labels="none", settings=SETTINGS, **SHORT)
    assert (load_file(tmp_path / "backbone/model.safetensors")["0.weight"] - network[0].weight).abs().max() < 0.02


@pytest.mark.heavy
def test_it_is_exported_to_onnx(trained, tmp_path):
    assert tutee.export(trained, tmp_path / "model.onnx", backbone=SMALL)["error"] < 1e-4


def test_a_network_that_is_registered_with_timm(images, tmp_path):
    @timm.models.register_model
    def a_users_network(pretrained=False, **_):
        return own_networks.with_map()

    train(images, tmp_path, backbone="a_users_network")
    own_networks.with_map().load_state_dict(load_file(tmp_path / "backbone/model.safetensors"))
    assert tutee.load(tmp_path).num_features == 12


@pytest.mark.parametrize("name", ["mobilenet_v3_small", pytest.param("efficientnet_b0", marks=pytest.mark.heavy)])
def test_torchvision_s_checkpoints_are_recognised(name, tmp_path):
    network = torchvision.models.get_model(name, num_classes=7)
    images = torch.randn(4, 3, 64, 64)
    for layer in network.modules():  # Untrained statistics would let the features vanish.
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    network(images)
    torch.save(network.eval().state_dict(), tmp_path / "weights.pth")
    with pytest.warns(UserWarning, match=f"read as torchvision/{name}"):
        model = tutee.load(tmp_path / "weights.pth")
    torch.testing.assert_close(model(images), network.features(images).mean((2, 3)))


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "efficientnet_b0"])
def test_the_printed_code_runs_without_tutee(name, images, tmp_path):
    train(
        images,
        tmp_path / "run",
        backbone=f"torchvision/{name}",
        method="distill",
        teacher=teacher_folder("vit"),
        image_size=32,
    )
    image = next(Path(images).rglob("*.png"))
    code = tutee.export(tmp_path / "run", tmp_path / "export")["usage"].replace("image.png", image.as_posix())
    code += "\nimport sys; assert 'tutee' not in sys.modules; print(features[0].tolist())"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    expected = tutee.embed(tmp_path / "run", image, quiet=True)["embeddings"][0]
    np.testing.assert_allclose(json.loads(printed), expected, atol=1e-3)


class Awkward(nn.Module):
    """It has a layer under two names, changes its input in place, and squeezes its output."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1))
        self.first = self.body[0]

    def forward(self, images):
        images /= 2
        return self.body(images).squeeze()


def test_an_awkward_and_frozen_network_trains_and_loads(images, tmp_path):
    network = Awkward().requires_grad_(False)
    before = network.first.weight.clone()
    train(images, tmp_path, init=network, labels="none")
    network.load_state_dict(load_file(tmp_path / "backbone/model.safetensors"))
    assert not torch.equal(network.first.weight, before)
    as_loaded, as_run = (tutee.embed(model, images, quiet=True) for model in (tutee.load(tmp_path), tmp_path))
    np.testing.assert_allclose(as_loaded["embeddings"], as_run["embeddings"], atol=1e-4)


def test_the_untrained_baseline_does_not_have_the_given_weights():
    network = own_networks.with_map()
    backbone = Backbone(open_pretrained(model_name(network)))
    assert not torch.equal(backbone.untrained([], 1, CPU).module.network[0].weight, network[0].weight)


def test_a_search_notices_that_the_network_s_code_has_changed(images):
    network = own_networks.Small(lambda x: torch.relu(x))
    example = next(images.rglob("*.png"))
    assert tutee.search(network, images, example, image_size=16, quiet=True)["embedded"]
    assert not tutee.search(network, images, example, image_size=16, quiet=True)["embedded"]
    network.activation = lambda x: torch.tanh(x)
    assert tutee.search(network, images, example, image_size=16, quiet=True)["embedded"]
