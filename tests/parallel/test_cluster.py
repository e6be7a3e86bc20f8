"""What schedulers, containers, network file systems and other platforms do, imitated."""

import errno
import io
import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tutee
from tests.support import assert_same, command, final_state, flags, pretrain, tiny
from tutee.nets.layers.pooling import pool_by_products
from tutee.parallel import cluster
from tutee.system import devices, files, terminal


def task(rank, size, per_node, node=0, local=None, hosts="127.0.0.1"):
    step = {"NUM_TASKS": size, "TASKS_PER_NODE": per_node, "NODELIST": hosts, "ID": 0}
    own = {"PROCID": rank, "LOCALID": rank if local is None else local, "NODEID": node, "JOB_ID": os.getpid()}
    return {f"SLURM_{name}": str(value) for name, value in (own | {f"STEP_{n}": v for n, v in step.items()}).items()}


def test_the_tasks_of_srun_become_ranks_and_a_batch_script_does_not(monkeypatch):
    monkeypatch.setattr(os, "environ", task(17, 20, "8(x2),4", 2, 1, "r1-gpu[007-008,012],other"))
    cluster.adopt_slurm_tasks()
    names = "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"
    assert [os.environ[name] for name in names] == ["17", "20", "1", "4", "r1-gpu007"]
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "8", "SLURM_PROCID": "0"})
    cluster.adopt_slurm_tasks()
    assert "RANK" not in os.environ


@pytest.mark.heavy
def test_two_tasks_of_srun_train_one_run(images, tmp_path):
    settings = tiny("dino", {"runtime.precision": "fp64", "train.steps": 3})
    words = command("pretrain", images, "--out", tmp_path / "two", *flags(settings))
    tasks = [subprocess.Popen(words, env=os.environ | task(rank, 2, "2"), stdout=subprocess.PIPE) for rank in range(2)]
    assert b"ddp on 2 devices" in b"".join(process.communicate(timeout=200)[0] for process in tasks)
    pretrain(images, tmp_path / "one", settings)
    assert_same(final_state(tmp_path / "two"), final_state(tmp_path / "one"), 1e-8)


@pytest.mark.parametrize(("master", "interface"), [("10.1.2.3", "ib0"), ("127.0.1.1", "eth0")])
def test_gloo_takes_the_interface_that_leads_to_the_first_rank(tmp_path, monkeypatch, master, interface):
    rows = ["Iface Destination", "eth0 00000000 0100A8C0 3 0 0 100 00000000", "ib0 0000010A 0 1 0 0 0 0000FFFF"]
    (tmp_path / "route").write_text("\n".join(rows))
    monkeypatch.setattr(cluster, "_ROUTES", tmp_path / "route")
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": master})
    cluster.choose_gloo_interface()
    assert os.environ["GLOO_SOCKET_IFNAME"] == interface


@pytest.mark.parametrize(
    ("quota", "environment", "each"),
    [
        (8, {}, 2),
        (12, {}, 3),
        (64, {}, 16),
        (64, {"SLURM_CPUS_PER_TASK": "12", "RANK": "1"}, 12),
        (64, {"SLURM_CPUS_PER_TASK": "12", "RANK": "1", "TORCHELASTIC_RUN_ID": "a"}, 3),
    ],
)
def test_cores_follow_the_quota_and_the_task(monkeypatch, quota, environment, each):
    monkeypatch.setattr("joblib.cpu_count", lambda: quota)
    monkeypatch.setattr(os, "environ", environment)
    assert devices.cores_of_a_rank(4) == each


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "1000"}),
        ("4:memory:/job\n0::/", {"memory/job/memory.limit_in_bytes": "1000"}),
    ],
)
def test_memory_follows_the_containers_limit(images, tmp_path, monkeypatch, own, limits):
    for name, content in (limits | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(devices, "_CGROUPS", tmp_path)
    monkeypatch.setattr(devices, "_OWN_CGROUP", tmp_path / "own")
    assert devices.memory_bytes() == 1000
    with pytest.raises(ValueError, match="this process may use"):
        pretrain(images, tmp_path / "run", tiny("byol"))


def test_a_run_works_without_locks_synced_folders_or_removing_open_files(images, tmp_path, monkeypatch):
    def refusing(number, call=None, applies=lambda *_: True):
        def refuse(*arguments, **named):
            if applies(*arguments):
                raise OSError(number, os.strerror(number))
            return call(*arguments, **named)

        return refuse

    pretrain(images, tmp_path / "plain", settings := tiny("byol", {"checkpoint.every": 2}))
    monkeypatch.setattr(os, "fsync", refusing(errno.EINVAL, os.fsync, os.path.isdir))
    monkeypatch.setattr(os, "rmdir", refusing(errno.ENOTEMPTY, os.rmdir, lambda path: ".old." in str(path)))
    monkeypatch.setattr("filelock.FileLock.acquire", refusing(errno.ENOLCK))
    with pytest.warns(UserWarning, match="cannot be locked"):
        pretrain(images, tmp_path / "nfs", settings | {"monitor.eval_every": 3})
    assert_same(final_state(tmp_path / "nfs"), final_state(tmp_path / "plain"))


def test_a_rename_that_is_seen_late_is_waited_for(tmp_path):
    threading.Timer(0.3, (tmp_path / "late").mkdir).start()
    files.wait_until_visible(tmp_path / "late")
    assert (tmp_path / "late").is_dir()


def test_embedding_checks_the_shared_memory(run, images, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(tutee.InputError, match="/dev/shm"):
        tutee.embed(run, images, workers=1, settings={"data.tile": 4})


def test_a_console_without_a_names_letters(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    with terminal.showing():
        terminal.say("é猫")
    assert sys.stdout.buffer.getvalue().strip() == b"\xe9\\u732b"


def test_a_script_that_a_spawned_process_runs_again_is_told_of_the_guard(images):
    with pytest.raises(SystemExit, match="__name__ == '__main__'"):
        exec("tutee.check(images)", {"__name__": "__mp_main__", "tutee": tutee, "images": images})


@pytest.mark.parametrize("size", [(3, 4), (7, 5), (9, 16)])
def test_pooling_for_mps_is_torchs(size):
    x = torch.randn(2, 3, 7, 10, dtype=torch.float64)
    torch.testing.assert_close(pool_by_products(x, size), nn.functional.adaptive_avg_pool2d(x, size))
