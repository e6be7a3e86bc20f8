"""What a step asks of the simulated device, and what happens when its memory is short. test_simulated.py runs this."""

import pytest
import timm
import torch
from torch.nn import functional as F

import tutee
from tests.simulated import device
from tests.simulated.every_verb import ON_DEVICE, TASKS, _short_heads, data_for  # noqa: F401
from tests.support import EVA, METHODS, RESNET, assert_same, final_state, pretrain, teacher_folder, tiny
from tutee.evaluation.solver import logistic_regression
from tutee.nets.layers.resizing import bilinear
from tutee.parallel.plan import Plan
from tutee.training.trainer import Trainer

SIMULATED = {"runtime.device": device.NAME, "monitor.health_images": 0}


class Watched(Exception):
    """Ends a run once a steady step has been seen."""


@pytest.fixture
def steady_step(monkeypatch):
    """Return a function that starts some training, and gives the traffic of its third step, with the loading."""
    step = Trainer._step

    def watched(trainer, *arguments):
        if trainer.progress.step < 2:
            return step(trainer, *arguments)
        with device.watching() as traffic:
            step(trainer, *arguments)
        raise Watched(traffic)

    def traffic_of(train):
        with pytest.raises(Watched) as ended:
            train()
        return ended.value.args[0]

    monkeypatch.setattr(Trainer, "_step", watched)
    return traffic_of


def assert_never_waits(traffic):
    assert traffic.reads.total() == 1, traffic.reads
    assert not traffic.blocking_uploads
    assert not traffic.unrepeatable


@pytest.mark.parametrize(
    "settings",
    [*map(tiny, METHODS), tiny("dino", EVA), tiny("byol", RESNET, {"optimizer.name": "lars"})],
    ids=[*METHODS, "eva", "lars"],
)
def test_a_step_of_each_method_reads_once(settings, steady_step, images, tmp_path):
    assert_never_waits(steady_step(lambda: pretrain(images, tmp_path, settings | SIMULATED)))


def test_a_step_of_adapt_reads_once(steady_step, images, tmp_path):
    assert_never_waits(
        steady_step(lambda: tutee.adapt(images, tmp_path, init=teacher_folder("vit"), steps=9, **ON_DEVICE))
    )


@pytest.mark.parametrize("task", [task for task in TASKS if task != "anomaly"])
def test_a_step_of_fine_tuning_reads_once(task, steady_step, tmp_path):
    data = data_for(task, tmp_path / "data")
    options = {"task": task, "finetune": True, "steps": 9, "image_size": 32, **ON_DEVICE}
    assert_never_waits(
        steady_step(lambda: tutee.fit(teacher_folder("resnet"), out=tmp_path / "run", **data, **options))
    )


def test_dino_sends_a_table_for_each_crop_size_and_not_a_value_for_each_layer(steady_step, images, tmp_path):
    traffic = steady_step(lambda: pretrain(images, tmp_path, tiny("dino", SIMULATED)))
    assert traffic.uploads.total() <= 10
    assert traffic.operators["_foreach_mul_"] <= 1


def test_the_solver_reads_once_for_each_gradient():
    features = torch.randn(200, 8, generator=torch.Generator().manual_seed(0))
    labels = features[:, :3].argmax(1)
    on_device = features.to(device.NAME), labels.to(device.NAME)
    with device.watching() as traffic:
        layer = logistic_regression(*on_device, 3, iterations=20)
    assert traffic.reads.total() <= 26
    torch.testing.assert_close(layer.weight.cpu(), logistic_regression(features, labels, 3, iterations=20).weight)


def test_resizing_by_products_is_torchs():
    maps = torch.randn(2, 3, 5, 7)
    found = bilinear(maps.to(device.NAME).requires_grad_(), (11, 9))
    torch.testing.assert_close(found.detach().cpu(), F.interpolate(maps, (11, 9), mode="bilinear"))


@pytest.mark.parametrize(("backbone", "saving"), [({}, "--micro-batch-size 2"), (RESNET, "runtime.recompute=true")])
def test_a_run_that_runs_out_of_memory_goes_on_to_the_same_weights(backbone, saving, images, tmp_path, monkeypatch):
    settings = tiny("dino", backbone, SIMULATED, {"runtime.precision": "fp64", "train.steps": 3})
    pretrain(images, tmp_path / "roomy", settings)
    score = Plan.score

    def short_of_memory(plan, output, target, context, *rest):
        if context.step and "local" in output and len(context) > 2 and not plan.settings.runtime.recompute:
            raise torch.OutOfMemoryError
        return score(plan, output, target, context, *rest)

    monkeypatch.setattr(Plan, "score", short_of_memory)
    monkeypatch.setattr("tutee.training.stages._sizes_its_micro_batch", lambda *_: False)
    said = []
    monkeypatch.setattr("tutee.training.step.logger.warning", said.append)
    pretrain(images, tmp_path / "tight", settings)
    assert saving in said[-1]
    assert_same(final_state(tmp_path / "tight"), final_state(tmp_path / "roomy"), 1e-8)


def test_the_micro_batch_follows_the_free_memory(images, monkeypatch):
    def planned(free_bytes):
        monkeypatch.setattr(device.RUNTIME, "free_bytes", free_bytes)
        settings = tiny("dino", SIMULATED, {"train.batch_size": 16})
        return tutee.pretrain(images, settings=settings, dry_run=True, quiet=True)["runtime"].get(
            "micro_batch_size", 16
        )

    sizes = [planned(2**power) for power in (30, 21, 20, 10)]
    assert sizes == sorted(sizes, reverse=True)
    assert (sizes[0], sizes[-1]) == (16, 1)


def test_a_fast_device_neither_enlarges_small_images_far_nor_plans_thousands_of_epochs(images, tmp_path, monkeypatch):
    monkeypatch.setattr("tutee.training.allowance.matrix_speed", lambda *_: 1e6)
    monkeypatch.setattr("tutee.training.estimate._step_seconds", lambda *_: 1e-3)
    model = tmp_path / "start.pth"
    torch.save(timm.create_model("vit_tiny_patch16_224").state_dict(), model)
    plan = tutee.adapt(images, init=model, time="10m", dry_run=True, **ON_DEVICE)
    assert max(plan["views"]["size"]) <= 112
    assert plan["train"]["steps"] == 3000
