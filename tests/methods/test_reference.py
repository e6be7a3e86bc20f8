"""The product's own step against values from each method's published code."""

import pytest
import torch

from tests.support import CPU, reference, setup_for, tiny, under
from tutee.data.views import Batch
from tutee.engine.assemble import build_method
from tutee.engine.learner import Learner
from tutee.engine.plans.local import Plan


def constant(lr, batch_size, decay):
    return {
        "train.batch_size": batch_size,
        "optimizer.lr": lr * 256 / batch_size,
        "optimizer.final_lr": lr,
        "optimizer.warmup": 0.0,
        "optimizer.eps": 1e-8,
        "optimizer.weight_decay": decay,
        "optimizer.final_weight_decay": decay,
        "teacher.momentum": 0.9,
        "teacher.final_momentum": 0.9,
        "backbone.drop_path": 0.0,
        "data.mean": [0.5] * 3,
        "data.std": [0.5] * 3,
        "runtime.precision": "fp64",
    }


def learner_from(images, settings, weights):
    setup = setup_for(images, settings)
    learner = Learner(Plan(build_method(setup), setup.settings, CPU))
    assert learner.plan.student.weights().keys() == weights.keys()
    for network in (learner.plan.student, learner.plan.teacher):
        for name, weight in network.weights().items():
            weight.data.copy_(weights[name])
    return learner


def as_batch(**groups):
    """From (views, images, C, H, W)."""
    return Batch({name: views.permute(1, 0, 3, 4, 2) for name, views in groups.items()})


def check_gradients(learner, batch, expected, step=0):
    ledger = learner.plan.run(step, batch, 1.0)
    found = {n: w.grad * ledger.correction() for n, w in learner.plan.student.weights().items() if w.grad is not None}
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7)
    learner.plan.student.zero_grad()


def check_weights(learner, stored):
    for network in (learner.plan.student, learner.plan.teacher):
        for name, weight in network.weights().items():
            found, expected = weight.detach(), stored[f"{network.role}.{name}"]
            if name.endswith("qkv.bias"):  # The key's bias has no gradient, and Adam magnifies its rounding noise.
                found, expected = found.view(3, -1)[::2], expected.view(3, -1)[::2]
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-6, msg=lambda m, n=name: f"{n}: {m}")


@pytest.mark.parametrize(("fast", "micro"), [(True, 4), (False, 4), (True, 3)])
def test_dino(images, fast, micro):
    stored = reference("dino")
    runtime = {"runtime.fast": fast, "runtime.micro_batch_size": micro, "method.freeze_last_layer_epochs": 0.1}
    learner = learner_from(images, tiny("dino", constant(0.01, 4, 0.04), runtime), under("init.", stored))
    batches = [as_batch(**{size: stored[f"input.{size}"][step] for size in ("global", "local")}) for step in range(3)]
    check_gradients(learner, batches[0], under("grad0.", stored))
    losses = [learner.step(step, batch).metrics()["loss"] for step, batch in enumerate(batches)]
    assert losses == pytest.approx(stored["loss"].tolist(), abs=1e-7)
    torch.testing.assert_close(learner.method.state["center"], stored["center"][0], rtol=0, atol=1e-7)
    check_weights(learner, stored)


@pytest.mark.parametrize("fast", [True, False])
def test_byol(images, fast):
    stored = reference("byol")
    settings = tiny("byol", constant(0.2, 6, 0.01), {"optimizer.name": "lars", "runtime.fast": fast})
    learner = learner_from(images, settings, under("init.", stored))
    batches = [as_batch(first=views[:1], second=views[1:]) for views in stored["input.views"]]
    check_gradients(learner, batches[0], under("grad0.", stored))
    losses = [learner.step(step, batch).metrics()["loss"] for step, batch in enumerate(batches)]
    assert losses == pytest.approx(stored["loss"].tolist(), abs=1e-7)
    check_weights(learner, stored)
