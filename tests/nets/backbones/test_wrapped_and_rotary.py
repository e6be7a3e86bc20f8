"""Rotary and SwiGLU ViTs as lists of stages, and ViTs whose layers are wrapped."""

import numpy as np
import pytest
import timm
import torch
from torch import nn

from tests.support import CPU, EVA, open_source
from tutee.data.preprocess import Preprocessing
from tutee.features.backbone import Backbone
from tutee.features.crops import CropSet
from tutee.features.extractor import Extractor
from tutee.features.placement import Placement
from tutee.features.trunk import TrunkOutputs
from tutee.nets.backbones.adaptor import grid_of
from tutee.nets.backbones.architecture import Architecture
from tutee.nets.backbones.families import adaptor_for
from tutee.nets.backbones.vit import VISIBLE, hidden_in
from tutee.nets.stage import Context, Network

SMALL = {"embed_dim": 24, "depth": 2, "num_heads": 2, "patch_size": 4, "img_size": 16, "dynamic_img_size": True}
NAMES = [
    "vit_small_patch16_dinov3",
    "vit_small_plus_patch16_dinov3_qkvb",
    "eva02_tiny_patch14_224",
    "vit_giant_patch14_reg4_dinov2",
]
CONTEXT = Context(0, 0, np.arange(2), CPU)


def create(name):
    model = timm.create_model(name, num_classes=0, **SMALL).eval()
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    return model


@pytest.mark.parametrize("name", NAMES)
def test_stages_give_timms_features_at_each_streams_own_size(name):
    model = create(name)
    stages = adaptor_for(model)(model, (16, 16)).masked_stages("large")
    flow = {"large": torch.randn(2, 3, 16, 16), "small": torch.randn(2, 3, 8, 12)}
    found = Network(stages)(flow, CONTEXT)
    assert len(stages) == 4
    for stream, images in flow.items():
        torch.testing.assert_close(found[stream], model(images), atol=1e-5, rtol=1e-4)
    assert found[grid_of("large")].shape == (2, 4, 4, 24)


@pytest.mark.parametrize("name", NAMES)
def test_a_masked_patch_does_not_reach_the_features(name):
    model = create(name)
    network, images = (
        Network(adaptor_for(model)(model, (16, 16)).masked_stages("x")),
        torch.randn(2, 3, 16, 16).requires_grad_(),
    )
    hidden = (torch.arange(16) < 4).expand(2, -1)
    for entry in ({hidden_in("x"): hidden}, {VISIBLE: torch.arange(4, 16).expand(2, -1)}):
        (gradient,) = torch.autograd.grad(
            Network(network.stages[:-1])({"x": images} | entry, CONTEXT)["x"].sum(), images
        )
        assert not gradient[:, :, :4].any()
        assert gradient[:, :, 4:].all()


class LowRank(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.extra = layer, nn.Linear(layer.in_features, layer.out_features)

    def forward(self, x):
        return self.layer(x) + self.extra(x)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_wrapped_layer_is_called(hooked):
    model, images = create("vit_tiny_patch16_224"), torch.randn(2, 3, 16, 16)
    attention = model.blocks[-1].attn
    if hooked:
        attention.qkv.register_forward_hook(lambda _, __, output: 2 * output)
    else:
        attention.qkv = LowRank(attention.qkv)
    found = Network(adaptor_for(model)(model, (16, 16)).stages())({"x": images}, CONTEXT)["x"]
    torch.testing.assert_close(found, model(images), atol=1e-5, rtol=1e-4)


def test_a_frozen_trunks_kept_outputs_carry_the_rotary_angles(images):
    model = timm.create_model(EVA["backbone.name"], num_classes=0, **EVA["backbone.args"]).eval()
    for block in model.blocks:
        block.attn.qkv.weight.data *= 30  # So that positions matter.
    crops = CropSet(open_source([str(images)]), np.arange(4), Preprocessing((16, 16), (0.5,) * 3, (0.2,) * 3))
    backbone = Backbone.of_module("eva", Architecture(EVA["backbone.name"]), model, crops.preprocessing)
    extractor = Extractor(backbone, Placement((torch.device("cpu"),)))
    expected = extractor.table(crops).values
    trunk = TrunkOutputs([stage.name for stage in adaptor_for(model)(model, (16, 16)).stages()[:2]])
    for _ in range(2):
        torch.testing.assert_close(extractor.table(crops, trunk=trunk).values, expected, atol=1e-4, rtol=0)
