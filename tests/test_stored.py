"""What users stored with a release must open in every later one. The samples are never rewritten."""

import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file

import tutee
from tests import own_networks
from tests.support import FIXTURES, assert_same, final_state, pretrain
from tutee.cli.main import run as command_line
from tutee.runs.fitted import FittedRun
from tutee.tasks.classes.table import Comparison

STORED = FIXTURES / "stored" / "format-1"


@pytest.fixture
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


def test_a_stopped_run_resumes_to_the_weights_that_it_was_heading_for(copy):
    request = json.loads((STORED / "stopped/run.json").read_text())["request"]
    settings = {f"{section}.{name}": value for section, values in request.items() for name, value in values.items()}
    assert pretrain(None, "stopped", settings)["status"] == "finished"
    assert_same(final_state("stopped"), final_state("finished"), 1e-6)  # The last bit may differ on another processor.


def test_a_finished_run_its_settings_and_its_backbone_open(copy):
    assert pretrain("images", "finished", None, config="finished/config.toml")["steps"] == 4
    model, inputs = tutee.load("finished"), torch.linspace(-1, 1, 3 * 8 * 8).view(1, 3, 8, 8)
    torch.testing.assert_close(model(inputs), torch.tensor(json.loads((STORED / "features.json").read_text())))
    torch.testing.assert_close(timm.create_model("local-dir:finished/backbone", pretrained=True)(inputs), model(inputs))


@pytest.mark.parametrize("name", ["inpaint", "inpaint/backbone", "local-dir:inpaint/backbone/"])
def test_an_inpainting_run_still_paints(copy, name):
    filled = tutee.load(name).inpaint("images/a/000.png", np.eye(10))
    np.testing.assert_allclose(filled, tutee.read_image("filled.png"), atol=1)


def test_a_record_replays():
    assert tutee.align(against=STORED / "record")["aligned"]


@pytest.mark.parametrize(
    ("file", "old"), [("run.json", '"format": 1'), ("summary.json", '"format": 1'), ("config.toml", "format = 1")]
)
def test_a_newer_format_is_refused_with_the_remedy(copy, tmp_path, file, old):
    path = tmp_path / "stored/finished" / file
    path.write_text(path.read_text().replace(old, old.replace("1", "9"), 1))
    with pytest.raises(tutee.InputError, match="upgrade tutee"):
        pretrain("images", "finished", None, config="finished/config.toml")


@pytest.mark.parametrize("run", ["finished", "stopped", "inpaint"])
def test_a_report_is_made_from_what_was_stored(copy, run):
    assert command_line(["report", run]) == 0
    page = Path(run, "report.html").read_text()
    assert ('id="map"' in page) == (run != "stopped")
    assert ('id="reconstructions"' in page) == (run == "inpaint")


@pytest.fixture
def continued(tmp_path, monkeypatch):
    """Runs that hold their rate, with an assessment, baselines, best checkpoints, stored targets and model copies."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "stored" / "continued-1", tmp_path / "stored"))


def test_a_run_resumes_from_its_own_copies_of_models_that_are_gone(continued):
    summary = pretrain(None, "stopped", None, config="stopped/config.toml")
    assert_same(final_state("stopped"), final_state("finished"), 1e-6)
    expected = json.loads(Path("finished/summary.json").read_text())
    assert summary["selection"] == expected["selection"] | dict.fromkeys(
        ("masks", "anomaly", "detection", "multi-label", "regression"), 0
    )
    # The teacher is gone, so it cannot be given today's linear probe, and its old answers are no fair match for that.
    assert all("linear" not in entry["lead"] for entry in summary["comparison"]["entries"])
    for entry in (*summary["comparison"]["entries"], *expected["comparison"]["entries"]):
        entry["scores"].pop("linear", None)
        entry["lead"].pop("linear", None)
    assert Comparison(**summary["comparison"]) == Comparison(**expected["comparison"], independent=3)


def test_a_finished_run_shows_its_table_and_grows(continued):
    assert command_line(["report", "finished"]) == 0
    assert "(teacher)" in Path("finished/report.html").read_text()
    assert pretrain(None, "finished", None, config="finished/config.toml", steps=8)["steps"] == 8


def test_fitted_runs_still_give_their_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "stored" / "fitted-1", tmp_path / "stored"))
    answer = tutee.load("classifier").predict("image.png")
    assert answer["probabilities"] == pytest.approx(json.loads(Path("answer.json").read_text()), abs=1e-4)
    assert (tutee.load("segmenter").predict("image.png") == tutee.read_image("answer.png")[..., 0]).mean() > 0.99
    for name in ("classifier", "segmenter"):
        assert "held-out images" in FittedRun(Path(name)).read().verdict.sentence
    Path("classifier/fit.json").write_text('{"format": 9}')
    with pytest.raises(tutee.InputError, match="upgrade tutee"):
        tutee.export("classifier", "exported")


def test_a_run_keeps_its_held_out_share_and_its_verdict_by_masks(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "stored" / "held-out-1", tmp_path / "stored"))
    before = json.loads(Path("run/summary.json").read_text())["segmentation"]
    after = pretrain("scenes", "run", None, config="run/config.toml", steps=3)["segmentation"]
    assert (after["val_images"], after["entries"][-1]["miou"]) == (2, before["entries"][-1]["miou"])


@pytest.mark.parametrize(("name", "images", "held_out"), [("first", 6, 0), ("share", 7, 2)])
def test_a_run_trains_on_the_images_that_it_listed_whatever_todays_readers_say(
    tmp_path, monkeypatch, name, images, held_out
):
    """One took masks and val2017 for training images, and the other a README's figure."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "stored/listed-1" / name, tmp_path / "stored"))
    summary = pretrain("images", "run", None, config="run/config.toml", steps=3)
    assert (summary["steps"], summary["images"], summary["knn_images"]) == (3, images, held_out)


@pytest.fixture
def second_format(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "stored/format-2", tmp_path / "stored"))


def test_a_run_of_format_2_trains_on_with_its_catalogue_and_its_earlier_result(second_format):
    before = json.loads(Path("run/summary.json").read_text())
    after = pretrain("images", "run", None, config="run/config.toml", steps=3)
    assert (after["steps"], after["images"], after["knn_images"]) == (3, before["images"], before["knn_images"])
    assert tutee.load("run/earlier/step-000000001")(torch.zeros(1, 3, 8, 8)).isfinite().all()


def test_a_fitted_run_of_format_2_knows_its_images_and_its_outputs(second_format):
    before = json.loads(Path("fitted/fit.json").read_text())["scores"]
    assert tutee.evaluate("fitted", val="images", quiet=True, workers=0)["scores"]["confusion"] == before["confusion"]
    assert tutee.predict("fitted", "images", "said.csv", quiet=True, workers=0)["images"] == 12
    Path("fitted/report.html").write_text("edited")
    with pytest.raises(tutee.InputError, match=r"edited or damaged since \(report\.html"):
        tutee.fit("run", "images", "fitted", quiet=True, workers=0)


def test_an_interrupted_fine_tuning_resumes_on_the_images_that_it_had_drawn(tmp_path, monkeypatch, capsys):
    """It had set some aside for calibration, by another rule than today's."""
    monkeypatch.chdir(shutil.copytree(FIXTURES / "stored/fine-tuning-1", tmp_path / "stored"))
    record = Path("run/fit.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"model": str(Path("start").resolve())}))
    options = {"finetune": True, "steps": 4, "batch_size": 4, "device": "cpu", "workers": 0}
    with pytest.raises(tutee.InputError, match="lr"):
        tutee.fit("start", "images.zip", "run", lr=0.5, **options)
    tutee.fit("start", "images.zip", "run", **options)
    assert "Resuming from step 2" in capsys.readouterr().err
    assert_same(load_file("run/backbone/model.safetensors"), load_file("expected.safetensors"), 1e-4)


@pytest.fixture
def stored(tmp_path):
    shutil.unpack_archive(FIXTURES / "stored" / "tasks-1.zip", tmp_path / "stored")
    return tmp_path / "stored"


@pytest.mark.parametrize("task", ["classification", "multi-label", "regression", "detection", "anomaly"])
def test_each_task_s_head_still_gives_its_answers(task, stored, tmp_path):
    threshold = 0.02 if task == "detection" else None
    tutee.predict(stored / task, stored / "image.png", tmp_path / "p.csv", threshold=threshold, quiet=True)
    expected = json.loads((stored / "answers.json").read_text())[task]
    found = [line.split(",", 1)[1] for line in (tmp_path / "p.csv").read_text().splitlines()]
    for lines in zip(found[: len(expected)], expected, strict=True):
        cells, stored_cells = csv.reader(lines, quoting=csv.QUOTE_NONNUMERIC)
        assert cells == [cell if isinstance(cell, str) else pytest.approx(cell, rel=1e-2) for cell in stored_cells]


def test_the_weights_of_an_own_network_still_open(stored):
    model = tutee.load(stored / "own", backbone=own_networks.with_map())
    features = model(torch.linspace(-1, 1, 3 * 8 * 8).view(1, 3, 8, 8))[0].tolist()
    assert features == pytest.approx(json.loads((stored / "answers.json").read_text())["own"], abs=1e-5)
