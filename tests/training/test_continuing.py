"""Starting from trained weights does them no harm, and never hands back something worse."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file

import tutee
from tests.support import (
    RESNET,
    assert_same,
    batches_for,
    final_state,
    heavy_but,
    pretrain,
    resolved_for,
    teacher_folder,
    tiny,
    train_step_for,
    under,
)
from tutee.evaluation.knn import TrainingScore
from tutee.features import trunk
from tutee.methods.simclr import Simclr
from tutee.model_io.locate import open_pretrained
from tutee.nets.layers.norms import follows_the_batch
from tutee.system.migrations import SETTINGS
from tutee.tasks.classes.judge import LabelJudge
from tutee.training import adapting

SHORT = {
    "method.name": "simclr",
    "train.steps": 4,
    "train.batch_size": 8,
    "monitor.report": False,
    "monitor.log_every": 1,
}


@pytest.fixture(scope="module")
def resnet(split, tmp_path_factory):
    pretrain(split, folder := tmp_path_factory.mktemp("resnet"), tiny("byol", RESNET))
    return folder


def weights_of(run):
    return load_file(run / "backbone/model.safetensors")


def test_the_trunk_the_statistics_and_at_first_the_whole_backbone_stay(resnet, images, tmp_path):
    settings = SHORT | {"optimizer.head_steps": 2, "checkpoint.every": 2}
    pretrain(images / "a", tmp_path, settings, init=resnet)
    start, early = weights_of(resnet), load_file(tmp_path / "checkpoints/step-000000002/tensors.safetensors")
    assert_same(under("student.backbone.", early), start)
    moved = {name for name, x in weights_of(tmp_path).items() if not torch.equal(x, start[name])}
    assert moved == {
        name for name in start if name.startswith("layer3.") and "running" not in name and "tracked" not in name
    }
    assert not [name for name in final_state(tmp_path) if name.startswith("optimizer.backbone.layer2")]


def test_a_frozen_trunk_is_outside_the_backward_pass_and_rates_fall_towards_the_input(images):
    settings = SHORT | {"backbone.init": teacher_folder("vit"), "optimizer.layer_decay": 0.5}
    resolved = resolved_for(images, settings)
    train_step, tracked = train_step_for(resolved), {}
    train_step.plan.tap = lambda name, x, _: tracked.setdefault(name, x)
    train_step.step(*next(batches_for(resolved, train_step)))
    assert [tracked[f"student/backbone.blocks.{n}/both"].requires_grad for n in (0, 1)] == [False, True]
    factors = train_step_for(resolved_for(images, settings | {"backbone.trained_blocks": "all"})).optimizer.factors
    names = "backbone.pos_embed", "backbone.blocks.0.mlp.fc1.weight", "backbone.norm.weight", "projector.0.weight"
    assert [factors[name] for name in names] == [0.25, 0.5, 1, 10]


def test_a_run_that_gets_worse_exports_its_start_and_says_so(run, split, tmp_path, capsys, monkeypatch):
    def harmful(self, output, target, context):
        """The classes are colours, and this makes the features tell apart anything but them."""
        noise = context.tensor(context.uniform("noise", 2 * 128) - 0.5).float().view(-1, 128)
        return self.means(noise=(output["both"] - noise).square().sum(1))

    monkeypatch.setattr(Simclr, "batch_loss", harmful)
    wrecking = {"optimizer.lr": 100.0, "backbone.trained_blocks": "all", "views.grey": 1.0}
    summary = pretrain(split, tmp_path / "run", SHORT | wrecking, init=run, quiet=False)
    assert summary["selection"]["step"] == 0 and summary["selection"]["trained"] < summary["selection"]["start"]
    assert_same(weights_of(tmp_path / "run"), weights_of(run))
    assert summary["knn"]["20"] == summary["baselines"]["init"]
    said = capsys.readouterr().out
    assert "is exported unchanged" in said and "It worked" not in said


@pytest.mark.parametrize(
    ("scores", "step"), [((0.5, 0.9, 0.6, 0.7), 1), ((0.5, 0.6, 0.6, 0.6), 3), ((0.8, 0.7, 0.6, 0.7), 0)]
)
def test_the_best_on_the_training_labels_is_kept_and_held_out_ones_are_not_needed(
    run, split, tmp_path, monkeypatch, scores, step
):
    given = iter(scores)
    monkeypatch.setattr("tutee.tasks.classes.judge.leave_one_out", lambda *_: TrainingScore(next(given, 0.0)))
    settings = SHORT | {"train.steps": 3, "monitor.select_every": 1, "checkpoint.every": 1, "checkpoint.keep": 3}
    assert pretrain(split / "train", tmp_path, settings, init=run)["selection"]["step"] == step
    checkpoint = tmp_path / f"checkpoints/step-00000000{step}/tensors.safetensors"
    assert_same(weights_of(tmp_path), under("student.backbone.", load_file(checkpoint)) if step else weights_of(run))


def test_training_on_does_not_cost_the_earlier_result(run, split, tmp_path, monkeypatch):
    score = [0.1]
    monkeypatch.setattr(
        "tutee.tasks.classes.judge.leave_one_out", lambda *_: TrainingScore(score.pop(0) if score else 0.2)
    )
    settings = SHORT | {"monitor.report": True, "monitor.guard_images": 0}
    pretrain(split, tmp_path, settings | {"train.steps": 2}, init=run)
    first, score[:] = weights_of(tmp_path), [0.2, 0.9]  # Of the new weights, and then of the earlier result.
    assert "as-init" not in (tmp_path / "report.html").read_text()
    summary = pretrain(split, tmp_path, settings | {"train.steps": 4}, init=run)
    assert (summary["steps"], summary["selection"]["step"]) == (4, 2)
    assert_same(weights_of(tmp_path), first)
    assert_same(weights_of(tmp_path / "earlier/step-000000002"), first)


def test_later_evaluations_run_the_last_blocks_only_and_score_what_timm_gives(run, split, tmp_path, monkeypatch):
    run_stages, trunks = trunk._run, []
    monkeypatch.setattr(trunk, "_run", lambda s, x: trunks.append(x["x"].ndim == 4) or run_stages(s, x))
    summary = pretrain(split, tmp_path, SHORT | {"monitor.select_every": 1}, init=run)
    assert sum(trunks) == 3 < len(trunks)  # Once for the bank, the queries and the guard.
    found = tutee.evaluate(tmp_path, probe="knn")
    assert summary["knn"] == found["knn"]
    scores = {name: found["results"][name]["knn"]["top1"] for name in ("init", "untrained")}
    assert summary["baselines"] == scores | {"pixels": 1.0}


def test_settings_that_the_first_release_stored_train_and_keep_what_they_did(run, images, tmp_path):
    pretrain(images, tmp_path, SHORT | {"train.steps": 1}, init=run)
    added = ("select", "trained_blocks", "freeze_statistics", "head_steps", "head_lr_factor", "layer_decay")
    lines = (tmp_path / "config.toml").read_text().replace(f"format = {SETTINGS.version}", "format = 1").splitlines()
    (tmp_path / "old.toml").write_text("\n".join(line for line in lines if not line.startswith(added)))
    old = pretrain(None, None, None, config=tmp_path / "old.toml", dry_run=True)
    assert (old["monitor"]["select"], old["backbone"]["trained_blocks"]) == (False, "all")
    assert [old["optimizer"][name] for name in added[3:]] == [0, 1, 1]


def test_without_labels_the_gain_is_said_to_be_unknown(run, images, tmp_path, capsys):
    assert pretrain(images / "a", tmp_path, SHORT, init=run, quiet=False)["selection"] is None
    assert "is unknown, and continuing harms some data. About 200 labelled" in capsys.readouterr().out


@pytest.mark.parametrize("method", heavy_but(["distill", "distill-stored", "init"], "init"))
def test_a_resume_needs_neither_teacher_nor_init(split, tmp_path, monkeypatch, method):
    def interrupt(row):
        if row["step"] == 3:
            raise KeyboardInterrupt

    model = str(shutil.copytree(teacher_folder("convnext"), tmp_path / "model"))
    settings = (
        SHORT | {"backbone.init": model}
        if method == "init"
        else tiny(method, {"teacher.model": model, "train.steps": 4})
    )
    settings["checkpoint.every"] = 2
    whole = pretrain(split, tmp_path / "whole", settings)
    with pytest.raises(KeyboardInterrupt):
        pretrain(split, tmp_path / "run", settings, callback=interrupt)
    shutil.rmtree(model)
    monkeypatch.setenv("TUTEE_CACHE", str(tmp_path / "empty"))
    assert pretrain(split, tmp_path / "run", settings)["comparison"] == whole["comparison"]
    assert_same(final_state(tmp_path / "run"), final_state(tmp_path / "whole"))


@pytest.mark.parametrize("family", ["vit", "convnext"])
@pytest.mark.parametrize("bands", [1, 5])
def test_adapt_takes_any_family_and_any_bands(tmp_path, family, bands):
    from tests.data.test_scientific import write_bands

    options = {"init": teacher_folder(family), "steps": 2, "quiet": True, "settings": {"monitor.report": False}}
    tutee.adapt(write_bands(tmp_path / "data", bands), tmp_path / "run", **options)
    model = tutee.load(tmp_path / "run")
    assert model(model.preprocess(next((tmp_path / "data").iterdir()))[None]).isfinite().all()
    assert ('trained_blocks = "all"' in (tmp_path / "run/config.toml").read_text()) == (bands == 5)


def test_a_larger_budget_buys_a_larger_size():
    init, survey = open_pretrained(teacher_folder("vit")), SimpleNamespace(typical_size=(16, 16))
    object.__setattr__(init, "preprocessing", init.preprocessing.showing_all((64, 64)))
    sizes = [adapting.training_size(init, survey, gflop)[0] for gflop in (None, 1.0, 160.0, 1e6)]
    assert sizes[0] == sizes[1] == 32 < sizes[2] < sizes[3] == 64


@pytest.mark.parametrize(
    ("kind", "flips", "turns"), [("noise", 0.5, True), ("sky", 0.0, False), ("stripes", 0.0, False)]
)
def test_images_are_turned_only_in_ways_that_leave_them_like_the_data(kind, flips, turns):
    noise = np.random.default_rng(0).uniform(0, 100, (200, 16, 16, 1))
    added = {"noise": 0, "sky": np.linspace(50, 0, 16)[:, None, None], "stripes": 80 * (np.arange(16) % 2)[:, None]}
    views = adapting.choose_augmentation(SimpleNamespace(thumbnails=dict(enumerate(noise + added[kind]))))
    assert (views["vertical_flip"], views["quarter_turns"]) == (flips, turns)


def test_a_new_run_shows_the_whole_image_as_timm_does(tmp_path):
    (data := tmp_path / "data").mkdir()
    for number in range(8):
        pixels = np.full((30, 90, 3), 10 * number, np.uint8)
        pixels[:, :8] = 255  # A defect at the edge.
        Image.fromarray(pixels).save(data / f"{number}.png")
    pretrain(data, tmp_path / "run", tiny("byol", {"train.steps": 1, "views.preset": "industrial"}))
    model = timm.create_model(f"local-dir:{tmp_path}/run/backbone", pretrained=True)
    seen = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(Image.open(data / "0.png"))
    torch.testing.assert_close(tutee.load(tmp_path / "run").preprocess(data / "0.png"), seen)
    assert seen[:, :, 0].min() > seen[:, :, 8].max() + 1
    config = tmp_path / "run/config.toml"
    as_the_first_release_wrote_it = (
        config.read_text().replace('fit = "squash"', "").replace(f"format = {SETTINGS.version}", "format = 1")
    )
    config.write_text(as_the_first_release_wrote_it)
    assert pretrain(None, None, None, config=config, dry_run=True)["views"]["fit"] == "crop"


def test_a_finished_run_gets_a_new_verdict_and_no_model_drops_out_of_it(run, split, tmp_path):
    def roles(**options):
        summary = pretrain(split / "train", tmp_path / "run", SHORT, init=run, val=split / "val", **options)
        return {entry["role"]: entry["gflop"] for entry in summary["comparison"]["entries"]}

    assert pretrain(split / "train", tmp_path / "run", SHORT, init=run)["comparison"] is None
    before = final_state(tmp_path / "run")
    assert "start" in roles()
    with pytest.raises(tutee.InputError, match=r"needs --baseline .* does not exist"):
        roles(baseline=tmp_path / "mistyped")
    assert "baseline" in roles(baseline=teacher_folder("vit"))
    assert_same(final_state(tmp_path / "run"), before)


def test_a_datasets_labels_choose_the_weights_unless_they_can_tell_nothing(run, images, tmp_path):
    from torchvision.datasets import ImageFolder

    options = {"init": run, "steps": 1, "quiet": True, "settings": {"monitor.report": False}}
    assert tutee.adapt(ImageFolder(images), tmp_path / "a", **options)["selection"]["images"] == 24
    one_each = torch.utils.data.Subset(ImageFolder(images), [0, 8, 16])
    assert tutee.adapt(one_each, tmp_path / "b", **options)["selection"] is None


def test_baselines_that_lack_a_probe_are_measured_again(run, split, tmp_path):
    pretrain(split, tmp_path, SHORT | {"train.steps": 1}, init=run)
    whole = json.loads((tmp_path / "baselines.json").read_text())
    (tmp_path / "baselines.json").write_text(json.dumps(whole | {"incomplete": True}).replace('"linear"', '"knn"'))
    pretrain(split, tmp_path, SHORT | {"train.steps": 2}, init=run)
    assert json.loads((tmp_path / "baselines.json").read_text()) == whole


def test_the_curve_follows_the_last_weights_whichever_are_kept(run, split, tmp_path, monkeypatch):
    def measure(judge, ranks, candidate, **options):
        found = real(judge, ranks, candidate, **options)
        if candidate.role == "model":
            found.training = TrainingScore(0.0)
            found.classes["knn"] = [[0] * len(found.images)]
        return found

    real = LabelJudge.measure
    monkeypatch.setattr(LabelJudge, "measure", measure)
    rows = []
    summary = pretrain(split, tmp_path, SHORT | {"train.steps": 2}, init=run, callback=rows.append)
    assert (summary["selection"]["step"], rows[-1]["knn"]) == (0, pytest.approx(1 / 3))
    assert summary["knn"]["20"] > 0.5


def test_a_method_that_asks_for_the_grid_leaves_the_statistics_frozen(resnet, images):
    settings = SHORT | {"method.name": "distill", "method.targets": "online", "backbone.init": str(resnet)}
    method = train_step_for(resolved_for(images, settings | {"teacher.model": teacher_folder("vit")})).method
    assert not follows_the_batch(method.student)
