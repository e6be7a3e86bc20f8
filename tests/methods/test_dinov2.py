"""DINOv2, Gram anchoring and LeJEPA against values from their authors' code, and the masks against their rules."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from tests.methods.test_reference import as_batch, constant
from tests.support import CPU, assert_same, batches_for, pretrain, reference, resolved_for, tiny, train_step_for, under
from tutee.config.settings import Settings
from tutee.config.tables import merge, validate
from tutee.config.timeline import Timeline
from tutee.methods import dinov2, lejepa, recipe
from tutee.methods.dinov2 import Dinov2
from tutee.methods.masks import BatchMasks, rectangles_mask
from tutee.nets.backbones.adaptor import grid_of
from tutee.nets.stage import Context
from tutee.parallel.plan import Plan
from tutee.parallel.world import World
from tutee.system import keyed
from tutee.training.networks import build_method
from tutee.training.schedules import rates_at
from tutee.training.step import TrainStep

WARM = {
    "method.teacher_temperature": 0.07,
    "method.final_teacher_temperature": 0.07,
    "method.koleo_group": 64,
    "method.koleo_weight": 0.1,
}


def close(found, expected, tolerance=1e-12):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


def given_masks(hidden):
    """(2, images, patches) by step, in place of the method's own, with room for padding."""
    return SimpleNamespace(
        of=lambda c: hidden[c.step][:, c.positions].flatten(0, 1).numpy(), room=lambda views: 8 * views
    )


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("case", ["centering", "sinkhorn", "dinov3"])
def test_the_losses(images, case, fast):
    stored, targets = reference("dinov2"), "centering" if case == "centering" else "sinkhorn"
    options = {"method.targets": targets, "method.out_dim": 24, "method.patch_out_dim": 20, "views.local_crops": 3}
    if case == "dinov3":
        options |= {
            "method.gram_weight": 2,
            "method.gram_anchor_step": 1,
            "method.gram_from": 1,
            "method.gram_ramp_steps": 1,
        }
    runtime = {"runtime.precision": "fp64", "runtime.fast": fast, "train.batch_size": 6}
    plan = Plan(build_method(resolved_for(images, tiny("dinov2-sinkhorn", WARM, options, runtime))), World(CPU))
    method, context = plan.method, Context(0, 2, np.arange(6), CPU)
    method.masks = given_masks([stored["input.mask"]] * 3)
    for name, center in method.state.items():
        center.copy_(stored[f"input.center.{name.removesuffix('_center')}"])
    student = {name: x.clone().requires_grad_() for name, x in under("input.student.", stored).items()}
    target = method._masked(context, student["global"]) | {"global": stored["input.teacher.global"].flatten(0, 1)}
    target[dinov2.PATCHES] = F.pad(stored["input.teacher.patch"], (0, 0, 0, 70), value=5.0)
    target[grid_of(dinov2.ANCHOR)] = stored["input.anchor.patch_features"].view(12, 8, 8, 8)
    target |= plan.whole_batch([target], 2)
    output = {size: student[size].flatten(0, 1) for size in ("global", "local")}
    output[dinov2.PATCHES] = F.pad(student["patch"], (0, 0, 0, 70))
    output |= {
        dinov2.FEATURES: student["class_features"].flatten(0, 1),
        dinov2.GRID: student["patch_features"].view(12, 4, 4, 8),
    }
    loss = method.loss(output, target, context)
    terms = {name: s.total / s.count for name, s in (loss.terms | method.batch_loss(output, {}, context).terms).items()}
    sum(terms.values()).backward()
    close(sum(terms.values()), stored[f"{case}.loss.total"])
    close({name: x.grad for name, x in student.items() if x.grad is not None}, under(f"{case}.grad.", stored))
    if case == "dinov3":
        return
    for name in ("global", "local", "patch"):
        close(terms[f"{name}_loss"], stored[f"{case}.loss.{name}"])
    for kind, name in (("class", "global"), ("patch", "patch")):
        close(
            (stored[f"input.teacher.{name}"] / 0.07 + method.shift(kind, target, 2)).softmax(-1),
            stored[f"{case}.target.{kind}"],
        )
    method.update({name: s.total / s.count for name, s in loss.statistics.items()})
    close({name.removesuffix("_center"): x for name, x in method.state.items()}, under(f"{case}.center.", stored))


def test_koleo_and_its_groups():
    stored = reference("dinov2")
    features = stored["input.student.class_features"].requires_grad_()
    close(per_view := dinov2.koleo(features, 64), stored["koleo.per_view"])
    close(per_view.sum(), stored["koleo.loss"])
    close(torch.autograd.grad(per_view.sum(), features)[0], stored["koleo.grad"])
    close(dinov2.koleo(features, 3), (dinov2.koleo(features[:, :3], 64) + dinov2.koleo(features[:, 3:], 64)) / 2)


@pytest.mark.parametrize(
    ("clamp", "name"), [("none", "gram"), ("both", "gram.clamp_both"), ("anchor", "gram.clamp_anchor")]
)
def test_gram(clamp, name):
    stored = reference("dinov2")
    grid, anchor = (
        stored["input.student.patch_features"].requires_grad_(),
        stored["input.anchor.patch_features"].view(12, 8, 8, 8),
    )
    close(dinov2.resized_features(anchor, (4, 4)).reshape(2, 6, 16, 8), stored["gram.resized"])
    close(loss := dinov2.gram_loss(grid.view(12, 4, 4, 8), anchor, clamp).mean(), stored[f"{name}.loss"])
    close(torch.autograd.grad(loss, grid)[0], stored[f"{name}.grad"])


def as_ours(tensors):
    """The mask token is no part of timm's model, whose position table has rows for the registers."""
    tensors = {name.replace("backbone.mask_token", "mask_token"): x for name, x in tensors.items()}
    table = tensors["backbone.pos_embed"]
    return tensors | {"backbone.pos_embed": torch.cat([table[:, :1], 0 * table[:, :2], table[:, 1:]], 1)}


@pytest.mark.parametrize(("fast", "micro"), [(True, 4), (False, 4), (True, 3)])
def test_three_whole_steps(images, fast, micro):
    stored = reference("dinov2-steps")
    width = len(stored["init.backbone.blocks.0.mlp.fc1.bias"]) / 16
    options = {"method.freeze_last_layer_steps": 1, "method.projection_lr_factor": 0.2, "optimizer.layer_decay": 0.9}
    options |= {"backbone.args.init_values": 1.0, "backbone.args.mlp_ratio": width, "optimizer.scaling": "linear"}
    settings = tiny(
        "dinov2", constant(0.01, 4, 0.04), WARM, options, {"runtime.fast": fast, "runtime.micro_batch_size": micro}
    )
    train_step = TrainStep(plan := Plan(build_method(resolved_for(images, settings)), World(CPU)))
    plan.method.masks = given_masks(stored["input.mask"])
    for network in (plan.student, plan.teacher):
        for name, weight in network.weights().items():
            weight.data.copy_(as_ours(under("init.", stored))[name])
    batches = [as_batch(**{size: stored[f"input.{size}"][step] for size in ("global", "local")}) for step in range(3)]
    losses, norms = [], []
    for step, batch in enumerate(batches):
        _, gradients, correction = train_step.differentiate(step, batch, None, None)
        if step == 0:
            close({name: x * correction for name, x in gradients.items()}, as_ours(under("grad0.", stored)), 1e-7)
        parts = ([x.flatten() for n, x in gradients.items() if n.startswith("head.") == head] for head in (False, True))
        norms.append(torch.stack([torch.cat(part).norm() * correction for part in parts]))
        losses.append(train_step.step(step, batch).metrics()["loss"])
    assert losses == pytest.approx(stored["loss"].tolist(), abs=1e-7)
    close(torch.stack(norms), stored["grad_norm"], 1e-7)
    close({name.removesuffix("_center"): x for name, x in plan.method.state.items()}, under("center.", stored), 1e-7)
    for network in (plan.student, plan.teacher):
        close({n: w.detach() for n, w in network.weights().items()}, as_ours(under(f"{network.role}.", stored)), 1e-7)


def test_the_short_recipes_schedules():
    stored, settings = under("schedule.", reference("dinov2-steps")), validate(Settings, merge(recipe("dinov2-short")))
    method = SimpleNamespace(options=dinov2.Dinov2.options_from(settings.method))
    for place, step in enumerate(stored["step"].tolist()):
        lr, decay, momentum = rates_at(step, settings, Timeline(settings.train.steps, 1250))
        found = {"lr": lr, "decay": decay, "ema": momentum, "tau": dinov2.Dinov2.teacher_temperature(method, step)}
        found["last_layer_lr"] = 0 if dinov2.Dinov2.resting_parameters(method, step) else lr
        assert found == pytest.approx({name: float(stored[name][place]) for name in found}, abs=1e-12)


def test_the_anchor_is_the_teacher_of_its_step_and_sees_the_same_crop_plainly(images):
    options = {"method.gram_anchor_step": 2, "method.gram_refresh_every": 2, "method.gram_refreshes": 1}
    resolved = resolved_for(
        images, tiny("dinov2-gram", options, {"views.jitter": 0.0, "views.grey": 0.0, "views.solarise": 1.0})
    )
    train_step, copied, terms = train_step_for(resolved), [], []
    for step, batch in batches_for(resolved, train_step, range(8)):
        terms.append(train_step.step(step, batch).metrics()["gram_loss"])
        weights = train_step.plan.teacher.weights()
        copied.append(torch.equal(weights["anchor.cls_token"], weights["backbone.cls_token"]))
    assert [step + 1 for step, same in enumerate(copied) if same] == [2, 6]
    assert [term > 0 for term in terms] == [False] * 5 + [True] * 3
    views = batch.views(slice(None), torch.float32)
    plain = F.avg_pool2d(views["anchor"], 2)
    assert (
        (torch.minimum(plain, 1 - plain) - views["global"]).abs().mean() < 0.01 < (plain - views["global"]).abs().mean()
    )


def test_masks_cover_half_the_views_with_ratios_across_the_range():
    masks = BatchMasks((16, 16), 64, 0.5, (0.1, 0.5))
    for step in range(5):
        whole = masks.of(Context(0, step, np.arange(32), CPU))
        hidden = np.sort(whole.sum(1))
        assert not hidden[:32].any()
        assert np.abs(hidden[32:] / 256 - np.linspace(0.1, 0.5, 32)).max() < 0.05
        assert 0.9 * masks.room(64) < hidden.sum() <= masks.room(64)
        part = masks.of(Context(0, step, np.arange(8, 12), CPU))
        assert np.array_equal(part, whole.reshape(2, 32, -1)[:, 8:12].reshape(8, -1))
        assert part.sum() <= masks.room(8)


def test_a_mask_is_made_of_rectangles_and_never_passes_its_goal():
    for number in range(50):
        mask = rectangles_mask(keyed.key(number), (14, 10), 60)
        assert 50 <= mask.sum() <= 60
        assert (mask[1:] & mask[:-1]).sum() + (mask[:, 1:] & mask[:, :-1]).sum() > mask.sum()


@pytest.mark.parametrize(("case", "views", "weight"), [("multicrop", 2, 0.05), ("all_global", 5, 0.02)])
def test_lejepas_loss(images, case, views, weight):
    stored = reference("lejepa")
    method = build_method(
        resolved_for(images, tiny("lejepa", {"method.global_views": views, "method.sigreg_weight": weight}))
    )
    method.directions, z = lambda _: stored["input.directions"].numpy(), stored["input.projections"].requires_grad_()
    loss = method.batch_loss({lejepa.PROJECTIONS: z.flatten(0, 1)}, {}, Context(0, 0, np.arange(12), CPU))
    close(total := sum(term.total / term.count for term in loss.terms.values()), stored[f"{case}.loss"])
    close(torch.autograd.grad(total, z)[0], stored[f"{case}.grad"])
    close(lejepa.invariance(z, views), stored[f"{case}.invariance"])


def test_sigreg_and_invariance():
    stored = reference("lejepa")
    z, directions = stored["input.projections"].requires_grad_(), stored["input.directions"]
    close(lejepa.quadrature(z), (stored["sigreg.knots"], stored["sigreg.weights"]))
    close(statistic := lejepa.epps_pulley(z, directions), stored["sigreg.per_direction"])
    close(pooled := lejepa.epps_pulley(z.view(1, 60, 16), directions).mean(), stored["pooled.sigreg"])
    agreement = lejepa.invariance(z, 2)
    close((statistic.mean(), agreement + 0.02 * pooled), (stored["sigreg.loss"], stored["pooled.loss"]))
    for value, name in (
        (statistic.mean(), "sigreg.grad"),
        (agreement, "multicrop.invariance_grad"),
        (agreement + 0.02 * pooled, "pooled.grad"),
    ):
        close(torch.autograd.grad(value, z, retain_graph=True)[0], stored[name])


def test_directions_are_uniform_on_the_sphere_and_belong_to_the_step():
    def drawn(step, positions):
        return lejepa.random_directions(Context(0, step, positions, CPU).shared("directions", 2 * 3 * 4000), 3)

    found = drawn(0, np.arange(2))
    assert np.array_equal(found, drawn(0, np.arange(5, 9)))
    assert not np.allclose(found, drawn(1, np.arange(2)))
    # On the sphere in three dimensions each coordinate is uniform.
    assert np.abs(np.sort(found) - np.linspace(-1, 1, 4000)).max() < 4 / math.sqrt(4000)


def test_a_skipped_step_still_sets_the_anchor(images):
    resolved = resolved_for(images, tiny("dinov2-gram"))
    train_step = train_step_for(resolved)
    next(iter(train_step.trained.values())).data.fill_(torch.nan)
    assert train_step.step(*next(batches_for(resolved, train_step, range(1)))).skipped
    state = train_step.state()
    assert_same(under("teacher.anchor.blocks.", state), under("teacher.backbone.blocks.", state))


def test_a_schedule_that_outlasts_the_run_gets_a_warning(images, tmp_path):
    summary = pretrain(images, tmp_path, tiny("dinov2-gram", {"method.gram_from": 100, "train.steps": 4}))
    assert summary["warnings"][0] == "method.gram_from = 100 is over the run's 4 steps."


def test_a_recipes_shape_does_not_stick_to_another_backbone():
    assert "args" not in Dinov2.recipes()["dinov2-long"]["backbone"]
