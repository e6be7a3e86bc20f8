import numpy as np
import pytest
import torch

from tests.support import CPU
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import adaptor_for, fitted
from tutee.nets.layers.dropping import KeyedDropout, KeyedDropPath
from tutee.nets.stage import Context, Network
from tutee.system import keyed

CASES = [
    ("vit_mini", {}, "vit"),
    ("vit_mini", {"class_token": False, "global_pool": "avg"}, "vit"),
    (
        "vit_mini",
        {"reg_tokens": 2, "no_embed_class": True, "init_values": 0.5, "qk_norm": True, "pre_norm": True},
        "vit",
    ),
    ("resnet_mini", {"zero_init_last": False}, "resnet"),
    ("test_resnet", {}, "resnet"),
    ("swin_tiny_patch4_window7_224", {"embed_dim": 12, "depths": [2, 2, 1, 1], "window_size": 4}, "swin"),
    ("mit_b0", {}, "mit"),
    ("test_convnext", {}, "convnext"),
    ("test_efficientnet", {}, "other"),
]


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize(("name", "args", "family"), CASES)
def test_stages_hold_every_tensor_and_compute_timms_features(name, args, family, fast):
    torch.manual_seed(0)
    model = fitted(Architecture.named(name).with_args(args), (64, 96), 3).create().eval()
    adaptor = adaptor_for(model)(model, (64, 96), fast=fast)
    network = Network(adaptor.stages()).eval()
    assert adaptor.family == family
    assert {*network.weights(), *network.statistics()} == {f"backbone.{key}" for key in model.state_dict()}
    crops = {"global": torch.randn(2, 3, 64, 96), "local": torch.randn(2, 3, 32, 32)}
    for size, features in network(crops, Context(0, 0, np.arange(2), CPU)).items():
        assert features.shape == (2, adaptor.width)
        torch.testing.assert_close(features, model(crops[size]), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("drop", [KeyedDropPath(0.25), KeyedDropout(0.25), KeyedDropout(0.25, channels=True)])
def test_keyed_drops_keep_the_mean_and_depend_on_the_key_alone(drop):
    keys, ones = keyed.key(np.arange(4000)), torch.ones(4000, 3, 2, 2)
    drop.draw(keys, CPU)
    dropped = drop(ones)
    assert (dropped == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert dropped.mean() == pytest.approx(1, abs=0.03)
    drop.draw(keys[100:110], CPU)
    assert torch.equal(drop(ones[:10]), dropped[100:110])
