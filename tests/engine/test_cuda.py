"""These need a GPU, and are skipped without one."""

import pytest
import torch

import tutee
from tests.support import METHODS, assert_same, final_state, pretrain, tiny

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CUDA = {"runtime.device": "cuda"}


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_aligns(method, precision):
    assert tutee.align(settings=tiny(method, CUDA), precision=precision)["first_divergence"] is None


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
