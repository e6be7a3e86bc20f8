"""Masks judge a run, and models side by side."""

import shutil

import pytest
from PIL import Image
from safetensors.torch import load_file

import tutee
from tests.support import assert_same, pretrain, teacher_folder, tiny
from tutee.cli.main import run as command_line
from tutee.training.trainer import Trainer

pytestmark = pytest.mark.usefixtures("short_heads")


def continuing(*overrides):
    settings = tiny("simclr", {"backbone.init": teacher_folder("vit"), "views.size": 32}, *overrides)
    return {name: value for name, value in settings.items() if name not in ("backbone.name", "backbone.args")}


def test_a_run_that_ruins_its_masks_hands_back_the_start(scenes, tmp_path, monkeypatch, capsys):
    save = Trainer.save

    def ruin(self, wait):
        self.train_step.plan.student.weights()["backbone.patch_embed.proj.weight"].data.zero_()
        save(self, wait)

    monkeypatch.setattr(Trainer, "save", ruin)
    summary = pretrain(scenes, tmp_path / "run", continuing(), quiet=False)
    assert summary["selection"]["step"] == 0
    assert "on 16 training masks its mIoU is" in capsys.readouterr().out
    kept, trained, start = summary["segmentation"]["entries"]
    assert kept["miou"] == start["miou"] > trained["miou"] + 0.2
    assert_same(
        *(load_file(f"{folder}/model.safetensors") for folder in (tmp_path / "run/backbone", teacher_folder("vit")))
    )


def test_a_run_from_scratch_is_judged_by_its_masks(scenes, tmp_path, capsys):
    summary = pretrain(
        scenes,
        tmp_path / "run",
        tiny("byol", {"monitor.report": True}),
        quiet=False,
        baseline=teacher_folder("convnext"),
    )
    assert [entry["role"] for entry in summary["segmentation"]["entries"]] == ["model", "baseline", "untrained"]
    assert "mIoU is" in capsys.readouterr().out
    assert 'id="segmentation"' in (tmp_path / "run/report.html").read_text()


def test_bad_masks_do_not_stop_a_run_that_needs_none(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    Image.new("L", (5, 5)).save(data / "train/masks/0_3.png")
    summary = pretrain(data, tmp_path / "run", tiny("byol"))
    assert summary["segmentation"] is None
    assert any("its mask is 5x5" in warning for warning in summary["warnings"])


def test_eval_gives_miou_side_by_side(scenes, tmp_path, capsys):
    models = [teacher_folder("vit"), teacher_folder("convnext")]
    found = tutee.evaluate(models, scenes, probe="segmentation", ignore=2, report=tmp_path / "r.html", quiet=True)
    first, second = found["segmentation"]["entries"]
    assert second["lead"]["mean"] == pytest.approx(first["miou"] - second["miou"])
    assert found["results"]["model"]["segmentation"]["miou"] == first["miou"] > 0.6
    assert list(first["per_class"]) == ["0", "1"]
    assert "IoU by class" in (tmp_path / "r.html").read_text()
    assert command_line(["eval", models[0], "--train", str(scenes), "--probe", "segmentation"]) == 0
    assert "untrained" in capsys.readouterr().out
