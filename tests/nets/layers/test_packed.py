"""On a processor without bf16, oneDNN's fp32 kernels stand in for its bf16 ones."""

import copy

import pytest
import torch
from timm.layers import Mlp

import tutee
from tests.support import CPU, pretrain, tiny
from tutee.nets.layers import packed
from tutee.system.devices import autocast, quickest_precision

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def packings(monkeypatch):
    """The shapes of the weights that have been packed."""
    pack, multiply, shapes = torch.ops.mkldnn._reorder_linear_weight, torch.ops.mkldnn._linear_pointwise, []
    kind = torch.bfloat16 if quickest_precision(CPU) == "bf16" else torch.float32

    def noted(weight, rows):
        shapes.append(tuple(weight.shape))
        return pack(weight.to(kind), rows)

    def product(x, weight, bias, *then):
        return multiply(x.to(kind), weight, None if bias is None else bias.to(kind), *then).bfloat16()

    monkeypatch.setattr(packed, "quickest_precision", lambda _: "bf16")
    monkeypatch.setattr(torch.ops.mkldnn, "_reorder_linear_weight", noted)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", product)
    return shapes


def near(found, expected):
    return (found - expected).norm() < 0.02 * expected.norm()


def test_weights_are_packed_once_and_again_when_they_change(packings):
    torch.manual_seed(0)
    plain, x = Mlp(8, 32).requires_grad_(False), torch.randn(3, 5, 8)
    packed.pack_fixed_weights(ours := copy.deepcopy(plain), CPU, "bf16")
    for count in (2, 4):
        expected = plain(x)
        with autocast(CPU, "bf16"):
            assert near(ours(x), expected) and near(ours(x), expected)
        assert len(packings) == count
        assert torch.equal(copy.deepcopy(ours)(x), expected)  # Outside autocast.
        ours.load_state_dict((plain := Mlp(8, 32)).state_dict())


def test_a_gradient_still_passes_through_fixed_weights(packings):
    torch.manual_seed(0)
    plain, x = Mlp(8, 32).requires_grad_(False), torch.randn(5, 8, requires_grad=True)
    packed.pack_fixed_weights(ours := copy.deepcopy(plain), CPU, "bf16")
    with autocast(CPU, "bf16"):
        assert torch.equal(*(torch.autograd.grad(model(x).sum(), x)[0] for model in (ours, plain)))


def test_a_run_packs_its_frozen_blocks_once_and_its_backbone_embeds_as_in_fp32(packings, images, tmp_path):
    counts = []
    settings = tiny("simclr", {"runtime.precision": "bf16", "backbone.trained_blocks": 1, "train.steps": 4})
    pretrain(images, tmp_path / "run", settings, callback=lambda _: counts.append(len(packings)))
    assert 0 < counts[0] == counts[2]
    packings.clear()
    half, full = (tutee.embed(tmp_path / "run", images, precision=name, quiet=True) for name in ("bf16", "fp32"))
    assert packings and near(*(torch.from_numpy(done["embeddings"]) for done in (half, full)))
