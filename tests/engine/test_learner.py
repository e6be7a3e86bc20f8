import math

import pytest
import torch

from tests.support import RESNET, assert_same, batches_for, learner_for, setup_for, tiny, trained
from tutee.config.settings import Optimizer as Spec
from tutee.engine.optimizers import Optimizer
from tutee.engine.plans.ledger import Ledger
from tutee.engine.schedules import rates_at
from tutee.errors import InputError
from tutee.methods.base import Loss, Sum


def first_gradient_norm(images, precision):
    setup = setup_for(images, tiny("dino", {"runtime.precision": precision}))
    learner = learner_for(setup)
    if learner.loss_scale:
        learner.loss_scale.value = 128.0
    return learner.step(*next(batches_for(setup, learner))).metrics()["grad_norm"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_close_to_fp32_but_not_the_same(images, precision):
    half, full = first_gradient_norm(images, precision), first_gradient_norm(images, "fp32")
    assert half == pytest.approx(full, rel=0.1)
    assert half != full


def test_an_fp16_overflow_halves_the_scale_and_skips(images):
    setup = setup_for(images, tiny("dino", {"runtime.precision": "fp16"}))
    learner = learner_for(setup)
    learner.loss_scale.value = 2.0**40
    before = learner.state()
    outcome = learner.step(*next(batches_for(setup, learner)))
    assert (outcome.skipped, outcome.overflow, learner.loss_scale.value) == (True, True, 2.0**39)
    assert_same(learner.state(), before)


def test_a_held_layer_gets_no_decay_moments_or_step_count(images):
    setup = setup_for(images, tiny("dino"))
    learner = learner_for(setup)
    before = learner.state()
    learner.step(*next(batches_for(setup, learner, range(1))))
    after = learner.state()
    assert torch.equal(after["student.head.last_layer.weight_v"], before["student.head.last_layer.weight_v"])
    assert not [name for name in after if name.startswith("optimizer.head.last_layer")]
    assert "optimizer.head.mlp.0.weight/step" in after


def test_channels_last_resnet_equals_the_plain_one(images):
    setups = [
        setup_for(images, tiny("dino", RESNET, {"runtime.precision": "fp64", "runtime.fast": f})) for f in (True, False)
    ]
    fast, plain = map(learner_for, setups)
    for step, batch in batches_for(setups[0], fast):
        fast.step(step, batch), plain.step(step, batch)
    assert_same(fast.state(), plain.state(), 1e-9)


def test_sgd_decays_matrices_only():
    weights = {"matrix": torch.ones(2, 2), "vector": torch.ones(2)}
    optimizer = Optimizer(Spec(name="sgd", lr=1, momentum=0.5), weights, None, fast=True)
    for _ in range(2):
        optimizer.step({name: torch.full_like(w, 2.0) for name, w in weights.items()}, lr=0.1, weight_decay=1.0)
    assert weights["vector"][0] == pytest.approx(1 - 0.2 - 0.3)
    assert weights["matrix"][0, 0] == pytest.approx(0.7 - 0.1 * (1.5 + 2.7))


def test_schedules_follow_the_published_shapes(images):
    overrides = {
        "train.steps": 100,
        "optimizer.lr": 0.32,
        "optimizer.final_weight_decay": 0.4,
        "teacher.momentum": 0.996,
    }
    setup = setup_for(images, tiny("dino", overrides))
    rates = [rates_at(step, setup.settings, setup.timeline) for step in range(101)]
    assert [rates[step].lr for step in (0, 4, 10, 55, 100)] == pytest.approx([0.001, 0.005, 0.01, 0.0050005, 1e-6])
    assert [rates[step].weight_decay for step in (0, 50, 100)] == pytest.approx([0.04, 0.22, 0.4])
    assert rates[25].momentum == pytest.approx(1 - 0.004 * (1 + math.cos(math.pi / 4)) / 2)


def test_the_ledger_is_not_a_mean_of_means():
    ledger, x = Ledger(batch_size=3), torch.ones((), requires_grad=True)
    for total, count, images in ((6.0, 2, 2), (1.0, 8, 1)):
        ledger.add(Loss({"term": Sum(total * x, torch.tensor(count))}), images).backward()
    assert ledger.means()["term"] == pytest.approx(0.7)
    assert x.grad * ledger.correction() == pytest.approx(0.7)


def test_several_terms_with_unknown_counts_are_refused():
    term = Sum(torch.ones(()), torch.ones(()))
    with pytest.raises(InputError, match="nominal"):
        Ledger(2).add(Loss({"a": term, "b": term}), 2)


@pytest.mark.parametrize("name", ["adamw", "lars", "sgd"])
def test_state_round_trips_for_each_optimiser(images, name):
    settings = tiny("byol", {"optimizer.name": name})
    setup = setup_for(images, settings)
    first, second = learner_for(setup), learner_for(setup)
    for step, batch in batches_for(setup, first):
        (first if step < 5 else second).step(step, batch)
        if step == 4:
            second.load_state(first.state())
    assert_same(second.state(), trained(images, settings))
