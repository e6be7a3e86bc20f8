"""Every verb and task on an accelerator: the simulated one if that has been imported, and otherwise CUDA.

test_simulated.py runs this file, and so does `make gpu-check`.
"""

import sys

import numpy as np
import pytest

import tutee
from tests.pictures import read_rows
from tests.support import METHODS, pretrain, teacher_folder, tiny, write_images, write_scenes
from tests.tasks import support as tasks
from tests.tasks.test_numbers import write_measured
from tests.tasks.test_tags import write_tagged

DEVICE = "sim" if "tests.simulated.device" in sys.modules else "cuda"
ON_DEVICE = {"device": DEVICE, "workers": 0, "quiet": True}
TASKS = ["classification", "multi-label", "regression", "segmentation", "detection", "anomaly"]


@pytest.fixture(autouse=True)
def _short_heads(quick_heads, monkeypatch):
    monkeypatch.setattr("tutee.tasks.boxes.fitting.MAX_STEPS", 5)
    monkeypatch.setattr("tutee.tasks.boxes.fitting._VIEWS", 1)
    monkeypatch.setattr("tutee.evaluation.solver._WORTH_A_DEVICE", 0)


def data_for(task, folder, seed=0):
    """Write a task's images, and return the options that name them."""
    labels = None
    if task == "classification":
        write_images(folder, 24, seed=seed)
    elif task == "multi-label":
        labels = write_tagged(folder, 24, seed)
    elif task == "regression":
        labels = write_measured(folder, 60, seed)
    elif task == "segmentation":
        write_scenes(folder, 12, seed=seed)
    elif task == "detection":
        tasks.write_coco(folder, tasks.write_scenes(folder, 24, seed))
    else:
        tasks.write_parts(folder / "good", 12, seed)
    return {"data": folder, "labels": labels}


@pytest.mark.parametrize("method", ["dino", "inpaint-mit", next(name for name in METHODS if "distill" in name)])
def test_pretrain_with_its_report_and_a_resume(method, split, tmp_path):
    settings = tiny(method, {"runtime.device": DEVICE, "train.steps": 2, "monitor.report": True})
    pretrain(split, tmp_path, settings)
    assert pretrain(split, tmp_path, settings | {"train.steps": 3})["steps"] == 3


def test_adapt_within_a_budget(split, tmp_path, monkeypatch):
    monkeypatch.setattr("tutee.config.defaults.useful_steps", lambda steps_per_epoch: 8)
    summary = tutee.adapt(split, tmp_path, init=teacher_folder("vit"), time="5m", **ON_DEVICE)
    assert 6 <= summary["steps"] <= 10


def test_the_verbs_that_read_features(run, split, tmp_path):
    on_device, on_cpu = (tutee.embed(run, split, **ON_DEVICE | {"device": device}) for device in (DEVICE, "cpu"))
    np.testing.assert_allclose(on_device["embeddings"], on_cpu["embeddings"], atol=1e-4)
    assert tutee.search(run, split, on_cpu["paths"][3], **ON_DEVICE)["paths"][0] == on_cpu["paths"][3]
    assert tutee.evaluate(run, **ON_DEVICE)["knn"] == tutee.evaluate(run, device="cpu", quiet=True)["knn"]
    assert tutee.check(split, model=run, report=tmp_path / "check.html", **ON_DEVICE)["suspects"]


def test_align():
    assert tutee.align(settings=tiny("dino", {"runtime.device": DEVICE, "runtime.precision": "fp32"}), steps=1)[
        "aligned"
    ]


@pytest.mark.parametrize("task", TASKS)
def test_each_task_fits_and_predicts_as_on_the_cpu(task, tmp_path):
    data = data_for(task, tmp_path / "data")
    tuning = {} if task == "anomaly" else {"finetune": True, "steps": 2}
    tutee.fit(teacher_folder("vit"), out=tmp_path / "run", task=task, image_size=32, **data, **tuning, **ON_DEVICE)

    new = data_for(task, tmp_path / "new", seed=1)
    results = []
    for device in (DEVICE, "cpu"):
        out = tmp_path / (device if task == "segmentation" else f"{device}.csv")
        results.append(tutee.predict(tmp_path / "run", out=out, **new, **ON_DEVICE | {"device": device}))
    if task == "anomaly":
        scores = [[float(row["score"]) for row in read_rows(result["out"])] for result in results]
        assert scores[0] == pytest.approx(scores[1], abs=1e-2)
    else:
        assert results[0]["scores"]["score"] == pytest.approx(results[1]["scores"]["score"], abs=0.02)
