"""The product's own step against values from each method's published code."""

import numpy as np
import pytest
import torch

from tests.support import CPU, reference, resolved_for, tiny, under
from tutee.data.augment.views import Batch
from tutee.methods.hpm import absolute_loss
from tutee.methods.inpaint import quality
from tutee.nets.decoders import FEATURES
from tutee.nets.layers.positions import sine_cosine
from tutee.nets.stage import Context
from tutee.parallel.plan import Plan
from tutee.parallel.world import World
from tutee.training.networks import build_method
from tutee.training.step import TrainStep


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
    resolved = resolved_for(images, settings)
    train_step = TrainStep(Plan(build_method(resolved), World(CPU)))
    assert train_step.plan.student.weights().keys() == weights.keys()
    for network in (train_step.plan.student, train_step.plan.teacher):
        for name, weight in network.weights().items():
            weight.data.copy_(weights[name])
    return train_step


def as_batch(**groups):
    """From (views, images, C, H, W)."""
    return Batch({name: views.permute(1, 0, 3, 4, 2) for name, views in groups.items()})


def check_gradients(train_step, batch, expected, step=0):
    losses = train_step.plan.run(step, batch, 1.0)
    found = {
        n: w.grad * losses.correction() for n, w in train_step.plan.student.weights().items() if w.grad is not None
    }
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-7)
    train_step.plan.student.zero_grad()


def check_weights(train_step, stored):
    for network in (train_step.plan.student, train_step.plan.teacher):
        for name, weight in network.weights().items():
            found, expected = weight.detach(), stored[f"{network.role}.{name}"]
            if name.endswith("qkv.bias"):  # The key's bias has no gradient, and Adam magnifies its rounding noise.
                found, expected = found.view(3, -1)[::2], expected.view(3, -1)[::2]
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-6, msg=lambda m, n=name: f"{n}: {m}")


@pytest.mark.parametrize(("fast", "micro"), [(True, 4), (False, 4), (True, 3)])
def test_dino(images, fast, micro):
    stored = reference("dino")
    runtime = {"runtime.fast": fast, "runtime.micro_batch_size": micro, "method.freeze_last_layer_epochs": 0.1}
    train_step = learner_from(images, tiny("dino", constant(0.01, 4, 0.04), runtime), under("init.", stored))
    batches = [as_batch(**{size: stored[f"input.{size}"][step] for size in ("global", "local")}) for step in range(3)]
    check_gradients(train_step, batches[0], under("grad0.", stored))
    losses = [train_step.step(step, batch).metrics()["loss"] for step, batch in enumerate(batches)]
    assert losses == pytest.approx(stored["loss"].tolist(), abs=1e-7)
    torch.testing.assert_close(train_step.method.state["center"], stored["center"][0], rtol=0, atol=1e-7)
    check_weights(train_step, stored)


@pytest.mark.parametrize("fast", [True, False])
def test_byol(images, fast):
    stored = reference("byol")
    settings = tiny("byol", constant(0.2, 6, 0.01), {"optimizer.name": "lars", "runtime.fast": fast})
    train_step = learner_from(images, settings, under("init.", stored))
    batches = [as_batch(first=views[:1], second=views[1:]) for views in stored["input.views"]]
    check_gradients(train_step, batches[0], under("grad0.", stored))
    losses = [train_step.step(step, batch).metrics()["loss"] for step, batch in enumerate(batches)]
    assert losses == pytest.approx(stored["loss"].tolist(), abs=1e-7)
    check_weights(train_step, stored)


def hpm_names(tensors):
    renamed = {}
    for name, value in tensors.items():
        stream = "difficulty" if "_losspred" in name else "decoder"
        name = (
            name.replace("_losspred", "")
            .replace("decoder_embed", "bridge.embed")
            .replace("decoder_pred", "decoder_out")
        )
        name = name.replace("decoder_", f"{stream}.").replace("mask_token", "bridge.mask_token")
        renamed[name if name.startswith(("bridge", stream)) else f"backbone.{name}"] = value
    renamed.pop("decoder.pos_embed", None)
    return renamed


def hpm_pass(images, overrides):
    stored = reference("hpm")
    train_step = learner_from(images, tiny("hpm", constant(0.1, 4, 0.0), overrides), hpm_names(under("init.", stored)))
    method, context = train_step.method, Context(0, 0, np.arange(4), CPU)
    method.mask = lambda *_: stored["input.mask"]
    views = {"image": stored["input.images"].double() / 255}
    target = method.teacher(method.teacher_input(views, context), context)
    return stored, train_step, method.student(method.student_input(views, {}, context), context), target


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("fast", [True, False])
def test_hpm_outputs_losses_and_gradients(images, fast):
    stored, train_step, output, target = hpm_pass(images, {"runtime.fast": fast})
    losses, _ = train_step.method.patch_losses(output, target)
    close(target["difficulty"], stored["unmasked.predicted_loss"])
    close(output["decoder"], stored["masked.prediction"])
    close(output["difficulty"], stored["masked.predicted_loss"])
    close(losses, stored["masked.patch_loss"])
    absolute = absolute_loss(output["difficulty"], losses)
    close(absolute.total / absolute.count, stored["loss.absolute"])
    batch = as_batch(image=stored["input.images"][None])
    check_gradients(train_step, batch, hpm_names(under("grad0.", stored)))
    terms = train_step.step(0, batch).terms
    close(terms["reconstruction_loss"], stored["loss.pixels_normalised"])
    close(terms["difficulty_loss"], stored["loss.relative"])


def test_hpm_raw_pixel_and_feature_losses(images):
    stored, train_step, output, target = hpm_pass(images, {"method.normalise_pixels": False})
    method = train_step.method
    close(method.patch_losses(output, target)[0].mean(), stored["loss.pixels_raw"])
    method.options = method.options.model_copy(update={"target": "ema"})
    close(method.patch_losses(output, {FEATURES: stored["input.feature_target"]})[0].mean(), stored["loss.features"])


def test_hpm_ema_features_and_fixed_positions(images):
    stored, resolved = (
        reference("hpm"),
        resolved_for(images, tiny("hpm", constant(0.1, 4, 0.0), {"method.target": "ema"})),
    )
    method, context = build_method(resolved), Context(0, 0, np.arange(4), CPU)
    close(method.student.weights()["backbone.pos_embed"].double(), stored["init.pos_embed"])
    close(sine_cosine((4, 4), 8, 1), stored["init.decoder_pos_embed"])
    method.teacher.double()
    for name, value in hpm_names(under("init.", stored)).items():
        if name.startswith("backbone."):
            method.teacher.weights()[name].copy_(value)
    target = method.teacher(method.teacher_input({"image": stored["input.images"].double() / 255}, context), context)
    close(target[FEATURES], stored["unmasked.features"][:, 1:])


def test_inpaint_loss_psnr_and_ssim(images):
    stored, method = reference("inpaint"), build_method(resolved_for(images, tiny("inpaint")))
    painted, originals, holes = stored["input.output"], stored["input.images"].double() / 255, stored["input.mask"]
    loss = method.loss({"image": painted, "_images": originals, "_holes": holes}, {}, None).terms["hole_loss"]
    close(loss.total / loss.count, stored["loss"])
    means = {name: float(entry.total / entry.count) for name, entry in quality(painted, originals, holes).items()}
    scores = method.scores(means | {"neighbours": 1.0})
    for name in ("holes.psnr", "holes.ssim", "composite.psnr", "composite.ssim"):
        assert scores[name.replace(".", "_")] == pytest.approx(stored[name].item(), abs=1e-6)
