"""These need a GPU, and are skipped without one."""

import copy

import pytest
import torch
from torch import distributed as dist
from torch import nn

import tutee
from tests.support import (
    CPU,
    METHODS,
    assert_same,
    batches_for,
    final_state,
    pretrain,
    resolved_for,
    tiny,
    train_step_for,
)
from tutee.parallel.sync_norm import synchronise_batch_norm
from tutee.training.build import make_loader

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CUDA = {"runtime.device": "cuda", "runtime.precision": "fp32"}


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_aligns(images, method, precision):
    assert (
        tutee.align(images, settings=tiny(method, CUDA, {"runtime.precision": precision}))["first_divergence"] is None
    )


def test_workers_leave_the_bits_alone(split, tmp_path):
    for workers in (0, 2):
        pretrain(split, tmp_path / str(workers), tiny("dino", CUDA, {"runtime.workers": workers}))
    assert_same(final_state(tmp_path / "0"), final_state(tmp_path / "2"))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    "plan", [{"plan": "ddp"}, {"plan": "fsdp"}, {"schedule": "1f1b"}, {"schedule": "tspipe"}], ids=str
)
def test_every_plan_aligns_over_nccl(plan):
    assert tutee.align(settings=tiny("hpm", CUDA), devices=2, micro_batch_size=4, **plan)["first_divergence"] is None


@pytest.mark.parametrize("method", ["dino", "hpm", "inpaint-mit"])
def test_compiled_bf16_aligns(method):
    assert (
        tutee.align(settings=tiny(method, CUDA, {"runtime.precision": "bf16"}), compile=True)["first_divergence"]
        is None
    )


@pytest.mark.parametrize("method", ["dino", "mae"])
def test_compiled_and_replayed_steps_give_the_eager_weights(images, method, tmp_path):
    pretrain(images, tmp_path / "eager", tiny(method, CUDA))
    pretrain(images, tmp_path / "replayed", tiny(method, CUDA, {"runtime.compile": True, "runtime.replay": True}))
    assert_same(final_state(tmp_path / "replayed"), final_state(tmp_path / "eager"), 1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_the_passes_never_wait_for_the_device(images, method):
    resolved = resolved_for(images, tiny(method, CUDA, {"runtime.precision": "bf16"}))
    train_step = train_step_for(resolved, torch.device("cuda"))
    (first, batch), (second, following) = batches_for(resolved, train_step, range(3, 5))
    train_step.step(first, batch)  # Fills the caches.
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = train_step.plan.run(second, following, 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(mean.isfinite().all() for mean in losses.means().values())


def test_overlapped_copies_bring_the_right_pixels(images):
    resolved = resolved_for(images, tiny("dino", CUDA))
    loader = make_loader(resolved, train_step_for(resolved, torch.device("cuda")).plan)
    busy, sums = torch.ones(4096, 4096, device="cuda"), []
    for batch in loader.batches(range(12), 2, torch.device("cuda")):
        busy @ busy  # The read below is still queued when the next copies start.
        sums.append(batch.pixels["global"].sum())
    assert [int(total) for total in sums] == [int(b.pixels["global"].sum()) for b in loader.batches(range(12), 0, CPU)]


def test_evaluation_agrees_with_the_cpu(run):
    ours, theirs = (tutee.evaluate(run, device=device) for device in ("cuda", "cpu"))
    assert ours["knn"] == theirs["knn"]
    assert tutee.evaluate(run, device="cuda", probe="finetune", epochs=1)["results"]["model"]["finetune"]["epochs"] == 1


def test_synchronised_batch_norm_runs_on_one_rank(tmp_path):
    network, x = nn.Sequential(nn.BatchNorm2d(3)).cuda(), torch.randn(4, 3, 5, 5, device="cuda")
    expected = copy.deepcopy(network)(x)
    dist.init_process_group("nccl", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        synchronise_batch_norm(network, dist.group.WORLD)
        torch.testing.assert_close(network(x), expected)
    finally:
        dist.destroy_process_group()
