"""oneDNN's products are tried on every processor that has them, not only where they are chosen."""

import pytest
import torch
from torch.nn import functional as F

import tutee
from tests.ranks import trained_on_ranks
from tests.support import assert_same, tiny, trained
from tutee.nets.layers import linear

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
EVERYWHERE = {"onednn_is_faster": lambda: True, "_LEAST_PRODUCTS": 0, "_LEAST_WIDTH": 0}


@pytest.fixture(autouse=True)
def _everywhere(monkeypatch):
    for name, value in EVERYWHERE.items():
        monkeypatch.setattr(linear, name, value)


@pytest.mark.parametrize("with_bias", [True, False])
def test_values_and_gradients_are_those_of_torch(with_bias):
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (torch.randn(s, generator=generator, requires_grad=True) for s in ((7, 5, 3), (7, 9), (9,)))
    leaves = (x, weight, bias)[: 2 + with_bias]
    ours, theirs = (f(x.transpose(0, 2), weight.T, bias if with_bias else None) for f in (linear.linear, F.linear))
    assert "OtherLayout" in ours.grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(0).square().sum(), leaves) for y in (ours, theirs)))


@pytest.mark.parametrize("method", ["dino", "hpm", "inpaint-mit"])
def test_methods_align_also_when_they_recompute(method):
    settings = tiny(method, {"runtime.recompute": method != "hpm"})
    assert tutee.align(settings=settings, steps=1)["first_divergence"] is None


def sharded(images, settings):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in EVERYWHERE.items():
            patch.setattr(linear, name, value)
        return trained_on_ranks(images, settings | {"runtime.plan": "fsdp"})


@pytest.mark.heavy
def test_sharded_weights_take_them_too(images, two_ranks):
    found = {name: torch.from_numpy(x) for name, x in two_ranks(sharded, images, tiny("dino")).items()}
    assert_same(found, trained(images, tiny("dino")), 1e-4)
