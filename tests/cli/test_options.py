"""Each option that a verb accepts has an effect, and each remedy that a message names is accepted by that verb."""

import contextlib
import importlib
import re
import shutil
import sys

import numpy as np
import pytest
import tifffile
import torch
import typer

import tutee
from tests.pictures import save, write_classes, write_rows
from tests.support import heavy_but, teacher_folder, tiny, write_scenes
from tutee.cli.main import app
from tutee.cli.main import run as command_line
from tutee.commands.accepted import ACCEPTED
from tutee.config.tables import OPTIONS, SECTIONS
from tutee.data.preprocess import read_crops
from tutee.data.workers import in_workers
from tutee.features.replicas import Replicas
from tutee.nets.layers.linear import use_fast_products
from tutee.parallel.launch import launch
from tutee.system.devices import autocast

VERBS = typer.main.get_command(app).commands
TIMINGS = re.compile(r'"\w*(seconds|per_second)\w*": [^,}]+')
SMALL = ["--image-size", "16", "--steps", "2", "--batch-size", "4", "--backbone", "test_resnet", "--method", "simclr"]


def options_of(verb):
    return {name for option in VERBS[verb].params for name in (*option.opts, *option.secondary_opts) if "--" in name}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, quick_heads):
    root = tmp_path_factory.mktemp("inputs")
    files = sorted(write_classes(root / "classes", each=8, tint=10).rglob("*.png"))
    write_rows(root / "other.csv", [{"image": file.name, "label": "xy"[n % 2]} for n, file in enumerate(files)])
    write_classes(root / "more", each=3, seed=1)
    write_scenes(root / "scenes", 14)
    write_scenes(root / "more-scenes", 3, seed=1)
    for data, run in (("classes", "classifier"), ("scenes", "segmenter")):
        tutee.fit(teacher_folder("vit"), root / data, root / run, quiet=True, workers=0)
    return root


def words_of(verb, inputs, data, masks=False):
    model, held_out = teacher_folder("vit"), ["--val", "0.3"]
    return {
        "check": ["check", data, "--model", model, *held_out],
        "embed": ["embed", model, data, "--out", "e.csv"],
        "search": ["search", model, data, "--like", data / "red/0_0.png"],
        "predict": ["predict", inputs / "segmenter", data, "--out", "masks"]
        if masks
        else ["predict", inputs / "classifier", data, "--out", "p.csv"],
        "eval": ["eval", model, "--train", data, *held_out, *["--probe", "segmentation"] * masks],
        "fit": ["fit", model, data, "--out", "run", *held_out],
        "pretrain": ["pretrain", data, "--dry-run", *held_out, *SMALL],
    }[verb]


# A value for each option that is not the default. Where the data has no use for it, a refusal is its effect.
VALUES = {
    "--val": "{more}", "--layout": "coco", "--labels": "{inputs}/other.csv", "--masks": "{inputs}/absent",
    "--exclude": "*_1.png", "--ignore": "2", "--image-size": "16", "--device": "cuda:7", "--devices": "2",
    "--precision": "bf16", "--workers": "1", "--seed": "1", "--no-fast": None, "--backbone": "resnet18",
    "--model": "{other}", "--report": "r.html", "--table": "t.csv", "--patches": None, "--probe": "knn",
    "--no-baselines": None, "--task": "regression", "--epochs": "1", "--lr": "0.5", "--batch-size": "2",
    "--layer-decay": "0.1", "--steps": "1", "--time": "1s", "--micro-batch-size": "2", "--compile": None,
    "--plan": "fsdp", "--stages": "2", "--schedule": "gpipe", "--checkpoint-every": "1", "--eval-every": "1h30m",
    "--stop-on-collapse": None, "--wandb": "project", "--config": "{inputs}/absent.toml", "--finetune": "--steps=1",
    "data.splits": '["train"]', "data.image_column": "absent", "data.label_column": "absent",
    "data.label_type": "absent", "data.bands": "[2,1,0]", "data.range": "[0,100]", "data.tile": "16",
    "data.max_pixels": "10", "data.max_bytes": "10", "data.group": "'^(absent)'",
    "data.max_classes": "1", "data.max_unreadable": "2", "data.mask_values": "absent", "data.max_compared": "2",
    "data.channels": "1", "data.dtype": "absent", "data.shrink": "2", "runtime.fast": "false",
    "--threshold": "0.9", "--maps": "maps", "--top": "3", "data.good": "red", "--unlabelled": "-1",
}  # fmt: skip
ELSEWHERE = {"--out", "--train", "--json", "--set", "--overwrite", "--help", "--baselines", "--fast"}
"""Those that every call here gives, that `test_outputs` tests, and the defaults of switches."""
ELSEWHERE |= {"--frame-rate", "--like"}  # `test_videos` and `test_search` have those.
ELSEWHERE |= {"data.max_bands", "data.max_aspect", "data.max_expansion"}  # `test_limits` has files that reach them.
BESIDE = {f"data.{x}": ("--labels", "{inputs}/other.csv") for x in ("image_column", "label_column", "label_type")}
"""What an option needs before it can have an effect."""
BESIDE["data.max_compared"] = ("--val", "{more}")


@pytest.fixture
def watched(monkeypatch):
    """Options of where and how to compute leave the result as it is, so this notes what was done."""
    events = set()

    def watch(function, note):
        def noting(*arguments, **named):
            events.add((function.__name__, note(*arguments)))
            return function(*arguments, **named)

        for name, module in list(sys.modules.items()):
            if name.startswith("tutee.") and vars(module).get(function.__name__) is function:
                monkeypatch.setattr(module, function.__name__, noting)

    def not_launched(*_):
        raise tutee.InputError("launched")

    for name in ("check", "embed", "evaluate", "predict", "fit", "search"):
        importlib.import_module(f"tutee.commands.{name}")
    watch(in_workers, lambda items, order, workers: workers)
    watch(read_crops, lambda source, numbers, preprocessing, workers, *_: workers)
    watch(Replicas, lambda model, devices, *_: len(devices))
    watch(use_fast_products, lambda *_: True)
    watch(autocast, lambda device, precision: precision)
    watch(launch, not_launched)
    return events


@pytest.mark.parametrize(
    ("verb", "masks"),
    [
        ("embed", False),
        ("predict", False),
        ("predict", True),
        *(pytest.param(verb, False, marks=pytest.mark.heavy) for verb in ACCEPTED if verb not in ("embed", "predict")),
        *(pytest.param(verb, True, marks=pytest.mark.soak) for verb in ("eval", "fit")),
    ],
)
def test_each_option_has_an_effect(inputs, tmp_path, monkeypatch, capsys, watched, verb, masks):
    data, places = inputs / ("scenes" if masks else "classes"), iter(range(1000))

    def outcome(*more):
        (place := tmp_path / str(next(places))).mkdir()
        monkeypatch.chdir(place)
        monkeypatch.setenv("TUTEE_CACHE", str(place / ".cache"))
        watched.clear()
        words = [*map(str, words_of(verb, inputs, data, masks)), "--json", "--workers", "0"]
        if "--val" in more:
            del words[words.index("--val") : words.index("--val") + 2]
        status = command_line([*words, *more])
        said = capsys.readouterr()
        files = {str(file.relative_to(place)): file.read_bytes() for file in place.glob("[!.]*") if file.is_file()}
        return status, TIMINGS.sub("", said.out) if status == 0 else said.err, files, set(watched)

    plain = outcome()
    assert plain[0] == 0 and outcome() == plain
    fill = {"inputs": inputs, "other": teacher_folder("resnet"), "more": inputs / ("more-scenes" if masks else "more")}
    names = options_of(verb) | ACCEPTED[verb] - {*OPTIONS.values(), "data.val_share"} | {"runtime.fast"}
    names -= {"data.max_classes"} if masks else set()  # It limits labels.
    idle = []
    for name in sorted(names - ELSEWHERE - {"--no-compile", "--no-stop-on-collapse"}):
        value = VALUES[name] and VALUES[name].format(**fill)
        given = filter(None, (name, value)) if name.startswith("--") else ("--set", f"{name}={value}")
        beside = [word.format(**fill) for word in BESIDE.get(name, ())]
        if outcome(*given, *beside) == (outcome(*beside) if beside else plain):
            idle.append(name)
    assert not " ".join(idle)


@pytest.mark.heavy
def test_each_option_of_training_reaches_its_setting(inputs):
    values = {"method": "byol", "backbone": "test_vit", "init": teacher_folder("resnet"), "val": 0.3, "epochs": 3}
    values |= {"labels": inputs / "other.csv", "exclude": "*_1.png", "layout": "class-folders", "masks": "none"}
    values |= {"time": "1h30m", "eval_every": "1h30m", "checkpoint_every": "1h30m", "lr": 0.5, "seed": 1, "steps": 5}
    values |= {"batch_size": 8, "image_size": 32, "micro_batch_size": 2, "workers": 1, "precision": "bf16"}
    values |= {"fast": False, "stop_on_collapse": True, "baseline": teacher_folder("vit")}
    usual = {"method": "simclr", "batch_size": 4, "image_size": 16, "val": 0.2, "dry_run": True, "quiet": True}

    def settings(**options):
        network = {} if "init" in options else {"backbone": "test_resnet"}
        return tutee.pretrain(inputs / "classes", **usual | network | options)

    plain = settings()
    assert [name for name, value in values.items() if settings(**{name: value}) == plain] == []


def unreadable(data):
    for number in range(8):
        (data / "red" / f"bad{number}.png").write_bytes(b"junk")


def deep(data):
    for file in list(data.rglob("*.png")):
        tifffile.imwrite(file.with_suffix(".tif"), tutee.read_image(file).astype(np.uint16) * 4)
        file.unlink()


def many_bands(data):
    tifffile.imwrite(data / "red/b.tif", np.ones((9, 9, 5), np.uint8), photometric="minisblack", planarconfig="contig")


def table_of(**columns):
    def write(data):
        files = sorted(data.rglob("*.png"))
        rows = [{name: cell(n, file.name) for name, cell in columns.items()} for n, file in enumerate(files)]
        write_rows(data / "labels.csv", rows)
        for file in files:
            file.rename(data / file.name)

    return write


def two_splits(data):
    for part in ("train", "val", "test"):
        write_classes(data / part, each=3)


TROUBLES = [
    unreadable,
    deep,
    many_bands,
    two_splits,
    lambda data: save(data / "red/long.png", np.zeros((1, 20_000))),
    lambda data: [save(data / "red" / f"0_{n}_mask.png", np.eye(32)) for n in (1, 2)],
    lambda data: shutil.copytree(data / "red", data / "blue/red"),
    lambda data: shutil.rmtree(data / "blue"),
    table_of(image=lambda n, name: name, colour=lambda n, _: "ab"[n % 2], shape=lambda n, _: "cd"[n % 3 > 0]),
    table_of(image=lambda n, name: name, label=lambda n, _: n * 1.37),
    table_of(image=lambda n, name: name, label=lambda n, _: ["a", "b", "a|b"][n % 3]),
    table_of(before=lambda n, name: name, after=lambda n, name: name, label=lambda n, _: "ab"[n % 2]),
]  # fmt: skip


@pytest.mark.parametrize("verb", heavy_but([*ACCEPTED, "pretrain"], "embed", soak=["eval", "pretrain"]))
def test_each_remedy_is_accepted(inputs, tmp_path, monkeypatch, capsys, verb):
    named = set()
    for number, trouble in enumerate(TROUBLES):
        trouble(data := shutil.copytree(inputs / "classes", tmp_path / str(number) / "data"))
        monkeypatch.chdir(data.parent)
        command_line([*map(str, words_of(verb, inputs, data)), "--workers", "0"])
        said = re.sub(r"`?tutee \w+ [^`\n]*`?", "", "".join(capsys.readouterr()))  # Another verb's options.
        named |= set(re.findall(rf"--[a-z][a-z-]+|(?<![\w/])(?:{'|'.join(SECTIONS)})\.[a-z_]+", said))
    assert len(named) > 3
    every = {f"{name}.{field}" for name, section in SECTIONS.items() for field in section.model_fields}
    assert named - options_of(verb) - ACCEPTED.get(verb, every) == set()


def test_fit_takes_the_share_of_unreadable_files_that_it_suggests(tmp_path):
    unreadable(data := write_classes(tmp_path / "data"))
    with pytest.raises(tutee.InputError, match=r"data\.max_unreadable"):
        tutee.fit(teacher_folder("vit"), data, tmp_path / "run", quiet=True, workers=0)
    settings = {"data.max_unreadable": 0.5}
    found = tutee.fit(teacher_folder("vit"), data, tmp_path / "run", settings=settings, quiet=True, workers=0)
    assert len(found["skipped_files"]) == 8


@pytest.mark.parametrize("failing", [False, True])
def test_a_call_leaves_the_callers_threads_and_flags(images, tmp_path, monkeypatch, failing):
    def state():
        backends = torch.backends
        return torch.get_num_threads(), backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32

    def as_on_cuda(_):
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = not wanted[1], not wanted[2]
        assert not failing

    monkeypatch.delenv("OMP_NUM_THREADS")
    torch.set_num_threads(5)
    try:
        wanted = state()
        tutee.embed(teacher_folder("vit"), images, quiet=True, workers=0)
        with contextlib.suppress(AssertionError):
            tutee.pretrain(images, tmp_path, settings=tiny("byol", {"train.steps": 1}), quiet=True, callback=as_on_cuda)
        assert state() == wanted
    finally:
        torch.set_num_threads(1)
