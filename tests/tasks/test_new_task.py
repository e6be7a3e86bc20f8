"""A task in one file and one line of registry works in every verb."""

import json

import numpy as np
import onnxruntime
import pytest

import tutee
from tests.pictures import picture, read_rows, save, write_rows
from tests.support import teacher_folder
from tests.tasks.brightness import Brightness
from tutee import tasks
from tutee.cli.main import run as command_line

QUIET = {"quiet": True, "workers": 0}


def write_measured(folder, count, seed):
    """Return a table of pictures, each with the brightness that was added to it."""
    random = np.random.default_rng(seed)
    rows = []
    for number, brightness in enumerate(random.uniform(-60, 60, count).round(2)):
        save(folder / f"{seed}_{number}.png", picture(random) + brightness)
        rows.append({"path": f"{seed}_{number}.png", "number": brightness})
    return write_rows(folder / "table.csv", rows)


@pytest.fixture(scope="module", autouse=True)
def _registered():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tasks, "TASKS", [*tasks.TASKS, Brightness])
        yield


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    root = tmp_path_factory.mktemp("brightness")
    result = tutee.fit(teacher_folder("vit"), write_measured(root / "data", 80, 0), root / "run", val=0.2, **QUIET)
    return root / "run", result


def test_fit_knows_the_task_from_the_data_and_reports_its_score(fitted):
    run, result = fitted
    scores = result["scores"]
    assert result["task"] == "brightness"
    assert scores["interval"][0] < scores["score"] < scores["interval"][1] < scores["commonest"]
    assert f'class="good">The mean error is {scores["score"]:.3f}' in (run / "report.html").read_text()
    assert tutee.evaluate(run, **QUIET)["scores"]["score"] == pytest.approx(scores["score"], rel=0.05)


def test_predict_and_eval_give_the_error_of_the_written_answers(fitted, tmp_path, capsys):
    run, _ = fitted
    table = write_measured(tmp_path / "new", 12, 1)
    assert command_line(["predict", str(run), str(table), "--out", str(tmp_path / "p.csv")]) == 0
    truth = {row["path"]: float(row["number"]) for row in read_rows(table)}
    errors = [float(row["prediction"]) - truth[row["path"].rpartition("/")[2]] for row in read_rows(tmp_path / "p.csv")]

    found = tutee.evaluate(run, val=table, report=tmp_path / "eval.html", **QUIET)
    assert found["scores"]["score"] == pytest.approx(np.abs(errors).mean(), rel=1e-4)
    assert found["verdict"] in capsys.readouterr().out
    assert found["verdict"] in (tmp_path / "eval.html").read_text()


def test_onnx_gives_the_answer_of_the_loaded_model(fitted, tmp_path):
    run, _ = fitted
    image = run.parent / "data/0_0.png"
    tutee.export(run, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    model = tutee.load(run)
    (value,) = session.run(["value"], {"images": model.preprocess(image)[None].numpy()})
    assert value.item() == pytest.approx(model.predict(image)["prediction"], abs=1e-2)
    assert "classes" not in json.loads(session.get_modelmeta().custom_metadata_map["preprocessing"])


def test_fine_tuning_is_refused_for_a_task_without_a_loss(fitted, tmp_path):
    with pytest.raises(tutee.InputError, match="no loss to fine-tune"):
        tutee.fit(teacher_folder("vit"), fitted[0].parent / "data/table.csv", tmp_path / "run", finetune=True, **QUIET)
