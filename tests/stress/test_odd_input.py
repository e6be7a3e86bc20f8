"""Odd names, wrong types and stray quotes give the right result or a clear error."""

import csv
import inspect
import os
import shutil

import numpy as np
import pytest
import torch

import tutee
from tests.support import flags, open_source, pretrain, tiny
from tutee.cli.main import run as command_line

ODD = {"bytes": os.fsdecode(b"caf\xe9"), "newline": "two\nlines", "formula": "=1+<b>"}


@pytest.mark.parametrize("kind", ODD)
def test_odd_names_pass_through_every_verb(split, tmp_path, monkeypatch, capsys, kind):
    name = ODD[kind]
    monkeypatch.setattr("tutee.runs.report.curves.curves", lambda *_: ())
    monkeypatch.chdir(tmp_path)
    data = shutil.copytree(split, tmp_path / name)
    for part in ("train", "val"):
        folder = (data / part / "a").rename(data / part / name)
        (folder / "000.png").rename(folder / f"{name}.png")
        shutil.copy(data / "train/b/001.png", folder / f"{name} copy.png")
        (folder / f"{name} empty.png").touch()
    training = ["pretrain", name, "--out", "run", *flags(tiny("byol", {"monitor.report": True}))]
    for arguments in (
        training,
        training,
        ["pretrain", "--config", "run/config.toml", "--out", "again"],
        ["report", "run"],
        ["eval", "run", "--probe", "knn", "--report", f"{name}.html"],
        ["eval", "run", "--probe", "knn", "--train", f"{name}/train", "--val", "0.3", "--json"],
        *(["embed", "run", name, "--out", f"{name}.{suffix}"] for suffix in ("npz", "csv", "parquet")),
        ["check", name, "--model", "run", "--report", "check.html"],
        ["fit", "run", name, "--out", "fitted"],
        ["fit", "run", name, "--out", "tuned", "--finetune", "--steps", "2"],
        *(["predict", "fitted", name, "--out", f"said {name}.{suffix}"] for suffix in ("csv", "parquet")),
        ["export", "fitted", "--out", "exported"],
    ):
        assert command_line(arguments) == 0, (arguments, capsys.readouterr().err)
    assert "could not be refreshed" not in capsys.readouterr().out
    assert name in tutee.load("fitted").predict(data / "val/b/001.png")["probabilities"]
    assert f"{name}/val/{name}/{name}.png" in np.load(f"{name}.npz")["paths"].tolist()
    with open(f"said {name}.csv", newline="", encoding="utf-8-sig") as file:
        rows = list(csv.reader(file))
    assert len(rows) == 38 and not any(cell.startswith("=") for row in rows for cell in row)
    assert not any("+<b>" in page.read_text() for page in tmp_path.rglob("*.html"))


@pytest.mark.parametrize("kind", ODD)
def test_a_run_with_an_odd_name_works_or_is_refused_before_it_starts(split, tmp_path, kind):
    if kind == "bytes":
        with pytest.raises(tutee.InputError, match="not UTF-8"):
            pretrain(split, tmp_path / ODD[kind], tiny("byol"))
        assert not os.listdir(tmp_path)
    else:
        pretrain(split, tmp_path / ODD[kind], tiny("byol"))
        assert tutee.load(tmp_path / ODD[kind]).num_features == 16


@pytest.mark.parametrize("verb", [name for name in tutee.__all__ if name.islower()])
def test_a_wrong_type_is_refused_by_the_arguments_name(run, split, tmp_path, verb):
    function, usual = getattr(tutee, verb), {"model": run, "run": run, "data": split, "out": tmp_path / "out.csv"}
    usual["path"], parameters = split / "val/a/000.png", inspect.signature(function).parameters
    usual["like"] = usual["path"]
    names = [name for name, parameter in parameters.items() if parameter.annotation is not bool and name != "options"]
    names += ["image_size", "batch_size", "config", "recipe", "method", "lr", "time"] if "options" in parameters else []
    for name in names:
        for wrong in (object(), 1.5j, {1: 2j}, b"\xff", [[1j]]):
            if name in ("data", "train", "val") and isinstance(wrong, dict | bytes):
                continue  # They have a length and items, as a Dataset does.
            with pytest.raises(tutee.InputError, match="train|data" if name == "train" else name):
                function(**{key: value for key, value in usual.items() if key in parameters} | {name: wrong})


def test_inpainting_keeps_an_arrays_alpha(images, tmp_path):
    pretrain(images, tmp_path, tiny("inpaint", {"train.steps": 1}))
    model, pixels = tutee.load(tmp_path), np.random.default_rng(0).integers(0, 256, (16, 16, 4), np.uint8)
    mask = np.zeros((16, 16), np.uint8)
    mask[4:8, 4:8] = 255
    expected = np.dstack([model.inpaint(pixels[..., :3], mask), pixels[..., 3]])
    for given in (mask, np.dstack([mask] * 3 + [mask * 0 + 255]), np.dstack([mask * 0] * 3 + [mask])):
        assert np.array_equal(model.inpaint(pixels, given), expected)


@pytest.mark.parametrize("rows", [3, 20000])
@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("layout", ["{0},{1},{2}", "{2},{0},{1}"])
def test_a_stray_quote_names_its_line(images, tmp_path, layout, closed, rows):
    notes = ["note", "fine", '"12 inch pipe', '"3 inch pipe' if closed else "fine", *["fine"] * rows]
    paths = ["path", *(images / f"a/{3 * (n % 8):03d}.png" for n in range(len(notes) - 1))]
    lines = (layout.format(path, "label", note) for path, note in zip(paths, notes, strict=True))
    (tmp_path / "list.csv").write_text("\n".join(lines))
    with pytest.raises(tutee.InputError, match=r"a quote is not closed.*line 3"):
        open_source([str(tmp_path / "list.csv")])


def test_a_stray_quote_in_the_header_names_its_line(images, tmp_path):
    notes = ["fine", 'a 12" pipe', "fine", "fine"]
    rows = [f"{images}/a/{3 * n:03d}.png,x,{note}" for n, note in enumerate(notes)]
    (tmp_path / "list.csv").write_text("\n".join(['path,label,"note', *rows]))
    with pytest.raises(tutee.InputError, match=r"a quote is not closed.*line 1"):
        open_source([str(tmp_path / "list.csv")])


def test_odd_objects_in_place_of_images(run):
    model, image = tutee.load(run), torch.rand(3, 16, 16).bfloat16()
    assert torch.equal(model.preprocess(image), model.preprocess(image.float()))
    with pytest.raises(tutee.InputError, match="real numbers"):
        model.preprocess(np.full((16, 16), "a"))
    with pytest.raises(tutee.InputError, match="must be a path, or a Dataset"):
        tutee.embed(run, {"a": 1})
    with pytest.raises(tutee.InputError, match="probe = "):
        tutee.evaluate(run, probe=[run])


def test_any_collection_may_stand_for_a_list(run):
    expected = tutee.evaluate([run], probe=["knn"], exclude=["*0.png"], baselines=False)
    assert (
        tutee.evaluate(np.array([str(run)]), probe={"knn"}, exclude={"*0.png": 1}.keys(), baselines=False) == expected
    )
