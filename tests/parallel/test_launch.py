"""Jobs as users start them, and as they end."""

import os
import signal
import socket
import subprocess
import sys
import time

import psutil
import pytest

from tests.parallel import failing_ranks
from tests.support import assert_same, command, final_state, flags, pretrain, tiny
from tutee import TrainingError
from tutee.cli.main import run
from tutee.parallel.launch import launch
from tutee.runs import checkpoints
from tutee.runs.loggers import read_metrics

FP64 = {"runtime.precision": "fp64"}


def start(words):
    return subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def await_step(process, out, step):
    while len(read_metrics(out / "metrics.jsonl")) < step:
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    return psutil.Process(process.pid).children(recursive=True)


def survivors(processes):
    return [p for p in psutil.wait_procs(processes, timeout=15)[1] if p.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.heavy
def test_sigterm_checkpoints_and_a_killed_rank_is_named(images, tmp_path):
    settings, out = tiny("byol", FP64, {"train.steps": 60, "runtime.micro_batch_size": 4}), tmp_path / "run"
    words = command("pretrain", images, "--out", out, "--devices", 2, *flags(settings))
    process = start([*words, "--plan", "fsdp"])
    family = await_step(process, out, 3)
    process.terminate()
    printed, complaint = process.communicate(timeout=60)
    stopped_at = checkpoints.newest(out / "checkpoints")[1].step
    assert (process.returncode, printed.count("Backbone ")) == (1, 1)
    assert f"Stopped at step {stopped_at} " in complaint
    assert not survivors(family)

    process = start([*words, "--plan", "pipeline", "--checkpoint-every", "2"])
    family = await_step(process, out, stopped_at + 5)
    ranks = sorted(p.pid for p in family if "spawn_main" in " ".join(p.cmdline()))
    os.kill(ranks[1], signal.SIGKILL)
    complaint = process.communicate(timeout=60)[1]
    assert process.returncode == 1
    assert "error: rank 1 was killed by SIGKILL" in complaint
    assert not survivors(family)

    summary = pretrain(images, out, settings)
    assert f"At step {stopped_at}, runtime.plan changed from fsdp to pipeline." in summary["notices"]
    pretrain(images, tmp_path / "whole", settings)
    assert_same(final_state(out), final_state(tmp_path / "whole"), 1e-8)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("work", "message"),
    [
        (failing_ranks.divide_by_zero_on_rank_one, "rank 1 failed: ZeroDivisionError"),
        (failing_ranks.kill_rank_one_slowly, "rank 1 was killed by SIGKILL"),
    ],
)
def test_a_failing_rank_is_named_rather_than_the_one_that_waited_for_it(work, message):
    with pytest.raises(TrainingError, match=message):
        launch(2, work)


@pytest.mark.heavy
def test_two_torchrun_nodes_train_and_one_process_resumes(images, tmp_path):
    settings, out = tiny("dino", FP64, {"train.steps": 40}), tmp_path / "run"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    nodes = [
        start([*torchrun, f"--node-rank={node}", *command("pretrain", images, "--out", out, *flags(settings))[1:]])
        for node in (0, 1)
    ]
    await_step(nodes[0], out, 3)
    nodes[1].terminate()  # One node's signal stops both.
    printed = [node.communicate(timeout=60)[0] for node in nodes]
    assert "ddp on 2 devices" in printed[0] and not printed[1]
    assert 3 <= checkpoints.newest(out / "checkpoints")[1].step < 40
    pretrain(images, out, settings)
    pretrain(images, tmp_path / "whole", settings)
    assert_same(final_state(out), final_state(tmp_path / "whole"), 1e-8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--plan pipeline", "two devices or more"),
        ("--devices 3", "cannot be split evenly over 3"),
        ("--devices 2 --micro-batch-size 3", "micro-batch size 3"),
        ("--devices 4 --stages 3", "divide the 4 devices"),
        ("--devices 2 --plan fsdp --schedule 1f1b", "is for --plan pipeline"),
        ("--devices 16 --plan pipeline", "too few for 16"),
        ("--devices 2 --set runtime.cut=backbone.block.1", "did you mean 'backbone.blocks.1'"),
        ("--devices 3 --set runtime.cut=backbone.blocks.1", "each of the 2 later ranks"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(images, tmp_path, capsys, arguments, message):
    assert run(["pretrain", str(images), "--out", str(tmp_path / "run"), *flags(tiny("dino")), *arguments.split()]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("method", "schedule"), [("distill", "tspipe"), ("dino", "1f1b")])
def test_a_dry_run_prints_the_cut_and_the_forecast(images, capsys, method, schedule):
    pretrain(images, None, tiny(method, {"runtime.cut": "backbone.blocks.1"}), devices=2, dry_run=True, quiet=False)
    said = capsys.readouterr().out
    assert f"2 stages x 1 replicas, {schedule}" in said
    assert "Stage 0   backbone.embed to backbone.blocks.0" in said
    assert "Forecast  simulated:" in said
