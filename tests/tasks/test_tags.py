"""Several labels for each image."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, f1_score, precision_recall_curve

import tutee
from tests.pictures import read_rows, write_rows
from tests.support import teacher_folder
from tests.tasks.support import QUIET, predict_by_card, write_scenes
from tutee.data.tables.label_cells import parse_labels
from tutee.evaluation.orders import Order
from tutee.evaluation.solver import logistic_regression


def write_tagged(folder, count, seed=0):
    truth = write_scenes(folder, count, seed)
    rows = [{"image": name, "labels": "|".join(sorted({box[0] for box in boxes}))} for name, boxes in truth.items()]
    return write_rows(folder / "tags.csv", rows)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("tags")
    return root, tutee.fit(teacher_folder("resnet"), write_tagged(root / "data", 80), root / "run", val=0.25, **QUIET)


def test_fit_knows_the_task_and_learns_from_images_without_a_tag_too(fitted):
    root, result = fitted
    assert (result["task"], result["classes"]) == ("multi-label", ["blue", "red"])
    assert result["train_images"] + result["scores"]["images"] == 80
    assert result["scores"]["score"] > result["scores"]["commonest"] + 0.1
    assert "By name" in (root / "run/report.html").read_text()


def test_the_scores_are_scikit_learns_on_the_written_answers(fitted, tmp_path):
    table = write_tagged(tmp_path / "new", 20, seed=4)
    scores = tutee.predict(fitted[0] / "run", table, tmp_path / "p.csv", **QUIET)["scores"]
    said = read_rows(tmp_path / "p.csv")
    assert scores["images"] == len(said)
    assert list(said[0]) == ["path", "prediction", "blue", "red"]
    precisions = []
    for name, own in scores["per_class"].items():
        truth = [name in row["labels"] for row in read_rows(table)]
        precisions.append(average_precision_score(truth, [float(row[name]) for row in said]))
        assert own["f1"] == pytest.approx(f1_score(truth, [name in row["prediction"].split(";") for row in said]))
    assert scores["score"] == pytest.approx(np.mean(precisions))


def test_a_threshold_replaces_every_names_own(fitted, tmp_path):
    run, data = fitted[0] / "run", fitted[0] / "data"
    tutee.predict(run, data, tmp_path / "p.csv", threshold=0, **QUIET)
    assert {row["prediction"] for row in read_rows(tmp_path / "p.csv")} == {"blue;red"}
    with pytest.raises(tutee.InputError, match="between 0 and 1"):
        tutee.predict(run, data, tmp_path / "q.csv", threshold=50, **QUIET)


def test_each_name_gets_scikit_learns_logistic_model_and_the_threshold_of_the_best_f1():
    random = np.random.default_rng(0)
    features = random.normal(size=(200, 5))
    truth = features[:, :2] + random.normal(size=(200, 2)) > 0.5
    layer = logistic_regression(torch.tensor(features), torch.tensor(truth).double(), 2, strength=10)
    for place, own in enumerate(truth.T):
        expected = LogisticRegression(C=0.1, tol=1e-8).fit(features, own)
        np.testing.assert_allclose(layer.weight[place], expected.coef_[0], atol=1e-3)
        probabilities = expected.predict_proba(features)[:, 1]
        precision, recall, _ = precision_recall_curve(own, probabilities)
        said = probabilities >= Order(probabilities, own).best_threshold()
        assert f1_score(own, said) == pytest.approx((2 * precision * recall / (precision + recall + 1e-12)).max())


def test_a_table_that_is_mostly_empty_is_refused(tmp_path):
    rows = read_rows(write_tagged(tmp_path, 12))
    rows = [row | {"labels": cell} for row, cell in zip(rows, ["a|b", "a", "b", *[""] * 9], strict=True)]
    with pytest.raises(tutee.InputError, match=r"9 of the 12 rows .* Write \[\]"):
        tutee.fit(teacher_folder("vit"), write_rows(tmp_path / "tags.csv", rows), tmp_path / "run", **QUIET)


def test_eval_compares_backbones_and_fitted_models_with_intervals(fitted, tmp_path):
    root, _ = fitted
    table = root / "data/tags.csv"
    found = tutee.evaluate([teacher_folder("resnet"), teacher_folder("vit")], table, 0.25, **QUIET)
    first, second = found["multi-label"]["entries"]
    assert second["lead"]["mean"] == pytest.approx(first["score"] - second["score"])

    tutee.fit(teacher_folder("vit"), table, other := tmp_path / "other", val=0.25, **QUIET)
    found = tutee.evaluate([root / "run", other], val=write_tagged(tmp_path / "new", 20, seed=2), **QUIET)
    first, second = found["results"].values()
    lead = second["lead"]
    assert lead["low"] <= lead["mean"] == pytest.approx(first["scores"]["score"] - second["scores"]["score"])


def test_the_tags_choose_among_a_runs_weights(fitted, tmp_path):
    settings = {"views.size": 16, "backbone.size": 32, "monitor.guard_images": 0}
    options = {"init": teacher_folder("vit"), "steps": 2, "batch_size": 8, "val": 0.25, "settings": settings}
    summary = tutee.adapt(fitted[0] / "data/tags.csv", tmp_path, **options, **QUIET)
    assert summary["selection"]["multi-label"] == 60
    assert "start" in [entry["role"] for entry in summary["multi-label"]["entries"]]
    assert "mean AP" in (tmp_path / "report.html").read_text()


def test_fine_tuning_is_set_beside_the_frozen_backbone(fitted, tmp_path):
    table = fitted[0] / "data/tags.csv"
    result = tutee.fit(teacher_folder("resnet"), table, tmp_path, val=0.25, finetune=True, epochs=2, **QUIET)
    assert result["rivals"][0]["score"] == pytest.approx(fitted[1]["scores"]["score"])
    assert result["train_images"] == 48


@pytest.mark.heavy
def test_the_card_repeats_predict(fitted, tmp_path, monkeypatch):
    run, image = fitted[0] / "run", fitted[0] / "data/0_1.png"
    found = predict_by_card(run, tmp_path, monkeypatch)(np.array(Image.open(image)))
    expected = tutee.load(run).predict(image)
    assert found["prediction"] == expected["prediction"]
    assert found["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-3)


@pytest.mark.parametrize(
    ("cells", "tags"),
    [
        (["leaf spot", "rust", "powdery mildew"], ["leaf spot", "rust", "powdery mildew"]),
        (["1", "2", "1,2", "0,2"], ["1", "2", "1;2", "0;2"]),
        (["['a' 'b']", "['b']", "[1 2]"], ["a;b", "b", "1;2"]),
        (["[a, b]", "[b]"], ["a;b", "b"]),
    ],
)
def test_cells_under_the_heading_tags(cells, tags):
    assert parse_labels(dict.fromkeys(cells, 3), "tags", None) == ("tags", dict(zip(cells, tags, strict=True)))
