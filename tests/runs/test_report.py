import json
import shutil

import pytest

from tests.support import assert_same, final_state, in_a_browser, pretrain, tiny
from tutee.cli.main import run as command_line
from tutee.runs.assessment import Assessment
from tutee.runs.summary import Summary
from tutee.runs.verdict import verdict

REPORTING = {"monitor.report": True}
NAME = "<img src=x onerror=alert(1)>\"'&{{7}}"


@pytest.fixture(scope="module")
def reported(split, tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    data = shutil.copytree(split, root / "data")
    for part in ("train", "val"):
        (data / part / "a").rename(data / part / NAME)
    (data / "train/b/<b>broken.png").write_bytes(b"no")
    seen = []
    settings = tiny("hpm", REPORTING, {"monitor.eval_every": 4})
    pretrain(data, root / "run", settings, callback=lambda row: seen.append((root / "run/report.html").exists()))
    return root / "run", seen


@pytest.mark.heavy
def test_the_report_is_refreshed_and_leaves_the_training_alone(reported, tmp_path):
    run, seen = reported
    assert seen == [False] * 4 + [True] * 4
    pretrain(run.parent / "data", tmp_path / "run", tiny("hpm", {"monitor.health_images": 0}))
    assert_same(final_state(tmp_path / "run"), final_state(run))


@pytest.mark.heavy
def test_a_run_needs_neither_its_data_nor_its_place_for_a_report(reported, tmp_path):
    moved = shutil.copytree(reported[0], tmp_path / "run")
    (moved / "report.html").unlink()
    assert command_line(["report", str(moved)]) == 0
    assert (moved / "report.html").read_bytes() == (reported[0] / "report.html").read_bytes()
    assert command_line(["report", str(tmp_path)]) == 2


@pytest.mark.heavy
def test_in_a_browser(reported):
    def look(page):
        page.click("summary")
        for section in ("curves", "reconstructions", "neighbours", "map", "patches", "views"):
            assert page.locator(f"#{section} img").count(), section
        assert NAME in page.inner_text(".legend")
        assert "<b>broken.png" in page.inner_text("#warnings")

    in_a_browser(reported[0] / "report.html", look)


def test_a_failing_report_does_not_fail_the_run(images, tmp_path, monkeypatch, capsys):
    for name in ("evaluation.make_gallery", "report.write_report"):
        monkeypatch.setattr(f"tutee.training.monitors.{name}", lambda *_: 1 / 0)
    assert pretrain(images, tmp_path / "run", tiny("byol", REPORTING), quiet=False)["status"] == "finished"
    assert "could not be refreshed: ZeroDivisionError" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("knn", "pixels", "images", "words"),
    [
        (0.55, 0.40, 2000, "It worked"),
        (0.55, 0.40, 20, "No clear gain"),
        (1.0, 0.0, 1, "No clear gain"),
        (0.46, 0.40, 2000, "No clear gain"),
        (0.55, 0.70, 2000, "do not clearly beat raw pixels"),
        (0.30, 0.20, 2000, "got worse"),
    ],
)
def test_the_verdict_claims_only_what_the_images_can_show(run, knn, pixels, images, words):
    measured = {"knn": {"20": knn}, "knn_images": images, "baselines": {"untrained": 0.45, "pixels": pixels}}
    unpaired = json.loads((run / "summary.json").read_text()) | measured | {"comparison": None}
    assert words in verdict(Summary(**unpaired), Assessment()).sentence
