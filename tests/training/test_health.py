import json

import numpy as np
import pytest
import torch

import tutee
from tests.support import RESNET, pretrain, tiny
from tutee.evaluation import health
from tutee.runs.assessment import Assessment
from tutee.runs.loggers import read_metrics
from tutee.runs.summary import Summary
from tutee.runs.verdict import verdict
from tutee.training.monitors import health as watching

QUICK = RESNET | {"views.local_crops": 0, "train.steps": 120, "monitor.log_every": 5, "monitor.stop_on_collapse": True}
DINO = QUICK | {"method.head_batch_norm": True, "optimizer.lr": 0.3}
NO_EMA = {"method.predictor": False, "teacher.momentum": 0.0, "teacher.final_momentum": 0.0, "optimizer.lr": 1.0}


@pytest.fixture(autouse=True)
def _less_patience(monkeypatch):
    monkeypatch.setattr(watching, "_LASTING_STEPS", 20)


def test_rank_and_spread_of_known_features():
    assert health.measure(torch.eye(6).repeat(3, 1)) == pytest.approx(
        {"effective_rank": 6, "feature_spread": (5 / 6) ** 0.5}
    )
    assert health.measure(torch.ones(9, 4)) == pytest.approx({"effective_rank": 1, "feature_spread": 0}, abs=1e-9)
    shares = np.array([3, 1]) / 4
    assert health.effective_rank(torch.diag(torch.tensor([3.0, 1]))) == pytest.approx(np.prod(shares**-shares))


def test_one_feature_for_all_images_is_a_symptom_unless_the_run_began_so():
    assert health.feature_symptom({"feature_spread": 0.001}, {"feature_spread": 0.3})
    assert not health.feature_symptom({"feature_spread": 0.001}, {"feature_spread": 0.002})


@pytest.mark.parametrize(
    ("method", "settings", "remedy"),
    [
        ("dino", DINO | {"method.center_momentum": 1.0}, "center_momentum=0.9"),
        ("dino", DINO | {"method.teacher_temperature": 0.2}, "teacher_temperature=0.04"),
        ("byol", QUICK | NO_EMA, "predictor=true"),
    ],
    ids=["no centring", "no sharpening", "no predictor"],
)
def test_a_collapse_is_named_early_with_its_remedy(images, tmp_path, method, settings, remedy):
    with pytest.raises(tutee.TrainingError, match=f"Collapsed since step .*{remedy}"):
        pretrain(images, tmp_path, tiny(method, settings))
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["status"] == "collapsed"
    assert summary["steps"] < 100
    assert "effective_rank" in read_metrics(tmp_path / "metrics.jsonl")[-1]


def test_without_the_option_a_collapse_only_warns(images, tmp_path, capsys):
    settings = tiny(
        "dino", DINO, {"method.teacher_temperature": 2.0, "train.steps": 30, "monitor.stop_on_collapse": False}
    )
    assert pretrain(images, tmp_path, settings, quiet=False)["status"] == "finished"
    assert capsys.readouterr().out.count("Warning: Collapsed") == 1


@pytest.mark.parametrize(("method", "settings"), [("dino", DINO), ("byol", QUICK)])
def test_the_same_runs_left_whole_are_not_flagged(images, tmp_path, method, settings):
    assert pretrain(images, tmp_path, tiny(method, settings))["collapse"] is None


def test_a_symptom_too_brief_to_call_is_not_hidden(images, tmp_path):
    summary = pretrain(images, tmp_path, tiny("dino", DINO, {"method.teacher_temperature": 2.0, "train.steps": 10}))
    assert summary["collapse"] is None
    assert verdict(Summary(**summary), Assessment()).sentence.startswith("It may have collapsed")
