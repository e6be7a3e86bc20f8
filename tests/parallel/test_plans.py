"""The plan changes the speed, never the result: real processes in fp64 against one process."""

import functools
import gc
import json

import psutil
import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

from tests.ranks import Ranks, train_step_on, trained_on_ranks
from tests.support import (
    CPU,
    METHODS,
    MIT,
    RESNET,
    assert_same,
    batches_for,
    heavy_but,
    perturbed_method,
    pretrain,
    resolved_for,
    tiny,
    train_step_for,
    trained,
)
from tutee.nets.stage import Network
from tutee.parallel.world import joined
from tutee.training.build import step_inputs

PLANS = {
    "ddp": {"runtime.plan": "ddp"},
    "fsdp": {"runtime.plan": "fsdp"},
    **{name: {"runtime.schedule": name} for name in ("gpipe", "1f1b", "tspipe")},
    **{f"{name}-strict": {"runtime.schedule": name, "runtime.strict": True} for name in ("gpipe", "1f1b", "tspipe")},
}


def case(method, *overrides):
    """Micro-batches of 4, 4 and 2."""
    return tiny(
        method, {"runtime.precision": "fp64", "train.batch_size": 10, "runtime.micro_batch_size": 4}, *overrides
    )


@functools.cache
def _alone(data, settings, stale_from, poison):
    resolved = resolved_for(data, json.loads(settings))
    train_step = train_step_for(resolved)
    teacher = train_step.plan.teacher.weights()
    history = [{name: weight.clone() for name, weight in teacher.items()}] * 2
    run = train_step.plan.run

    def run_with_the_older_teacher(step, *arguments):
        for name, weight in teacher.items():
            weight.copy_(history[-2 if step >= stale_from else -1][name])
        losses = run(step, *arguments)
        for name, weight in teacher.items():
            weight.copy_(history[-1][name])
        return losses

    train_step.plan.run = run_with_the_older_teacher
    for step, batch in batches_for(resolved, train_step):
        if step == poison:
            batch.pixels = {name: pixels * torch.nan for name, pixels in batch.pixels.items()}
        if not train_step.step(step, batch).skipped:
            history.append({name: weight.clone() for name, weight in teacher.items()})
    return train_step.state()


def alone(data, settings, stale_from=99, poison=None):
    """One process; from step `stale_from` on, with a teacher that is one step old."""
    return _alone(data, json.dumps(settings), stale_from, poison)


def tensors(state):
    return {name: torch.from_numpy(value) for name, value in state.items() if not name.startswith("older.")}


@pytest.mark.parametrize("plan", heavy_but(PLANS, "ddp", "fsdp", "1f1b-strict", "tspipe"))
@pytest.mark.parametrize("method", heavy_but(METHODS, "dino", "simclr", "dinov2-gram"))
def test_three_steps_give_the_weights_of_one_process(two_ranks, images, method, plan):
    found = tensors(two_ranks(trained_on_ranks, images, case(method, PLANS[plan])))
    assert_same(found, alone(images, case(method), 0 if "tspipe" in plan else 99), 1e-8)


def test_the_older_teacher_differs_from_the_fresh_one_unless_frozen(images):
    for method, differs in (("dino", True), ("byol", True), ("mae-ema", True), ("distill", False)):
        stale, fresh = alone(images, case(method), 0), alone(images, case(method))
        assert (max((stale[name] - fresh[name]).abs().max() for name in fresh) > 1e-6) == differs


@pytest.mark.heavy
def test_tspipe_with_synchronous_first_steps(two_ranks, images):
    found = two_ranks(trained_on_ranks, images, case("byol", PLANS["tspipe"], {"runtime.sync_steps": 5}))
    assert_same(tensors(found), alone(images, case("byol"), 5), 1e-8)


@pytest.mark.parametrize("plan", ["ddp", "fsdp", "tspipe"])
@pytest.mark.heavy
def test_resnet_batch_norm_lars_and_recomputation(two_ranks, images, plan):
    settings = case("byol", RESNET, {"optimizer.name": "lars", "views.size": 32})
    found = two_ranks(trained_on_ranks, images, settings | PLANS[plan] | {"runtime.recompute": True})
    assert_same(tensors(found), alone(images, settings, 0 if plan == "tspipe" else 99), 1e-8)


@pytest.mark.parametrize("plan", ["ddp", "fsdp", "1f1b", "tspipe"])
@pytest.mark.heavy
def test_a_step_is_skipped_by_all_ranks_together(two_ranks, images, plan):
    found = two_ranks(trained_on_ranks, images, case("byol", PLANS[plan]), range(3, 6), None, 4)
    assert_same(tensors(found), alone(images, case("byol"), 0 if plan == "tspipe" else 99, poison=4), 1e-8)


@pytest.mark.heavy
def test_a_state_moves_from_plan_to_plan(two_ranks, images):
    state = None
    for step, plan in zip(range(3, 6), ("fsdp", "1f1b", "fsdp"), strict=True):
        state = two_ranks(trained_on_ranks, images, case("dino", PLANS[plan]), range(step, step + 1), state)
    assert_same(tensors(state), alone(images, case("dino")), 1e-8)


@pytest.mark.parametrize("method", ["byol", "hpm"])
@pytest.mark.heavy
def test_tspipe_resumes_to_the_same_bits(two_ranks, images, method):
    settings = case(method, PLANS["tspipe"], {"runtime.precision": "fp32"})
    resumed = two_ranks(
        trained_on_ranks, images, settings, range(5, 7), two_ranks(trained_on_ranks, images, settings, range(3, 5))
    )
    assert_same(tensors(resumed), tensors(two_ranks(trained_on_ranks, images, settings, range(3, 7))))


@pytest.mark.heavy
def test_four_ranks_as_two_by_two_and_as_four_stages(images):
    ranks = Ranks(4)
    try:
        for method, plan, stages in (
            ("moco", "1f1b", 2),
            ("byol", "tspipe", 2),
            ("hpm-teacher", "tspipe-strict", 4),
            ("inpaint-mit", "1f1b-strict", 4),
        ):
            found = ranks(trained_on_ranks, images, case(method, PLANS[plan], {"runtime.stages": stages}))
            assert_same(tensors(found), alone(images, case(method), 0 if "tspipe" in plan else 99), 1e-8)
    finally:
        ranks.close()


def _held_elements(data, settings):
    with joined(CPU) as world:
        train_step = train_step_on(world, resolved_for(data, settings))
        held = sum(train_step.plan.local(w).numel() for w in train_step.method.student.parameters() if not w.is_meta)
        return world.gather((held, sum(w.numel() for w in train_step.optimizer.weights.values())))


@pytest.mark.parametrize("plan", ["fsdp", "1f1b"])
@pytest.mark.heavy
def test_a_rank_keeps_only_its_own_part(two_ranks, images, plan):
    held, optimised = zip(*two_ranks(_held_elements, images, case("byol", PLANS[plan])), strict=True)
    whole = sum(w.numel() for w in perturbed_method(resolved_for(images, case("byol"))).student.parameters())
    assert sum(held) == sum(optimised) == whole
    assert min(held) > 0


def _reductions(data, settings):
    with joined(CPU) as world:
        resolved, calls = resolved_for(data, settings), []
        train_step = train_step_on(world, resolved)
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        train_step.plan.forward.register_comm_hook(
            None, lambda _, bucket: calls.append(bucket.is_last()) or allreduce_hook(None, bucket)
        )
        train_step.step(3, *next(step_inputs(resolved, train_step.plan, range(3, 4), 0)))
        return sum(calls)


def test_ddp_reduces_gradients_once_a_step(two_ranks, images):
    assert two_ranks(_reductions, images, case("dino")) == 1


class _AsTensors(nn.Module):
    def __init__(self, stages, context):
        super().__init__()
        self.network, self.context = Network(stages), context

    def forward(self, x):
        return self.network({"image": x}, self.context)["image"]


def _against_torch_pipelining(data, settings):
    """The same two stages under torch's own GPipe, as the largest difference between the gradients."""
    with joined(CPU) as world:
        resolved = resolved_for(data, settings)
        train_step = train_step_on(world, resolved)
        plan, method = train_step.plan, train_step.method
        losses = plan.run(3, next(step_inputs(resolved, plan, range(3, 4), 0))[0], 1.0)
        ours = {name: w.grad * losses.correction() for name, w in plan.student.weights().items()}
        plan.student.zero_grad()

        whole = train_step_for(resolved_for(data, settings | {"runtime.micro_batch_size": 8}))
        micro, (_, batch) = whole.plan.micro_batches[0], next(batches_for(resolved, whole))
        context = whole.plan.context(3, micro)
        flow = method.student_input(whole.plan.views(batch, micro, context), {}, context)

        def loss(painted, target):
            return ((painted - target[:, :3]).square() * target[:, 3:]).sum() / flow["_holes"].sum()

        stage = PipelineStage(_AsTensors(plan.student.stages, context), world.rank, 2, CPU, group=dist.new_group())
        schedule = ScheduleGPipe(stage, 2, loss_fn=loss, scale_grads=False)
        schedule.step(flow["image"]) if world.first else schedule.step(
            target=torch.cat([flow["_images"], flow["_holes"]], 1)
        )
        errors = [
            ((w.grad - ours[name]).norm() / ours[name].norm()).item() for name, w in plan.student.weights().items()
        ]
        return max(world.gather(max(errors)))


@pytest.mark.heavy
def test_gradients_equal_those_of_torch_pipelining(two_ranks, images):
    settings = case(
        "inpaint", PLANS["gpipe"], {"train.batch_size": 8, "backbone.drop_path": 0.0, "method.sketch_weight": 0.0}
    )
    assert two_ranks(_against_torch_pipelining, images, settings) < 1e-10


@pytest.mark.parametrize("held_out", [1, 9], ids=["an empty shard", "uneven shards"])
@pytest.mark.heavy
def test_evaluation_counts_each_image_once(two_ranks, split, tmp_path, held_out):
    for path in sorted((split / "val").glob("*/*"))[:held_out]:
        (tmp_path / "val" / path.parent.name).mkdir(parents=True, exist_ok=True)
        (tmp_path / "val" / path.parent.name / path.name).symlink_to(path)
    settings = case("mae", {"data.val": str(tmp_path / "val"), "train.steps": 2})
    one, two = (
        pretrain(split / "train", tmp_path / "one", settings),
        two_ranks(pretrain, split / "train", tmp_path / "two", settings | PLANS["1f1b"]),
    )
    assert (two["knn"], two["baselines"]) == (one["knn"], one["baselines"])
    assert two["validation"] == pytest.approx(one["validation"], rel=1e-5)


SUPERVISED = {
    "classify": {
        "method.name": "supervised",
        "method.task": "classification",
        "method.objective": {"classes": list("abc"), "weights": [1.0, 2.0, 0.5]},
    },
    "segment": {
        "method.name": "supervised",
        "method.task": "segmentation",
        "method.objective": {"code": {"values": [0, 1], "ignored": [2]}, "weights": [1.0, 2.0]},
    },
}
BACKBONES = {
    "vit": {},
    "resnet": RESNET,
    "mit": MIT,
    "convnext": {
        "backbone.name": "convnext_atto",
        "backbone.args": {"dims": [8] * 4, "depths": [1] * 4},
        "views.size": 32,
    },
}


@pytest.mark.parametrize("plan", ["ddp", "fsdp", "gpipe-strict", "1f1b-strict"])
@pytest.mark.parametrize(
    "setup",
    heavy_but(
        ["classify vit", "segment vit", "segment resnet", "segment mit", "segment convnext"],
        "classify vit",
        "segment vit",
        soak=["segment mit", "segment convnext"],
    ),
)
def test_fine_tuning_gives_the_same_weights_under_every_plan(two_ranks, images, scenes, setup, plan):
    task, backbone = setup.split()
    data = images if task == "classify" else scenes / "train"
    settings = case("inpaint", SUPERVISED[task], BACKBONES[backbone], {"backbone.freeze_statistics": True})
    whole = trained(data, settings | {"runtime.micro_batch_size": 10})
    found = two_ranks(trained_on_ranks, data, settings | PLANS[plan])
    assert_same({name: torch.from_numpy(value) for name, value in found.items()}, whole, 1e-8)


def _threads_gained_by_joining():
    def threads_after_a_job():
        with joined(CPU) as world:
            world.gather(None)
        del world
        gc.collect()
        return psutil.Process().num_threads()

    counts = [threads_after_a_job() for _ in range(4)]
    return counts[-1] - counts[0]


def test_jobs_in_a_callers_own_group_leave_no_threads(two_ranks):
    assert two_ranks(_threads_gained_by_joining) <= 0
