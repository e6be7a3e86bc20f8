"""Whole runs: what they leave behind, and that nothing but the recipe decides their bits."""

import json
import shutil
import subprocess
import time
import tomllib

import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import METHODS, RESNET, assert_same, command, final_state, flags, pretrain, tiny, under
from tutee import InputError
from tutee.config import defaults
from tutee.runs.loggers import read_metrics
from tutee.training.step import TrainStep


class Crash(Exception):
    pass


def crash_at(monkeypatch, fatal_step, *arguments, **options):
    original = TrainStep.step

    def step(self, number, *rest, **named):
        if number == fatal_step:
            raise Crash
        return original(self, number, *rest, **named)

    with monkeypatch.context() as patch, pytest.raises(Crash):
        patch.setattr(TrainStep, "step", step)
        pretrain(*arguments, **options)


def test_a_run_leaves_its_files_and_a_snippet_that_works(split, tmp_path, capsys, monkeypatch):
    summary = pretrain(split, tmp_path / "run", tiny("dino"), quiet=False, eval_every=4)
    said = capsys.readouterr().out
    assert "Held out: 9 images" in said
    assert summary == json.loads((tmp_path / "run/summary.json").read_text())
    assert (summary["format"], summary["status"], summary["steps"], summary["images"]) == (3, "finished", 8, 24)
    assert list(summary["knn"]) == ["10", "20", "100", "200"]
    assert summary["baselines"]["pixels"] == 1.0  # The classes are three colours.
    rows = read_metrics(tmp_path / "run/metrics.jsonl")
    assert [row["step"] for row in rows if "knn" in row] == [4, 8]
    assert {"loss", "global_loss", "local_loss", "lr", "grad_norm", "momentum"} <= rows[0].keys()
    tags = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Tags()
    assert "views" in tags["images"] and "loss" in tags["scalars"]

    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (40, 30)).save("image.png")
    scope = {}
    exec(said[said.index("import timm") :], scope)
    assert scope["features"].shape == (1, 16)
    assert_same(scope["model"].state_dict(), under("teacher.backbone.", final_state(tmp_path / "run")))


def test_workers_and_monitoring_leave_the_bits_alone(split, tmp_path):
    settings = tiny("byol", RESNET, {"views.size": "16x24"})
    pretrain(split / "train", tmp_path / "alone", settings)
    for workers in (1, 3):
        pretrain(split, tmp_path / str(workers), settings | {"runtime.workers": workers}, eval_every=3)
        assert_same(final_state(tmp_path / str(workers)), final_state(tmp_path / "alone"))


def test_the_seed_matters_and_the_global_generator_is_untouched(images, tmp_path):
    generator = torch.get_rng_state()
    for seed in (0, 1):
        pretrain(images, tmp_path / str(seed), tiny("byol"), seed=seed)
    assert torch.equal(generator, torch.get_rng_state())
    assert not torch.equal(*(final_state(tmp_path / seed)["student.backbone.cls_token"] for seed in "01"))


@pytest.mark.parametrize(
    ("method", "precision"),
    [("dino", "fp16"), *(pytest.param(method, "fp32", marks=pytest.mark.heavy) for method in METHODS)],
)
def test_a_resume_mid_epoch_and_config_toml_give_the_same_bits(images, tmp_path, monkeypatch, method, precision):
    settings = tiny(method, {"checkpoint.every": 2, "train.steps": 6, "runtime.precision": precision})
    pretrain(images, tmp_path / "whole", settings)
    config = tmp_path / "whole/config.toml"
    assert pretrain(None, tmp_path / "whole", None, config=config)["status"] == "finished"
    crash_at(monkeypatch, 5, None, tmp_path / "run", None, config=config)
    pretrain(None, tmp_path / "run", None, config=config)
    assert_same(final_state(tmp_path / "run"), final_state(tmp_path / "whole"))
    whole, resumed = (
        [(r["step"], r["loss"]) for r in read_metrics(tmp_path / n / "metrics.jsonl")] for n in ("whole", "run")
    )
    assert resumed == whole


@pytest.mark.soak
def test_a_killed_process_resumes_to_the_same_bits(images, tmp_path):
    settings = tiny("dino", {"train.steps": 60, "checkpoint.every": 4})
    run = tmp_path / "run"
    process = subprocess.Popen(command("pretrain", images, "--out", run, *flags(settings)))
    while process.poll() is None and len(read_metrics(run / "metrics.jsonl")) < 6:
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -9
    pretrain(images, run, settings)
    pretrain(images, tmp_path / "whole", settings)
    assert_same(final_state(run), final_state(tmp_path / "whole"))


def test_a_finished_run_says_so_and_is_not_touched(images, tmp_path, capsys):
    first = pretrain(images, tmp_path, tiny("byol"))
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert pretrain(images, tmp_path, tiny("byol"), quiet=False) == first
    assert "already finished" in capsys.readouterr().out
    assert stamps == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}


def test_another_recipe_or_other_data_is_refused_by_name(images, tmp_path):
    data, run = shutil.copytree(images, tmp_path / "data"), tmp_path / "run"
    pretrain(images, run, tiny("byol"), seed=3)
    with pytest.raises(InputError, match=r"optimizer\.lr was 0\.1 and is now 0\.2"):
        pretrain(data, run, tiny("byol", {"optimizer.lr": 0.2}), seed=3)
    with pytest.raises(InputError, match=r"train\.seed was 3 and is now 0"):
        pretrain(data, run, tiny("byol"))
    content = bytearray((data / "a/000.png").read_bytes())
    content[-20] ^= 1
    (data / "a/000.png").write_bytes(content)
    with pytest.raises(InputError, match=r"1 changed \(first: a/000.png\)"):
        pretrain(data, run, tiny("byol"), seed=3)
    (data / "b/001.png").unlink()
    with pytest.raises(InputError, match=r"1 removed \(first: b/001.png\)"):
        pretrain(data, run, tiny("byol"), seed=3)


def test_runtime_may_change_on_resume_and_defaults_may_move_on(images, tmp_path, monkeypatch):
    settings = tiny("byol", {"checkpoint.every": 2})
    crash_at(monkeypatch, 5, images, tmp_path, settings)
    monkeypatch.setattr(defaults.Scale, "momentum", lambda *_: 0.5)
    summary = pretrain(images, tmp_path, settings, precision="fp64")
    assert summary["notices"] == ["At step 4, runtime.precision changed from fp32 to fp64."]
    assert tomllib.loads((tmp_path / "config.toml").read_text())["teacher"]["momentum"] == 0.9


def test_a_foreign_folder_is_left_alone(images, tmp_path):
    (tmp_path / "config.toml").write_text("mine = true")
    with pytest.raises(InputError, match="not a tutee run"):
        pretrain(images, tmp_path, tiny("byol"))
    assert [path.name for path in tmp_path.iterdir()] == ["config.toml"]


def test_an_unreadable_image_is_named_skipped_and_counted(images, tmp_path, capsys):
    data = shutil.copytree(images, tmp_path / "data")
    (data / "a/broken.jpg").write_text("<html>")
    summary = pretrain(data, tmp_path / "run", tiny("byol"), quiet=False)
    assert summary["skipped_files"] == [str(data / "a/broken.jpg")]
    assert capsys.readouterr().out.count(f"Skipping {data}/a/broken.jpg") == 1


@pytest.mark.parametrize("backbone", ["test_efficientnet", "test_byobnet"])
def test_any_timm_model_trains_as_one_stage(images, tmp_path, backbone):
    import timm

    settings = tiny("dino", {"backbone.name": backbone, "backbone.args": {}, "train.steps": 2, "views.size": 32})
    pretrain(images, tmp_path, settings)
    model = timm.create_model(f"local-dir:{tmp_path}/backbone", pretrained=True)
    assert_same(model.state_dict(), under("teacher.backbone.", final_state(tmp_path)))


@pytest.mark.heavy
@pytest.mark.parametrize("backbone", ["repvgg_a0", "ghostnet_050", "pit_ti_224"])
def test_models_with_a_fragile_stem_their_own_dropout_or_one_size_train_with_defaults(images, tmp_path, backbone):
    assert pretrain(images, tmp_path, {}, backbone=backbone, image_size=96, batch_size=4, steps=1)["loss"] > 0


def test_baselines_follow_the_held_out_images_on_resume(split, tmp_path, monkeypatch):
    settings = tiny("byol", {"checkpoint.every": 2})
    crash_at(monkeypatch, 3, split, tmp_path / "run", settings)
    shutil.copytree(split / "val/a", tmp_path / "mislabelled/b")
    assert pretrain(split, tmp_path / "run", settings, val=tmp_path / "mislabelled")["baselines"]["pixels"] == 0
