import copy

import pytest
import torch
from timm.layers import LayerScale
from torch import nn

import tutee
from tests.support import assert_same, pretrain, tiny
from tutee.features import network
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import fitted
from tutee.nets.inference import for_inference


def as_if_trained(name, args):
    """Untrained norms and scales are too near the identity to show a fault in folding them."""
    torch.manual_seed(0)
    model = fitted(Architecture.named(name).with_args(args), (32, 32), 3).create().double().eval()
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.uniform_(0.5, 1.5)
    return model


@pytest.mark.parametrize(
    ("name", "args", "folded"),
    [
        ("resnet_mini", {}, nn.BatchNorm2d),
        ("resnet26d", {}, nn.BatchNorm2d),
        ("vit_mini", {"init_values": 0.5}, LayerScale),
        ("vit_mini", {"init_values": 0.5, "proj_bias": False}, LayerScale),
        ("resnetblur18", {}, None),
        ("test_efficientnet", {}, None),
        ("test_convnext", {}, None),
        ("mit_b0", {}, None),
    ],
)
def test_the_twin_gives_timms_features_and_leaves_the_model_alone(name, args, folded):
    model, images = as_if_trained(name, args), torch.randn(2, 3, 32, 32, dtype=torch.float64)
    before, expected = copy.deepcopy(model), model(images)
    twin = for_inference(model)
    torch.testing.assert_close(twin(images), expected, rtol=1e-9, atol=1e-9)
    assert folded not in map(type, twin.modules())
    assert_same(model.state_dict(), before.state_dict())
    assert list(map(type, model.modules())) == list(map(type, before.modules()))
    assert all(weight.requires_grad and weight.is_contiguous() for weight in model.parameters())


def test_without_fast_paths_no_twin_is_made_and_the_features_are_the_same(images, tmp_path, monkeypatch):
    twins, run, plain = [], tmp_path / "run", {"runtime.fast": False}
    monkeypatch.setattr(network, "for_inference", lambda model: twins.append(model) or for_inference(model))
    pretrain(images, run, tiny("simclr", plain | {"backbone.trained_blocks": 1, "train.steps": 2}))
    expected = tutee.embed(run, images, patches=True, settings=plain, quiet=True)
    assert not twins
    found = tutee.embed(run, images, patches=True, quiet=True)
    assert twins
    for name in ("embeddings", "patches"):
        torch.testing.assert_close(found[name], expected[name])
