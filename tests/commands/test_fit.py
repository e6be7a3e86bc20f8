"""`tutee fit` and `tutee predict`, judged through timm, ONNX Runtime and scikit-learn."""

import csv
import json
import shutil
import tomllib

import numpy as np
import onnxruntime
import pyarrow.parquet
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file
from sklearn.metrics import jaccard_score

import tutee
from tests.pictures import picture, save
from tests.support import assert_same, heavy_but, in_a_browser, teacher_folder, write_images, write_scenes
from tutee.cli.main import run as command_line
from tutee.training import trainer

pytestmark = pytest.mark.usefixtures("short_heads")
NAME = "=<b>ß"


def fit(data, out, model="vit", **options):
    return tutee.fit(teacher_folder(model), data, out, **{"quiet": True, "workers": 0} | options)


def rows(file):
    with file.open(encoding="utf-8-sig", newline="") as text:
        return list(csv.DictReader(text))


@pytest.fixture(scope="module")
def classifier(split, tmp_path_factory):
    """With a class whose name is markup and a formula, and one wrong held-out label."""
    data = shutil.copytree(split, tmp_path_factory.mktemp("fit") / "data")
    for part in ("train", "val"):
        (data / part / "c").rename(data / part / NAME)
    (data / "val/a/000.png").rename(data / "val/b/000.png")
    return data, data.parent / "run", fit(data, data.parent / "run")


@pytest.fixture(scope="module")
def segmenter(scenes, tmp_path_factory):
    run = tmp_path_factory.mktemp("fit") / "run"
    return run, fit(scenes, run, image_size="48x64")


def test_a_classifier_loads_in_timm_with_its_names_and_gives_the_predictions(classifier, tmp_path):
    data, run, found = classifier
    assert (found["scores"]["accuracy"], found["scores"]["images"]) == (pytest.approx(8 / 9), 9)
    assert np.trace(found["scores"]["confusion"]) == 8
    model = timm.create_model(f"local-dir:{run}/backbone", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    tutee.predict(run, data / "val", tmp_path / "p.csv", quiet=True)
    loaded = tutee.load(run)
    for row in rows(tmp_path / "p.csv"):
        confidence, place = model(image := transform(Image.open(row["path"]))[None])[0].detach().softmax(0).max(0)
        confidence = float(confidence)
        name = model.pretrained_cfg["label_names"][place]
        assert row["prediction"] == (f"'{name}" if name == NAME else name)
        assert float(row["confidence"]) == pytest.approx(confidence, abs=1e-4)
        assert loaded.predict(row["path"])["prediction"] == name
    headless = timm.create_model(f"local-dir:{run}/backbone", pretrained=True, num_classes=0).eval()
    torch.testing.assert_close(headless(image), loaded(image))


@pytest.mark.parametrize("model", ["resnet", "convnext", "swin", "other"])
def test_every_family_has_a_classifier_in_timm(split, tmp_path, model):
    fit(split, tmp_path / "run", model)
    assert timm.create_model(f"local-dir:{tmp_path}/run/backbone", pretrained=True).num_classes == 3


def test_held_out_labels_choose_nothing(classifier, tmp_path):
    data, run, _ = classifier
    assert "unknown" in fit(data / "train", tmp_path / "run")["verdict"]
    assert_same(*(load_file(folder / "backbone/head.safetensors") for folder in (run, tmp_path / "run")))


def test_an_unreadable_file_keeps_its_row(classifier, tmp_path):
    data = write_images(tmp_path / "data", 5)
    for name in ("a/0.png", "z.png"):
        (data / name).write_bytes(b"no image")
    found = tutee.predict(classifier[1], data, tmp_path / "p.parquet", quiet=True)
    table = pyarrow.parquet.read_table(tmp_path / "p.parquet").to_pydict()
    assert list(table) == ["path", "prediction", "confidence", "unfamiliar"]
    assert len(table["path"]) == 7
    assert (
        sorted(p for p, said in zip(table["path"], table["prediction"], strict=True) if said is None)
        == found["skipped_files"]
    )
    assert len(found["skipped_files"]) == 2


def test_a_segmenters_score_is_that_of_its_written_masks(segmenter, scenes, tmp_path):
    run, found = segmenter
    tutee.predict(run, scenes / "val", tmp_path / "masks", quiet=True)
    names = sorted(path.name for path in (scenes / "val/masks").iterdir())
    truth, said = (
        np.stack([Image.open(folder / name) for name in names]) for folder in (scenes / "val/masks", tmp_path / "masks")
    )
    assert found["scores"]["miou"] == pytest.approx(jaccard_score(truth.ravel(), said.ravel(), average="macro"))
    assert found["scores"]["miou"] > 0.75
    assert np.array_equal(tutee.load(run).predict(Image.open(scenes / "val/images" / names[0])), said[0])


def test_a_large_image_is_covered_by_windows(segmenter, tmp_path):
    scene = write_scenes(tmp_path, 1, (70, 131))
    said = tutee.load(segmenter[0]).predict(scene / "images/0_0.png")
    assert (said == np.array(Image.open(scene / "masks/0_0.png"))).mean() > 0.9


@pytest.mark.parametrize("model", heavy_but(["resnet", "convnext", "swin", "other"], "resnet"))
def test_hierarchical_backbones_segment_from_several_scales(scenes, tmp_path, model):
    assert fit(scenes, tmp_path / "run", model, image_size="64x96")["scores"]["miou"] > 0.55
    assert "projections.2.weight" in load_file(tmp_path / "run/backbone/head.safetensors")


def test_masks_keep_their_folders_and_never_share_a_name(segmenter, tmp_path):
    for name in ("a/x.jpg", "a/x.bmp", "b/x.jpg"):
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.effect_noise((20, 30), 60).save(tmp_path / "data" / name)
    tutee.predict(segmenter[0], tmp_path / "data", out := tmp_path / "out", quiet=True)
    assert sorted(p.relative_to(out).as_posix() for p in out.glob("*/*")) == ["a/x.bmp.png", "a/x.jpg.png", "b/x.png"]


@pytest.mark.parametrize("task", ["classification", pytest.param("segmentation", marks=pytest.mark.heavy)])
def test_onnx_gives_the_same_answers(classifier, segmenter, scenes, tmp_path, task):
    run, image = classifier[1] if task == "classification" else segmenter[0], scenes / "val/images/1_0.png"
    tutee.export(run, tmp_path / "model.onnx")
    session, model = onnxruntime.InferenceSession(tmp_path / "model.onnx"), tutee.load(run)
    (logits,) = session.run(["logits"], {"images": model.preprocess(image)[None].numpy()})
    classes = json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])["classes"]
    if task == "classification":
        assert classes[logits.argmax()] == model.predict(image)["prediction"]
    else:
        said = torch.nn.functional.avg_pool2d(torch.from_numpy(logits), 2)[0].argmax(0)
        assert (said.numpy() == model.predict(image)).mean() > 0.98


def test_a_timm_export_still_predicts(classifier, tmp_path):
    tutee.export(classifier[1], tmp_path / "out")
    assert tutee.load(tmp_path / "out").predict(classifier[0] / "val/a/003.png")["prediction"] == "a"


def test_fine_tuning_resumes_to_the_same_weights_and_not_on_other_labels(split, tmp_path, monkeypatch):
    options = {"finetune": True, "steps": 12, "checkpoint_every": 4, "lr": 0.05}
    assert fit(split, tmp_path / "whole", **options)["scores"]["accuracy"] == 1
    save = trainer.Trainer.save

    def save_and_die(self, wait):
        save(self, wait=True)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.Trainer, "save", save_and_die)
        fit(split, tmp_path / "cut", **options)
    (tmp_path / "other.csv").write_text(
        "".join(f"{p},{'abc'[n % 3]}\n" for n, p in enumerate(sorted(split.glob("train/*/*"))))
    )
    with pytest.raises(tutee.InputError, match="labels_checksum"):
        fit(split, tmp_path / "cut", labels=tmp_path / "other.csv", **options)
    fit(split, tmp_path / "cut", **options)
    whole, cut = (load_file(tmp_path / name / "backbone/model.safetensors") for name in ("whole", "cut"))
    assert_same(cut, whole)
    assert not torch.equal(whole["pos_embed"], load_file(f"{teacher_folder('vit')}/model.safetensors")["pos_embed"])


def test_a_fine_tuned_segmenter_learns_from_windows(scenes, tmp_path):
    found = fit(scenes, tmp_path / "run", finetune=True, image_size=16, steps=40, lr=0.01)
    assert found["scores"]["miou"] > 0.55


@pytest.mark.heavy
def test_fine_tuning_on_two_devices_within_a_time(split, tmp_path):
    found = fit(split, tmp_path / "run", finetune=True, time="40s", devices=2, lr=0.05)
    assert found["scores"]["accuracy"] == 1
    assert json.loads((tmp_path / "run/training/summary.json").read_text())["time_budget"] == 40


def another_size(data):
    Image.new("L", (5, 5)).save(data / "train/masks/0_3.png")


def new_value(data):
    Image.new("L", (32, 24), 7).save(data / "val/masks/1_0.png")


def new_class(data):
    (data / "val/c").rename(data / "val/d")


def one_class(data):
    for name in ("train/b", "train/c", "val"):
        shutil.rmtree(data / name)


@pytest.mark.parametrize(
    ("masked", "spoil", "options", "words"),
    [
        (True, another_size, {}, "0_3.png is 24x32 and its mask is 5x5"),
        (True, new_value, {}, "has 7, which no training mask has"),
        (True, None, {"ignore": "void"}, "--ignore takes"),
        (False, new_class, {}, r"no training image has \(d\)"),
        (False, one_class, {}, "two classes or more"),
        (False, None, {"task": "segmentation"}, "has a mask"),
        (False, None, {"task": "captions"}, "unknown task"),
        (False, None, {"epochs": 3}, "--epochs is for --finetune"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(split, scenes, tmp_path, masked, spoil, options, words):
    data = shutil.copytree(scenes if masked else split, tmp_path / "data")
    if spoil:
        spoil(data)
    with pytest.raises(tutee.InputError, match=words):
        fit(data, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_nothing_is_written_over(classifier, segmenter, scenes, run, tmp_path):
    (tmp_path / "labels.csv").write_text("path,label\n")
    refusals = {
        "was not made by": lambda: fit(classifier[0], run),
        "give another --out": lambda: fit(classifier[0], classifier[1], "resnet"),
        "is not an output of": lambda: tutee.predict(classifier[1], scenes, tmp_path / "labels.csv"),
        "is not empty": lambda: tutee.predict(segmenter[0], scenes / "val", scenes / "val/masks"),
        "without a head": lambda: tutee.predict(run, scenes, tmp_path / "p.csv"),
        "tutee fit": lambda: tutee.load(run).predict(np.zeros((8, 8, 3), np.uint8)),
    }
    for words, call in refusals.items():
        with pytest.raises(tutee.InputError, match=words):
            call()


def test_the_command_line(split, tmp_path, capsys):
    words = ["fit", teacher_folder("vit"), str(split), "--out", str(tmp_path / "run")]
    assert command_line([*words, "--finetune", "--steps", "2", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["finetune"]
    assert command_line([*words, "--finetune", "--steps", "2"]) == 0
    assert command_line(["predict", str(tmp_path / "run"), str(split), "--out", str(tmp_path / "p.csv")]) == 0
    assert "Wrote 33 predictions" in capsys.readouterr().out


@pytest.mark.heavy
def test_the_reports_in_a_browser(classifier, segmenter):
    def classes(page):
        assert NAME in page.inner_text("#classes")
        assert NAME in page.inner_text("#confusion")
        assert page.locator("#calibration .bar").count()
        assert "b, taken for a" in page.inner_text("#mistakes")

    def masks(page):
        assert page.locator("#masks img").count() == page.locator("#mistakes img").count() == 12
        assert "mIoU" in page.inner_text("#verdict")

    in_a_browser(classifier[1] / "report.html", classes)
    in_a_browser(segmenter[0] / "report.html", masks)


def test_fine_tuning_keeps_the_direction_that_tells_the_classes_apart(tmp_path):
    random, ramp = np.random.default_rng(0), np.linspace(-60, 60, 32)[None, :, None]
    for number in range(40):
        save(tmp_path / "data" / "lr"[number % 2] / f"{number}.png", picture(random) + (-1) ** number * ramp)
    fit(tmp_path / "data", tmp_path / "run", finetune=True, steps=1)
    assert tomllib.loads((tmp_path / "run/training/config.toml").read_text())["views"]["flip"] in (0, [0])
