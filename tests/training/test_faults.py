"""Runs survive what goes wrong, or stop with the cause and lose nothing."""

import errno
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import subprocess
import time
from types import SimpleNamespace

import filelock
import pytest
import torch

import tutee
from tests.support import assert_same, final_state, pretrain, teacher_folder, tiny
from tutee.methods.byol import Byol
from tutee.parallel.plan import Plan
from tutee.runs import checkpoints
from tutee.runs.folder import RunFolder
from tutee.runs.loggers import read_metrics

SETTINGS = tiny("byol", {"checkpoint.every": 2})


@pytest.fixture(scope="module")
def undisturbed(images, tmp_path_factory):
    pretrain(images, run := tmp_path_factory.mktemp("run"), SETTINGS)
    return final_state(run)


def saved_steps(run):
    return [int(path.name[5:]) for path in checkpoints.saved(run / "checkpoints")]


def signal_at(step, number):
    return lambda row: row["step"] == step and os.kill(os.getpid(), number)


def _interrupted(images, run, number):
    """The signal goes to the whole group, workers included, as a terminal's or a scheduler's does."""
    os.setsid()

    def send(row):
        if row["step"] == 2:
            subprocess.run(["sh", "-c", f"kill -{int(number)} 0"], check=False)

    with pytest.raises(tutee.TrainingError, match="Stopped at step 3 of 8"):
        pretrain(
            images,
            run,
            SETTINGS | {"runtime.workers": 1},
            callback=send,
        )


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_checkpoints_and_stops(images, undisturbed, tmp_path, number):
    process = multiprocessing.get_context("fork").Process(target=_interrupted, args=(images, tmp_path, number))
    process.start()
    process.join(60)
    assert (process.exitcode, saved_steps(tmp_path)) == (0, [2, 3])
    assert RunFolder(tmp_path).read_summary().status == "interrupted"
    pretrain(images, tmp_path, SETTINGS)
    assert_same(final_state(tmp_path), undisturbed)
    assert saved_steps(tmp_path) == [6, 8]  # The older ones are pruned.


def test_a_full_disk_costs_no_earlier_checkpoint(images, undisturbed, tmp_path, monkeypatch):
    save_file = checkpoints.save_file

    def filling(tensors, path):
        if "6" in path.parent.name:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save_file(tensors, path)

    with monkeypatch.context() as patch, pytest.raises(tutee.TrainingError, match="No space left"):
        patch.setattr(checkpoints, "save_file", filling)
        pretrain(images, tmp_path, SETTINGS)
    assert (saved_steps(tmp_path), len(list((tmp_path / "checkpoints").iterdir()))) == ([2, 4], 2)
    pretrain(images, tmp_path, SETTINGS)
    assert_same(final_state(tmp_path), undisturbed)


@pytest.mark.parametrize(
    ("file", "old", "new"), [("tensors.safetensors", b"\x3f", b"\x3e"), ("state.json", b'"step": 5', b'"step": 7')]
)
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(images, undisturbed, tmp_path, capsys, file, old, new):
    with pytest.raises(tutee.TrainingError):
        pretrain(images, tmp_path, SETTINGS, callback=signal_at(4, signal.SIGTERM))
    path = checkpoints.saved(tmp_path / "checkpoints")[-1] / file
    path.write_bytes(new.join(path.read_bytes().rsplit(old, 1)))
    pretrain(images, tmp_path, SETTINGS, quiet=False)
    said = capsys.readouterr().out
    assert "step-000000005 is damaged" in said and "Resuming from step 4" in said
    assert_same(final_state(tmp_path), undisturbed)


def test_a_second_process_on_the_run_is_refused(images, tmp_path, monkeypatch):
    monkeypatch.setattr("tutee.system.outputs._LOCK_WAIT", 0.1)
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(tutee.InputError, match="already writing"):
        pretrain(images, tmp_path, SETTINGS)


def break_loss(monkeypatch, steps):
    loss = Byol.loss

    def broken(self, output, target, context):
        return loss(
            self, {n: x * torch.nan for n, x in output.items()} if context.step in steps else output, target, context
        )

    monkeypatch.setattr(Byol, "loss", broken)


def test_non_finite_steps_are_named_and_counted_and_several_stop_the_run(images, tmp_path, monkeypatch, capsys):
    break_loss(monkeypatch, {1, 4, 5, 6})
    assert pretrain(images, tmp_path / "a", SETTINGS, quiet=False)["skipped_steps"] == 4
    assert "Step 2 was skipped: prediction_loss is not finite" in capsys.readouterr().out
    assert read_metrics(tmp_path / "a/metrics.jsonl")[1]["loss"] is None
    with pytest.raises(tutee.TrainingError, match="prediction_loss was not finite in 3 steps in a row"):
        pretrain(images, tmp_path / "b", SETTINGS | {"runtime.max_skips": 3, "checkpoint.every": 1})
    assert saved_steps(tmp_path / "b") == [3]  # No finite step followed step 4, so that one is set aside.
    with pytest.raises(tutee.TrainingError, match="2 steps in a row"):
        pretrain(images, tmp_path / "ends badly", SETTINGS | {"train.steps": 6})


def test_fp16_back_offs_do_not_stop_the_run(images, tmp_path):
    summary = pretrain(
        images, tmp_path, tiny("dino", {"runtime.precision": "fp16", "runtime.max_skips": 1, "train.steps": 16})
    )
    assert 1 < summary["skipped_steps"] < 16


def test_too_many_unreadable_images_stop_the_run(images, tmp_path):
    data = shutil.copytree(images, tmp_path / "data")
    for path in (data / "a").iterdir():
        path.write_bytes(b"")
    with pytest.raises(tutee.InputError, match=r"8 of 24 .*data.max_unreadable"):
        pretrain(data, tmp_path / "early", SETTINGS)

    data = shutil.copytree(images, tmp_path / "vanishing")
    with pytest.raises(tutee.TrainingError, match=r"data\.max_unreadable"):
        pretrain(
            data,
            tmp_path / "late",
            SETTINGS,
            fast=False,
            callback=lambda _: shutil.rmtree(data / "a", ignore_errors=True),
        )


@pytest.mark.heavy
@pytest.mark.parametrize("plan", ["ddp", "pipeline"])
def test_an_unreadable_image_is_replaced_the_same_way_under_every_plan(two_ranks, images, tmp_path, plan):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "b/001.png").write_bytes(b"")
    settings = SETTINGS | {"runtime.precision": "fp64"}
    summaries = (
        pretrain(data, tmp_path / "one", settings),
        two_ranks(pretrain, data, tmp_path / "two", settings | {"runtime.plan": plan}),
    )
    assert summaries[0]["skipped_files"] == summaries[1]["skipped_files"] == [str(data / "b/001.png")]
    assert_same(final_state(tmp_path / "two"), final_state(tmp_path / "one"), 1e-8)


def test_running_out_of_memory_names_a_micro_batch_size(images, tmp_path, monkeypatch):
    monkeypatch.setattr(Plan, "learn", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(tutee.TrainingError, match=r"out of memory .* --micro-batch-size 4"):
        pretrain(images, tmp_path, SETTINGS)


def test_too_little_shared_memory_is_caught_at_the_start(images, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(tutee.InputError, match="--shm-size"):
        pretrain(images, tmp_path / "run", SETTINGS | {"runtime.workers": 2})
    assert not (tmp_path / "run").exists()


def test_a_pickle_among_weights_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    shutil.copy(f"{teacher_folder('vit')}/config.json", tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Payload(), protocol=2))
    with pytest.raises(tutee.InputError, match="cannot read the model"):
        tutee.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def _until_killed(images, run, settings, ready):
    pretrain(images, run, settings, callback=lambda _: ready.value or setattr(ready, "value", 1))


@pytest.mark.soak
def test_thirty_kills_end_with_the_bits_of_an_uninterrupted_run(images, tmp_path):
    settings, run = SETTINGS | {"train.steps": 150, "checkpoint.every": 1}, tmp_path / "run"
    context, draw, during_saves = multiprocessing.get_context("fork"), random.Random(0), 0
    pretrain(images, tmp_path / "whole", settings)

    def saving():
        return any((run / "checkpoints").glob(".*.partial"))

    for kill in range(30):
        ready = context.RawValue("b", 0)
        process = context.Process(target=_until_killed, args=(images, run, settings, ready))
        process.start()
        while kill % 5 and not ready.value and process.is_alive():  # Every fifth dies while it starts.
            time.sleep(0.002)
        time.sleep(draw.uniform(0, 0.04 if kill % 5 else 0.15))
        while kill % 2 and not saving() and process.is_alive():
            pass
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        during_saves += saving()
    assert during_saves >= 3
    pretrain(images, run, settings)
    assert_same(final_state(run), final_state(tmp_path / "whole"))
    assert [row["step"] for row in read_metrics(run / "metrics.jsonl")] == list(range(1, 151))
