"""How the cores are shared out."""

import os

import joblib
import pytest

from tutee.system import devices


@pytest.mark.parametrize(
    ("allowed", "environment", "each"),
    [
        (8, {}, 2),
        (64, {}, 16),
        (64, {"SLURM_CPUS_PER_TASK": "12"}, 3),
        (64, {"SLURM_CPUS_PER_TASK": "12", "RANK": "1"}, 12),
        (8, {"SLURM_CPUS_PER_TASK": "12", "RANK": "1"}, 8),
        (64, {"SLURM_CPUS_PER_TASK": "12", "RANK": "1", "TORCHELASTIC_RUN_ID": "a"}, 3),
    ],
)
def test_the_cores_of_a_rank_follow_the_quota_and_the_task(monkeypatch, allowed, environment, each):
    monkeypatch.setattr(joblib, "cpu_count", lambda: allowed)
    monkeypatch.setattr(os, "environ", environment)
    assert devices.cores_of_a_rank(4) == each


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="needs affinities")
def test_the_cores_follow_the_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    assert devices.cores() == 1
