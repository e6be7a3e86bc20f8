"""`fit` with a few labels among many images, at the depths that they choose; and images of no known class."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image

import tutee
from tests.pictures import read_rows, save, write_classes, write_rows
from tests.support import FIXTURES, teacher_folder
from tutee.tasks.classes import fitting, readings

NAMES = ("red", "green", "blue")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """30 labelled training images, 90 unlabelled ones and 30 held-out ones."""
    root = write_classes(tmp_path_factory.mktemp("few") / "images", NAMES, each=50, tint=40)
    rows = [
        {"path": f"{name}/{place}_{number}.png", "label": name, "split": "train" if number < 10 else "val"}
        for place, name in enumerate(NAMES)
        for number in range(20)
    ]
    return root, write_rows(root.parent / "labels.csv", rows)


def fit(data, out, model=None, **options):
    return tutee.fit(model or teacher_folder("vit"), data[0], out, labels=data[1], quiet=True, **options)


@pytest.fixture(scope="module")
def deep(data, tmp_path_factory):
    """A run that reads every depth and trusts the graph, whatever the labels say."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readings, "_better", lambda simple, other: other)
        patch.setattr("tutee.evaluation.propagation.TRUSTS", (1.0,))
        run = tmp_path_factory.mktemp("deep") / "run"
        return run, fit(data, run)


def held_out(data):
    rows = [row for row in read_rows(data[1]) if row["split"] == "val"]
    return [data[0] / row["path"] for row in rows], [row["label"] for row in rows]


def test_every_score_in_the_report_is_that_of_the_model_which_it_names(data, deep, tmp_path):
    run, result = deep
    files, truth = held_out(data)
    rivals = {rival["title"]: rival["score"] for rival in result["rivals"]}
    model = tutee.load(run)
    assert result["scores"]["score"] == np.mean(
        [model.predict(f)["prediction"] == y for f, y in zip(files, truth, strict=True)]
    )

    alone = timm.create_model(f"local-dir:{run}/backbone", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(alone))
    places = alone(torch.stack([transform(Image.open(file)) for file in files])).argmax(1)
    said = np.array(alone.pretrained_cfg["label_names"])[places]
    assert rivals["backbone/ as timm loads it"] == np.mean(said == truth)

    without = fit(data, tmp_path / "without", unlabelled=0)
    plain = next(
        (rival["score"] for rival in without["rivals"] if "plain" in rival["title"]), without["scores"]["score"]
    )
    assert [score for title, score in rivals.items() if "plain" in title] == [plain]
    assert "reads 2 depths, and has learnt from 90 unlabelled" in (run / "report.html").read_text()


def test_predict_and_both_exports_read_the_chosen_depths(data, deep, tmp_path):
    run, _ = deep
    files, _ = held_out(data)
    model = tutee.load(run)
    expected = torch.tensor([list(model.predict(file)["probabilities"].values()) for file in files])
    tutee.predict(run, data[0], tmp_path / "answers.csv", quiet=True)
    confidences = {Path(row["path"]).name: float(row["confidence"]) for row in read_rows(tmp_path / "answers.csv")}
    torch.testing.assert_close(
        torch.tensor([confidences[file.name] for file in files]), expected.amax(1), atol=1e-3, rtol=0
    )

    tutee.export(run, tmp_path / "model.onnx")
    images = torch.stack([model.preprocess(file) for file in files]).numpy()
    (logits,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})
    torch.testing.assert_close(torch.from_numpy(logits).softmax(1), expected, atol=1e-3, rtol=0)

    tutee.export(run, tmp_path / "timm")
    assert tutee.load(tmp_path / "timm").predict(files[0]) == model.predict(files[0])


def test_held_out_images_never_enter_the_graph(data, tmp_path, monkeypatch):
    def examples(job, *arguments):
        numbers, found = real(job, *arguments)
        seen.extend(Path(job.split.train.path(number)).name for number in numbers)
        return numbers, found

    real, seen = fitting._examples, []
    monkeypatch.setattr(fitting, "_examples", examples)
    fit(data, tmp_path, unlabelled=40)
    assert len(seen) == 70 and not set(seen) & {file.name for file in held_out(data)[0]}


def test_an_adapted_model_is_compared_with_its_download(data, tmp_path):
    settings = {"monitor.report": False}
    tutee.adapt(data[0], tmp_path / "run", init=teacher_folder("vit"), steps=1, quiet=True, settings=settings)
    downloads = fit(data, tmp_path / "download", unlabelled=0)
    plain = next((rival["score"] for rival in downloads["rivals"]), downloads["scores"]["score"])
    rival = fit(data, tmp_path / "fit", tmp_path / "run")["rivals"][-1]
    assert rival["title"] == f"the plain {Path(teacher_folder('vit')).name} at 32 px"
    assert rival["score"] == plain


def test_a_second_round_of_labels_keeps_the_first(data, tmp_path):
    assert fit(data, tmp_path)["to_label"] == "to_label.csv"
    rows = read_rows(table := tmp_path / "to_label.csv")
    assert len(rows) == 50 and all(int(Path(row["path"]).stem[2:]) >= 20 for row in rows)
    filled = write_rows(table, [row | {"label": Path(row["path"]).parent.name} for row in rows]).read_bytes()

    again = fit((data[0], [data[1], table]), tmp_path)
    assert (again["train_images"], again["scores"]["images"], again["to_label"]) == (80, 30, "to_label-2.csv")
    assert table.read_bytes() == filled


def test_an_image_of_no_known_class_is_marked(deep, data, tmp_path):
    run, _ = deep
    stripes = np.zeros((32, 32, 3))
    stripes[::2] = 255
    save(tmp_path / "new/stripes.png", stripes)
    save(tmp_path / "new/red.png", np.array(Image.open(data[0] / "red/0_0.png")))
    tutee.predict(run, tmp_path / "new", tmp_path / "answers.csv", quiet=True)
    assert [row["unfamiliar"] for row in read_rows(tmp_path / "answers.csv")] == ["false", "true"]
    assert tutee.load(run).predict(tmp_path / "new/stripes.png")["unfamiliar"] is True


def test_a_head_that_kept_no_features_says_that_it_cannot_tell(data, tmp_path):
    result = tutee.predict(FIXTURES / "stored/fitted-1/classifier", data[0] / "red", tmp_path / "a.csv", quiet=True)
    assert {row["unfamiliar"] for row in read_rows(tmp_path / "a.csv")} == {""}
    assert '\\"unfamiliar\\" is empty' in json.dumps(result["notices"])


@pytest.mark.parametrize("options", [{"unlabelled": -1}, {"unlabelled": 5, "finetune": True}])
def test_a_number_of_unlabelled_images_that_cannot_apply_is_refused(data, tmp_path, options):
    with pytest.raises(tutee.InputError, match="--unlabelled is"):
        fit(data, tmp_path, **options)


def test_unlabelled_images_that_taught_the_head_are_not_scored_as_new(data, deep, tmp_path):
    rows = [
        {"path": f"{name}/{place}_{n}.png", "label": name} for place, name in enumerate(NAMES) for n in range(10, 50)
    ]
    scored = tutee.predict(
        deep[0], data[0], tmp_path / "a.csv", labels=write_rows(tmp_path / "more.csv", rows), quiet=True
    )
    assert scored["scores"]["images"] == 30


def test_the_card_of_a_timm_export_has_the_score_of_what_timm_loads(deep, tmp_path):
    run, result = deep
    (score,) = (rival["score"] for rival in result["rivals"] if "timm" in rival["title"])
    tutee.export(run, tmp_path / "timm")
    assert (
        f"pooled feature alone, which scores {score:.1%} on the held-out" in (tmp_path / "timm/README.md").read_text()
    )


@pytest.mark.parametrize("source", ["metadata", "names"])
def test_a_filled_in_table_adds_to_labels_from_elsewhere(data, tmp_path, source):
    folder = tmp_path / "images"
    (folder / "unlabeled").mkdir(parents=True)
    rows = []
    for place, name in enumerate(NAMES):
        for number in range(4):
            shutil.copy(data[0] / f"{name}/{place}_{number}.png", folder / f"{name}_{number}.png")
            shutil.copy(data[0] / f"{name}/{place}_{number + 4}.png", folder / f"unlabeled/new_{place}{number}.png")
            rows.append({"file_name": f"{name}_{number}.png", "label": name})
    labels = ["names"] if source == "names" else []
    if source == "metadata":
        write_rows(folder / "metadata.csv", rows)
    assert fit((folder, labels or None), tmp_path / "run")["train_images"] == 12

    table = tmp_path / "run/to_label.csv"
    first, *others = read_rows(table)
    write_rows(table, [first, *(row | {"label": NAMES[int(row["path"][-6])]} for row in others)])
    again = fit((folder, [*labels, table]), tmp_path / "run")
    assert (again["train_images"], again["classes"]) == (12 + len(others), sorted(NAMES))


def test_held_out_images_without_labels_are_listed_for_a_first_score(data, tmp_path):
    options = {"labels": "none", "val": 0.3, "steps": 1, "quiet": True, "settings": {"monitor.report": False}}
    tutee.adapt(data[0], tmp_path / "run", init=teacher_folder("vit"), **options)
    rows = [row | {"label": Path(row["path"]).parent.name} for row in read_rows(tmp_path / "run/to_label.csv")]
    assert [row["split"] for row in rows] == ["train"] * 50 + ["val"] * 30

    half = fit((data[0], write_rows(tmp_path / "half.csv", rows[:50])), tmp_path / "half", tmp_path / "run", val=0.3)
    assert "the held-out images have no labels" in half["verdict"]
    whole = fit((data[0], write_rows(tmp_path / "all.csv", rows)), tmp_path / "all", tmp_path / "run", val=0.3)
    assert (whole["train_images"], whole["scores"]["images"]) == (50, 30)
