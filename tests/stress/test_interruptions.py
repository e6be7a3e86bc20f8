"""A fault at any write, a kill at any moment, a closed terminal or a dead worker loses no work."""

import builtins
import contextlib
import errno
import io
import multiprocessing
import os
import random
import signal
import socket
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import safetensors.torch

import tutee
from tests.support import assert_same, final_state, heavy_but, pretrain, teacher_folder, tiny
from tutee.data.loader import Loader
from tutee.runs import checkpoints
from tutee.system import files

SETTINGS = tiny("byol", {"checkpoint.every": 2})
FORK = multiprocessing.get_context("fork")
FAULTS = ["error", "kill"]
SOAK = [pytest.mark.heavy, pytest.mark.soak]
SOAK_KILLS = int(os.environ.get("TUTEE_TEST_KILLS", 24))
"""How often the soak kills each verb and plan."""


class Write(NamedTuple):
    """One moment at which a run changes the disk."""

    operation: str
    entry: str
    """The file or folder directly in the run's folder that it concerns. It is empty for a sync."""

    @classmethod
    def of(cls, operation, arguments, run):
        paths = [Path(argument) for argument in arguments if isinstance(argument, str | Path)]
        within = [path.relative_to(run) for path in paths if run in path.parents]
        if not within:
            return cls(operation, "")
        # A draft, such as .summary.json.partial, counts as the entry that it will become.
        return cls(operation, within[-1].parts[0].lstrip(".").split(".")[0])


def result(run):
    return final_state(run), (run / "backbone/model.safetensors").read_bytes()


@pytest.fixture(scope="module")
def undisturbed(images, tmp_path_factory):
    pretrain(images, run := tmp_path_factory.mktemp("run"), SETTINGS)
    return final_state(run)


@contextlib.contextmanager
def failing(run, number, fail):
    """Call `fail` in place of the run's write, rename or sync with this number. Yields the list of those seen."""
    seen = []

    def guard(patch, owner, name, counts=lambda *_, **__: True):
        function = getattr(owner, name)

        def call(*arguments, **named):
            if counts(*arguments, **named):
                seen.append(Write.of(name, arguments, run))
                if len(seen) == number:
                    fail()
            return function(*arguments, **named)

        patch.setattr(owner, name, call)

    def writes(file, mode="r", *_, **__):
        return str(run) in str(file) and "tensorboard" not in str(file) and bool(set(mode) & set("wa+"))

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "fsync"):
            guard(patch, os, name)
        for owner in (checkpoints, safetensors.torch):
            guard(patch, owner, "save_file")
        for owner in (io, builtins):
            guard(patch, owner, "open", writes)
        yield seen


def _disk_error():
    raise OSError(errno.EIO, "Input/output error")


def _killed_at(number, train, run):
    with failing(run, number, lambda: os._exit(9)):
        train(run)


def every_write(writes, fault):
    return range(1, len(writes) + 1)


def sampled_writes(writes, fault):
    """Choose writes so that this fault meets every operation, and one of the faults meets every entry of the run."""
    entries = sorted({write.entry for write in writes} - {""})
    entries_left = set(entries[FAULTS.index(fault) :: len(FAULTS)])
    operations_left = {write.operation for write in writes}
    candidates = list(enumerate(writes, 1))
    random.Random(fault).shuffle(candidates)

    def novelty(candidate):
        _, write = candidate
        return (write.entry in entries_left) + (write.operation in operations_left)

    chosen = []
    while entries_left or operations_left:
        number, write = max(candidates, key=novelty)
        chosen.append(number)
        entries_left.discard(write.entry)
        operations_left.discard(write.operation)
    return sorted(chosen)


@pytest.fixture(scope="module")
def train_with_every_file(split):
    """Trains a run that writes every kind of file, and returns its scores."""
    settings = {name: value for name, value in tiny("distill-stored").items() if not name.startswith("backbone.")}
    settings |= {"backbone.init": teacher_folder("vit"), "train.steps": 2, "checkpoint.every": 1, "checkpoint.keep": 1}
    settings |= {"monitor.select_every": 1, "monitor.eval_every": 1}
    return lambda run: pretrain(split, run, settings)["comparison"]


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    "choose", [pytest.param(sampled_writes, marks=pytest.mark.heavy), pytest.param(every_write, marks=SOAK)]
)
def test_a_fault_at_a_write_rename_or_sync(train_with_every_file, tmp_path, choose, fault):
    train = train_with_every_file
    scores = train(tmp_path / "whole")
    state, weights = result(tmp_path / "whole")
    # The first run has filled the cache, so a second one makes the same writes as the disturbed runs will.
    with failing(tmp_path / "counted", 0, None) as writes:
        train(tmp_path / "counted")
    assert len(writes) > 80
    for number in choose(writes, fault):
        run = tmp_path / f"run{number}"
        if fault == "kill":
            process = FORK.Process(target=_killed_at, args=(number, train, run))
            process.start()
            process.join(120)
            process.kill()  # One that hangs must fail the test, not hold it up.
            assert process.exitcode == 9
        else:
            with failing(run, number, _disk_error), contextlib.suppress(OSError, tutee.TrainingError):
                train(run)
        case = f"{fault} at write {number}, {writes[number - 1]}"
        assert train(run) == scores, case
        assert_same(result(run)[0], state)
        assert result(run)[1] == weights, case


@pytest.mark.parametrize("fault", FAULTS)
def test_the_old_folder_outlasts_its_replacement(tmp_path, fault):
    def replace(content):
        with files.replacing_folder(tmp_path / "backbone") as draft:
            (draft / "file").write_text(content)

    for number in range(1, 8):
        replace("old")
        if fault == "kill":
            (process := FORK.Process(target=_killed_at, args=(number, lambda _: replace("new"), tmp_path))).start()
            process.join()
        else:
            with failing(tmp_path, number, _disk_error), contextlib.suppress(OSError):
                replace("new")
        assert (files.standing(tmp_path / "backbone") / "file").read_text() == ("old" if number <= 5 else "new")


def _in_a_group(train, *arguments):
    os.setsid()
    train(*arguments)


def _rank(rank, port, train, run):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    train(run)


def _start(train, run, ranks):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    targets = [(train, run)] if ranks == 1 else [(_rank, rank, port, train, run) for rank in range(ranks)]
    processes = [FORK.Process(target=_in_a_group, args=target) for target in targets]
    for process in processes:
        process.start()
    return processes


@pytest.mark.parametrize("kills", [pytest.param(2, marks=pytest.mark.heavy), pytest.param(SOAK_KILLS, marks=SOAK)])
@pytest.mark.parametrize("job", ["adapt", "finetune", "ddp", "fsdp", "pipeline"])
def test_random_kills_end_with_the_bits_of_an_uninterrupted_run(split, tmp_path, job, kills):
    steps = 6 * kills
    ranks = 1 if job in ("adapt", "finetune") else 2
    options = {"steps": steps, "batch_size": 8, "workers": 0, "checkpoint_every": 1, "quiet": True}
    quick = {"monitor.report": False, "monitor.eval_every": 5, "monitor.log_every": 1}

    def train(run):
        if job == "adapt":
            tutee.adapt(split, run, init=teacher_folder("vit"), settings=quick, **options)
        elif job == "finetune":
            tutee.fit(teacher_folder("vit"), split, run, finetune=True, settings=quick, **options)
        else:
            tutee.pretrain(
                split, run, settings=tiny("byol", quick, {"train.steps": steps, "runtime.plan": job}), **options
            )

    def finished(run):
        for process in _start(train, run, ranks):
            process.join(120)
            assert process.exitcode == 0
        return result(run / "training" if job == "finetune" else run)

    def saved():
        return checkpoints.saved((run / "training" if job == "finetune" else run) / "checkpoints")[-1:]

    state, weights = finished(tmp_path / "whole")
    run = tmp_path / "run"
    draw = random.Random(job)
    for kill in range(kills):
        before = saved()
        processes = _start(train, run, ranks)
        while kill % 4 and saved() == before and processes[0].is_alive():  # Every fourth dies while it starts.
            time.sleep(0.002)
        time.sleep(draw.uniform(0, 0.04 if kill % 4 else 0.2))
        for process in draw.sample(processes, ranks):
            process.kill()
        for process in processes:
            process.join()
        assert -signal.SIGKILL in [process.exitcode for process in processes]
    resumed = finished(run)
    assert_same(resumed[0], state)
    assert resumed[1] == weights


def _with_a_reader_that_leaves(images, run, terminal):
    reader, writer = os.openpty() if terminal else os.pipe()
    sys.stdout = os.fdopen(writer, "w")
    pretrain(images, run, SETTINGS, quiet=False, callback=lambda row: row["step"] == 1 and os.close(reader))


@pytest.mark.parametrize("terminal", [False, True])
def test_a_run_outlives_its_output(images, undisturbed, tmp_path, terminal):
    (process := FORK.Process(target=_with_a_reader_that_leaves, args=(images, tmp_path, terminal))).start()
    process.join(60)
    assert process.exitcode == 0
    assert_same(final_state(tmp_path), undisturbed)


@pytest.mark.parametrize("workers", heavy_but([1, 2], 2))
def test_a_killed_worker_is_replaced(images, undisturbed, tmp_path, workers):
    earlier, killed = set(psutil.Process().children()), []

    def kill(row):
        if row["step"] == 1:
            killed.append(min(set(psutil.Process().children()) - earlier, key=lambda child: child.pid))
            killed[0].kill()

    pretrain(images, tmp_path, SETTINGS | {"runtime.workers": workers}, callback=kill)
    assert killed
    assert_same(final_state(tmp_path), undisturbed)


@pytest.mark.heavy
def test_workers_that_keep_dying_stop_the_run_with_a_checkpoint(images, undisturbed, tmp_path, monkeypatch):
    make = Loader.__getitem__
    with monkeypatch.context() as patch, pytest.raises(tutee.TrainingError, match="fewer --workers"):
        patch.setattr(Loader, "__getitem__", lambda self, item: os._exit(1) if item[0] > 4 else make(self, item))
        pretrain(images, tmp_path, SETTINGS | {"runtime.workers": 1, "checkpoint.every": 0})
    assert len(checkpoints.saved(tmp_path / "checkpoints")) == 1
    pretrain(images, tmp_path, SETTINGS)
    assert_same(final_state(tmp_path), undisturbed)
