"""Every verb that writes, in five situations: nothing of the user's is lost, and no output is half old and half new."""

import errno
import itertools
import multiprocessing
import os
import resource
import shutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

import tutee
from tests.pictures import write_classes
from tests.support import flags, pretrain, teacher_folder, tiny, write_scenes
from tutee.cli.main import run as command_line
from tutee.system.files import standing

Q = {"quiet": True, "workers": 0}
FORK = multiprocessing.get_context("fork")


class Writer(NamedTuple):
    """`write(inputs, out, n, overwrite=...)` gives the old output for n = 0, and another for n = 1."""

    name: str
    write: Callable
    within: str = ""
    """The part of a run that changes as a whole."""


def typed(*words, overwrite=False):
    if command_line([*map(str, words), *["--overwrite"] * overwrite]):
        raise tutee.InputError("the command line has printed it: --overwrite, or another process")


def model(n):
    return teacher_folder(["vit", "resnet"][n])


def predicting(run, data):
    return lambda inputs, out, n, **options: tutee.predict(inputs / run, inputs / data.format(n), out, **Q, **options)


def trained(inputs, out, n, **options):
    settings = tiny("byol", {"train.steps": 1 + n, "monitor.select_every": 0})
    pretrain(inputs / "classes0", out, settings, **options)


def reported(inputs, out, n, overwrite=False):
    shutil.copytree(inputs / f"run{n}", out.parent, dirs_exist_ok=True)
    typed("report", out.parent, overwrite=overwrite)


WRITERS = {
    "predict": Writer("p.csv", predicting("classifier", "classes{}")),
    "masks": Writer("masks", predicting("segmenter", "scenes{}/images")),
    "embed": Writer("e.npz", lambda x, out, n, **o: tutee.embed(model(n), x / "classes0", out, **Q, **o)),
    "parquet": Writer("e.parquet", lambda x, out, n, **o: tutee.embed(model(n), x / "classes0", out, **Q, **o)),
    "search": Writer(
        "s.csv", lambda x, out, n, **o: tutee.search(model(n), x / "classes0", x / "scenes0/images", out, **Q, **o)
    ),
    "export": Writer("model", lambda x, out, n, **o: tutee.export(model(n), out, **o)),
    "onnx": Writer("m.onnx", lambda x, out, n, **o: tutee.export(model(n), out, **o)),
    "fit": Writer("run", lambda x, out, n, **o: tutee.fit(model(0), x / f"classes{n}", out, **Q, **o)),
    "check": Writer("r.html", lambda x, out, n, **o: tutee.check(x / f"classes{n}", report=out, **Q, **o)),
    "table": Writer("t.csv", lambda x, out, n, **o: tutee.check(x / f"classes{n}", table=out, **Q, **o)),
    "eval": Writer(
        "r.html",
        lambda x, out, n, **o: tutee.evaluate(model(n), x / "classes1", 0.3, probe="knn", report=out, **Q, **o),
    ),
    "pretrain": Writer("run", trained, "backbone"),
    "report": Writer("report.html", reported),
    "align": Writer(
        "record", lambda x, out, n, **o: tutee.align(record=out, steps=1, seed=n, settings=tiny("simclr"), **o)
    ),
    "bench": Writer(
        "t.json", lambda x, out, n, **o: typed("bench", "--trace", out, "--steps", 1 + n, *flags(tiny("simclr")), **o)
    ),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, quick_heads):
    root = tmp_path_factory.mktemp("inputs")
    for n in range(2):
        write_classes(root / f"classes{n}", each=6 + n)
        write_scenes(root / f"scenes{n}", 4, seed=n)
        trained(root, root / f"run{n}", n)
    tutee.fit(model(0), root / "classes0", root / "classifier", **Q)
    tutee.fit(model(0), root / "scenes0", root / "segmenter", **Q)
    return root


class Case:
    """One writer at one place."""

    def __init__(self, verb, inputs, folder):
        self.writer, self.inputs, self.folder = WRITERS[verb], inputs, folder / "place"
        self.folder.mkdir()
        self.out = self.folder / self.writer.name
        self.is_whole = self.writer.name != "r.html"
        """Of files that cannot change in one step, some may be missing until the command is run again."""

    def write(self, n, **options):
        self.writer.write(self.inputs, self.out, n, **options)

    def files(self):
        """What a reader finds. The files beside a single one that share its stem belong to it."""
        if self.out.suffix:
            root, found = self.folder, self.folder.glob(f"{self.out.stem}*")
        else:
            root = standing(self.out / self.writer.within)
            found = (file for file in root.rglob("*") if "/." not in f"/{file.relative_to(root)}")
        return {str(file.relative_to(root)): file.read_bytes() for file in found if file.is_file()}

    def start(self, before_change, prepare=lambda: None):
        """Write the new output in another process, which calls `before_change` ahead of each rename and removal."""

        def watch(event, arguments):
            if event in ("os.rename", "os.remove") and str(arguments[0]).startswith(str(self.folder)):
                before_change()

        def work():
            sys.stderr = sys.stdout = open(os.devnull, "w")  # noqa: SIM115
            prepare()
            sys.addaudithook(watch)
            self.write(1)

        (process := FORK.Process(target=work)).start()
        return process

    def survives(self, troubles):
        """Each trouble starts a process and stops it. They are tried until one comes too late."""
        self.write(0)
        (mine := (self.out if self.out.is_dir() else self.folder) / "notes.txt").write_text("mine")
        old, before = self.files(), shutil.copytree(self.folder, self.folder.with_name("before"))
        self.write(1)
        new = self.files()
        changing = {name for name in old if old[name] != new.get(name)}
        assert changing
        for count, trouble in enumerate(troubles):
            shutil.rmtree(self.folder)
            shutil.copytree(before, self.folder)
            (process := trouble()).join()
            found = self.files()
            is_old = all(content == old.get(name) for name, content in found.items())
            is_new = found.keys() <= new.keys() and not any(found.get(name) == old[name] for name in changing)
            assert is_old or is_new
            if self.is_whole:
                assert found.keys() == (old if is_old else new).keys()
            self.write(1)
            assert self.files().keys() == new.keys()
            assert mine.read_text() == "mine"
            if process.exitcode == 0:
                assert count
                return


def at_change(number, act):
    changes = itertools.count()
    return lambda: next(changes) == number and act()


def foreign_file(case):
    mine = case.out if case.out.suffix else case.out / "config.json"
    if case.writer.write is reported:  # Within a run, the name is tutee's own until it has a record.
        case.write(0)
    mine.parent.mkdir(exist_ok=True)
    mine.write_text("mine")
    with pytest.raises(tutee.InputError, match="--overwrite"):
        case.write(1)
    assert mine.read_text() == "mine"
    case.write(1, overwrite=True)
    case.write(1)


def edited_file(case):
    case.write(0)
    root = case.folder if case.out.suffix else case.out / case.writer.within
    old = case.files()
    # Weights with other bytes at their end would be damaged, and not edited.
    for name in [name for name in old if not name.endswith(".safetensors")][:3]:
        (root / name).write_bytes(old[name] + b"\n")
        with pytest.raises(tutee.InputError, match="--overwrite"):
            case.write(1)
        assert case.files() == old | {name: old[name] + b"\n"}
        (root / name).write_bytes(old[name])
    (root / name).write_bytes(old[name] + b"\n")
    case.write(1, overwrite=True)
    assert case.files().get(name) != old[name] + b"\n"


def second_process(case):
    case.write(0)
    old, arrived, go_on = case.files(), FORK.Event(), FORK.Event()
    first = case.start(at_change(0, lambda: (arrived.set(), go_on.wait(60))))
    try:
        assert arrived.wait(60)
        with pytest.raises(tutee.InputError, match="another process"):
            case.write(1)
    finally:
        go_on.set()
        first.join()
    assert first.exitcode == 0
    assert (won := case.files()) != old
    case.write(1)
    assert case.files().keys() == won.keys()


def kill(case):
    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    case.survives(lambda n=n: case.start(at_change(n, die)) for n in itertools.count())


def full_disk(case):
    def refuse():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def limited(size):
        return case.start(lambda: None, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size)))

    in_the_middle = [lambda: limited(60)]
    between = (lambda n=n: case.start(at_change(n, refuse)) for n in itertools.count(0, 2))
    case.survives(itertools.chain(in_the_middle, between))


def situations():
    """A kill or a full disk at every write of a slow verb takes a minute, so those are left to the soak."""
    for verb in WRITERS:
        for situation in (foreign_file, edited_file, second_process, kill, full_disk):
            marks = [] if verb in ("predict", "masks", "export") else [pytest.mark.heavy]
            if verb in ("onnx", "pretrain", "bench", "align", "check") and situation in (kill, full_disk):
                marks = [pytest.mark.soak]
            yield pytest.param(verb, situation, marks=marks)


@pytest.mark.parametrize(("verb", "situation"), list(situations()))
def test_nothing_is_lost_or_mixed(inputs, tmp_path, monkeypatch, verb, situation):
    monkeypatch.setattr("tutee.system.outputs._LOCK_WAIT", 0.1)
    monkeypatch.setattr("tutee.runs.report.curves.curves", lambda *_: ())  # Drawing takes most of a report's time.
    situation(Case(verb, inputs, tmp_path))


@pytest.mark.parametrize(("names", "seed"), [(("cat", "dog", "eel"), 1), (("red", "blue"), 1), (("cat", "dog"), 0)])
def test_a_fit_on_other_images_or_classes_leaves_the_classifier(inputs, tmp_path, names, seed):
    run = shutil.copytree(inputs / "classifier", tmp_path / "run")
    with pytest.raises(tutee.InputError, match=r"other (images|classes).*--overwrite"):
        tutee.fit(model(0), write_classes(tmp_path / "other", names, 6, seed), run, **Q)
    assert (run / "fit.json").read_bytes() == (inputs / "classifier/fit.json").read_bytes()


def test_corrected_predictions_are_not_written_over_by_the_command_that_reads_them(inputs, tmp_path):
    tutee.predict(inputs / "classifier", inputs / "classes0", out := tmp_path / "p.csv", **Q)
    head, *rows = out.read_text().splitlines()
    out.write_text(edited := "\n".join([f"{head},label", *(f"{row},red" for row in rows)]))
    with pytest.raises(tutee.InputError, match="was edited"):
        tutee.predict(inputs / "classifier", inputs / "classes0", out, labels=out, **Q)
    assert out.read_text() == edited


def test_a_predict_killed_in_an_empty_folder_runs_again(inputs, tmp_path, monkeypatch):
    case = Case("masks", inputs, tmp_path)
    case.out.mkdir()
    monkeypatch.chdir(case.out)
    case.start(at_change(1, lambda: os.kill(os.getpid(), signal.SIGKILL))).join()
    case.write(1)
    assert len(list(Path().glob("*.png"))) == 4


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="it reads Linux's list of mapped files")
def test_no_file_is_removed_while_it_is_mapped(inputs, tmp_path):
    """Windows refuses that."""

    def look(_=None):
        lines = Path("/proc/self/maps").read_text().splitlines()
        assert not [line for line in lines if str(tmp_path) in line and line.endswith("(deleted)")]

    data, run, fitted, loaded = inputs / "classes0", tmp_path / "run", tmp_path / "fit", []
    for steps in (3, 6):
        pretrain(data, run, tiny("distill-stored", {"train.steps": steps, "checkpoint.every": 1}), callback=look)
        tutee.fit(run, data, fitted, finetune=True, steps=2, **Q)
        loaded.append(tutee.load(fitted))
        look()


def test_overwrite_spares_what_the_command_reads(inputs, tmp_path):
    run, data = (shutil.copytree(inputs / name, tmp_path / name) for name in ("segmenter", "scenes0"))
    for out in (run, data / "masks"):
        with pytest.raises(tutee.InputError, match="give another --out"):
            tutee.predict(run, data, out, overwrite=True, **Q)
    with pytest.raises(tutee.InputError, match="which this command reads"):
        tutee.export(run, run, overwrite=True)


@pytest.mark.parametrize("situation", [kill, full_disk])
def test_a_folder_that_cannot_be_renamed_is_not_mixed_either(inputs, tmp_path, monkeypatch, situation):
    monkeypatch.setattr("os.path.ismount", lambda _: True)
    case = Case("export", inputs, tmp_path)
    case.is_whole = False
    situation(case)


def test_fine_tuning_again_with_more_labels(inputs, tmp_path):
    for n in range(2):
        found = tutee.fit(model(0), inputs / f"classes{n}", tmp_path, finetune=True, steps=2, **Q)
    assert found["train_images"] == 14
