"""What must hold for each method alike."""

import pytest
import torch
from torch import nn

from tests.support import (
    CPU,
    METHODS,
    RESNET,
    assert_same,
    batches_for,
    perturbed_method,
    resolved_for,
    tiny,
    train_step_for,
    trained,
    under,
)
from tutee.parallel.plan import Plan
from tutee.parallel.world import World
from tutee.training.step import TrainStep

FP64 = {"runtime.precision": "fp64"}
every_method = pytest.mark.parametrize("method", METHODS)


def without_batch_norm(method):
    """BatchNorm is the stated exception: it sees one micro-batch."""
    for network in filter(None, (method.student, method.teacher)):
        for module in network.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
    return method


@every_method
def test_micro_batch_size_leaves_the_weights_alone(images, method):
    def state(micro):
        dropout = {"backbone.args.proj_drop_rate": 0.1 if method == "byol" else 0.0}
        resolved = resolved_for(images, tiny(method, FP64, dropout, {"runtime.micro_batch_size": micro}))
        train_step = TrainStep(Plan(without_batch_norm(perturbed_method(resolved)), World(CPU)))
        for step, batch in batches_for(resolved, train_step, range(3, 5)):
            train_step.step(step, batch)
        return train_step.state()

    whole = state(8)
    for micro in (1, 3, 4):
        assert_same(state(micro), whole, 1e-11)


def test_stochastic_depth_is_really_on(images):
    on, off = (trained(images, tiny("dino", FP64, {"backbone.drop_path": rate})) for rate in (0.3, 0.0))
    assert (on["student.backbone.cls_token"] - off["student.backbone.cls_token"]).abs().max() > 1e-5


@every_method
def test_fast_paths_equal_their_plain_twins(images, method):
    resolved_runs = [resolved_for(images, tiny(method, FP64, {"runtime.fast": fast})) for fast in (True, False)]
    fast, plain = map(train_step_for, resolved_runs)
    for step, batch in batches_for(resolved_runs[0], fast):
        assert fast.step(step, batch).metrics() == pytest.approx(plain.step(step, batch).metrics(), abs=1e-10)
    assert_same(fast.state(), plain.state(), 1e-10)


@every_method
def test_every_trainable_tensor_gets_a_gradient(images, method):
    resolved = resolved_for(images, tiny(method))
    train_step = train_step_for(resolved)
    train_step.plan.run(*next(batches_for(resolved, train_step)), 1.0)
    weights = train_step.plan.student.weights()
    assert [name for name, w in weights.items() if w.requires_grad and w.grad is None] == []
    # HPM's relative loss compares predictions, so a shift of them all has no effect.
    idle = {name for name, w in weights.items() if w.requires_grad and not w.grad.any()}
    assert idle <= {"difficulty.out.bias", "difficulty.norm.bias"}


@every_method
def test_forward_and_backward_read_nothing_back(images, method):
    """The meta device has no values: reading one, or a shape that depends on one, raises."""
    resolved = resolved_for(images, tiny(method, {"runtime.micro_batch_size": 4}))
    train_step = train_step_for(resolved, torch.device("meta"))
    step, batch = next(batches_for(resolved, train_step))
    assert batch.colour  # The colour work is on the device too.
    losses = train_step.plan.run(step, batch, 1.0)
    assert all(mean.is_meta for mean in losses.means().values())


@pytest.mark.parametrize(("method", "backbone"), [*((method, {}) for method in METHODS), ("byol", RESNET)])
def test_recomputation_changes_nothing_not_even_batch_norm(images, method, backbone):
    settings = tiny(method, FP64, backbone)
    assert_same(trained(images, settings | {"runtime.recompute": True}), trained(images, settings), 1e-12)


@every_method
def test_a_non_finite_step_changes_nothing(images, method):
    resolved = resolved_for(images, tiny(method))
    train_step = train_step_for(resolved)
    (step, good), (_, bad), _ = batches_for(resolved, train_step)
    train_step.step(step, good)
    before = train_step.state()
    bad.pixels = {name: pixels * torch.nan for name, pixels in bad.pixels.items()}
    outcome = train_step.step(step + 1, bad)
    assert outcome.skipped
    assert next(iter(outcome.terms)) in outcome.culprit()
    for copy, original in train_step.method.teacher_copies(step + 1).items():  # They are due whatever the step does.
        before |= {f"teacher.{copy}{n}": before[f"teacher.{original}{n}"] for n in under(f"teacher.{copy}", before)}
    assert_same(train_step.state(), before)
