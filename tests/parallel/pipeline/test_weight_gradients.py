import copy

import pytest
import torch
from torch import nn

from tests.parallel.test_plans import PLANS, alone, case, tensors
from tests.ranks import trained_on_ranks
from tests.support import METHODS, RESNET, assert_same, heavy_but
from tutee.parallel.pipeline import plan, schedule
from tutee.parallel.pipeline.weight_gradients import WeightGradients


def test_the_two_halves_give_torchs_gradients_and_the_weights_wait():
    torch.manual_seed(0)
    twice = nn.Linear(6, 6)
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.ReLU(True), nn.Flatten(), nn.Linear(12, 6), nn.ReLU(True)
    ours = nn.Sequential(*layers, twice, nn.Tanh(), twice).double()
    theirs, owed = copy.deepcopy(ours), WeightGradients(ours)
    batches, losses = [torch.randn(5, 2, 4, 4, dtype=torch.float64, requires_grad=True) for _ in range(2)], []
    for micro, x in enumerate(batches):
        with owed.put_off(micro):
            losses.append(ours(x).square().sum())
    for x, loss in zip(batches, losses, strict=True):
        loss.backward()
        theirs(same := x.detach().requires_grad_()).square().sum().backward()
        torch.testing.assert_close(x.grad, same.grad)
    assert [name for name, weight in ours.named_parameters() if weight.grad is not None] == ["1.weight", "1.bias"]
    owed.add(0), owed.add(1)
    torch.testing.assert_close(*([weight.grad for weight in network.parameters()] for network in (ours, theirs)))


def test_a_layer_that_takes_more_than_its_input_stays_whole():
    class Gated(nn.Linear):
        def forward(self, x, gate):
            return super().forward(x) * gate

    layer, x, gate = Gated(2, 1), torch.ones(1, 2, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    with WeightGradients(layer).put_off(0):
        (layer(x, gate) + layer(x, gate=gate)).backward()
    assert layer.weight.grad.tolist() == [[6, 6]] and gate.grad is not None


def always_split(images, settings):
    """Two ranks seldom gain from the split, so `make_schedule` would not choose it."""
    splits = []

    def split(_, work):
        splits.append(work.split)
        return schedule._tabulate(work, schedule._simulate(work, [2, 1], patient=False), 2)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "make_schedule", split)
        state = trained_on_ranks(images, settings)
    assert splits and all(splits)
    return state


SETUPS = {name: (name,) for name in METHODS} | {"byol-resnet": ("byol", RESNET, {"views.size": 32})}


@pytest.mark.parametrize("setup", heavy_but(SETUPS, "dino", "simclr", soak=METHODS[4:]))
def test_split_passes_give_the_weights_of_one_process(two_ranks, images, setup):
    found = two_ranks(always_split, images, case(*SETUPS[setup], PLANS["tspipe-strict"]))
    assert_same(tensors(found), alone(images, case(*SETUPS[setup]), 0), 1e-8)
