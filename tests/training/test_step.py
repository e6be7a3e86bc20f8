import math

import pytest
import torch

from tests.support import RESNET, assert_same, batches_for, resolved_for, tiny, train_step_for, trained
from tutee.config.settings import Optimizer as Spec
from tutee.methods.base import Loss, Sum
from tutee.parallel.loss_accumulator import LossAccumulator
from tutee.system.errors import InputError
from tutee.training.optimizers import Optimizer
from tutee.training.schedules import rates_at


def first_gradient_norm(images, precision):
    resolved = resolved_for(images, tiny("dino", {"runtime.precision": precision}))
    train_step = train_step_for(resolved)
    if train_step.loss_scale:
        train_step.loss_scale.value = 128.0
    return train_step.step(*next(batches_for(resolved, train_step))).metrics()["grad_norm"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_close_to_fp32_but_not_the_same(images, precision):
    half, full = first_gradient_norm(images, precision), first_gradient_norm(images, "fp32")
    assert half == pytest.approx(full, rel=0.1)
    assert half != full


def test_an_fp16_overflow_halves_the_scale_and_skips(images):
    resolved = resolved_for(images, tiny("dino", {"runtime.precision": "fp16"}))
    train_step = train_step_for(resolved)
    train_step.loss_scale.value = 2.0**40
    before = train_step.state()
    outcome = train_step.step(*next(batches_for(resolved, train_step)))
    assert (outcome.skipped, outcome.overflow, train_step.loss_scale.value) == (True, True, 2.0**39)
    assert_same(train_step.state(), before)


def test_a_held_layer_gets_no_decay_moments_or_step_count(images):
    resolved = resolved_for(images, tiny("dino"))
    train_step = train_step_for(resolved)
    before = train_step.state()
    train_step.step(*next(batches_for(resolved, train_step, range(1))))
    after = train_step.state()
    assert torch.equal(after["student.head.last_layer.weight_v"], before["student.head.last_layer.weight_v"])
    assert not [name for name in after if name.startswith("optimizer.head.last_layer")]
    assert "optimizer.head.mlp.0.weight/step" in after


def test_channels_last_resnet_equals_the_plain_one(images):
    resolved_runs = [
        resolved_for(images, tiny("dino", RESNET, {"runtime.precision": "fp64", "runtime.fast": f}))
        for f in (True, False)
    ]
    fast, plain = map(train_step_for, resolved_runs)
    for step, batch in batches_for(resolved_runs[0], fast):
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
    resolved = resolved_for(images, tiny("dino", overrides))
    rates = [rates_at(step, resolved.settings, resolved.timeline) for step in range(101)]
    assert [rates[step].lr for step in (0, 4, 10, 55, 100)] == pytest.approx([0.001, 0.005, 0.01, 0.0050005, 1e-6])
    assert [rates[step].weight_decay for step in (0, 50, 100)] == pytest.approx([0.04, 0.22, 0.4])
    assert rates[25].momentum == pytest.approx(1 - 0.004 * (1 + math.cos(math.pi / 4)) / 2)


def test_the_accumulator_is_not_a_mean_of_means():
    losses, x = LossAccumulator(batch_size=3), torch.ones((), requires_grad=True)
    for total, count, images in ((6.0, 2, 2), (1.0, 8, 1)):
        losses.add(Loss({"term": Sum(total * x, torch.tensor(count))}), images).backward()
    assert losses.means()["term"] == pytest.approx(0.7)
    assert x.grad * losses.correction() == pytest.approx(0.7)


def test_a_term_and_a_statistic_of_one_name_are_refused():
    term = Sum(torch.ones(()), 2)
    with pytest.raises(InputError, match="names both"):
        LossAccumulator(2).add(Loss({"a": term}, {"a": term}), 2)


@pytest.mark.parametrize("method", ["hpm", "inpaint", "distill"])
def test_the_built_in_counts_need_no_second_attempt(images, method):
    resolved = resolved_for(images, tiny(method, {"runtime.micro_batch_size": 3}))
    train_step = train_step_for(resolved)
    assert not train_step.plan.run(*next(batches_for(resolved, train_step)), 1.0).miscounted()


@pytest.mark.parametrize("name", ["adamw", "lars", "sgd"])
def test_state_round_trips_for_each_optimiser(images, name):
    settings = tiny("byol", {"optimizer.name": name})
    resolved = resolved_for(images, settings)
    first, second = train_step_for(resolved), train_step_for(resolved)
    for step, batch in batches_for(resolved, first):
        (first if step < 5 else second).step(step, batch)
        if step == 4:
            second.load_state(first.state())
    assert_same(second.state(), trained(images, settings))
