"""`adapt` without labels: neighbours as partners, anchored patches, the guard, and the input size."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

import tutee
from tests.pictures import read_rows, write_classes, write_rows
from tests.support import (
    assert_same,
    batches_for,
    final_state,
    heavy_but,
    resolved_for,
    teacher_folder,
    tiny,
    train_step_for,
    under,
)
from tutee.evaluation.knn import TrainingScore
from tutee.model_io.locate import open_pretrained
from tutee.training import adapting
from tutee.training.build import make_loader

QUICK = {"monitor.report": False, "views.size": 16, "backbone.size": 32, "optimizer.lr": 0.02}


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    return write_classes(tmp_path_factory.mktemp("colours"), ("red", "green", "blue"), each=20, tint=120)


def adapt(data, out, settings=None, **options):
    options = {"init": teacher_folder("vit"), "steps": 3, "batch_size": 8, "labels": "none", "quiet": True} | options
    return tutee.adapt(data, out, settings=QUICK | (settings or {}), **options)


def surviving(monkeypatch, *shares):
    given = iter(shares)
    monkeypatch.setattr("tutee.evaluation.neighbourhoods.surviving_share", lambda *_: next(given))


def assert_share_kept(run, share):
    start = open_pretrained(teacher_folder("vit")).state
    trained = under("student.backbone.", final_state(run))
    assert any(not torch.equal(start[name], weight) for name, weight in trained.items())
    expected = {name: start[name] + share * (weight - start[name]) for name, weight in trained.items()}
    torch.testing.assert_close(load_file(run / "backbone/model.safetensors"), expected)


@pytest.mark.parametrize(("shares", "kept"), [((1.0,), 1), ((0.1, 0.2, 1.0), 0.5), ((0.1,) * 5, 0)])
def test_the_largest_share_of_the_change_that_passes_is_exported(colours, tmp_path, monkeypatch, capsys, shares, kept):
    surviving(monkeypatch, *shares)
    assert adapt(colours, tmp_path, quiet=False)["guarded"]["share"] == kept
    assert_share_kept(tmp_path, kept)
    said = " ".join(capsys.readouterr().out.split())
    assert ("is exported unchanged" in said, "keeps 50% of" in said) == (kept == 0, kept == 0.5)


def test_training_that_wrecks_the_features_is_held_back_without_any_label(colours, tmp_path):
    wrecking = {"optimizer.lr": 300.0, "backbone.trained_blocks": "all", "method.anchor_weight": 0, "views.grey": 1.0}
    assert adapt(colours, tmp_path, wrecking)["guarded"]["share"] == 0
    assert_share_kept(tmp_path, 0)


@pytest.mark.parametrize(("unguarded", "kept"), [(0.72, 0.5), (0.9, 1)])
def test_labels_overrule_the_guard_only_where_they_are_clear(colours, tmp_path, monkeypatch, unguarded, kept):
    surviving(monkeypatch, 0.1, 0.1, 1.0)
    scores = iter([0.5, 0.7, unguarded])
    monkeypatch.setattr("tutee.tasks.classes.judge.leave_one_out", lambda *_: TrainingScore(next(scores)))
    summary = adapt(colours, tmp_path, labels=None)
    assert_share_kept(tmp_path, kept)
    assert summary["to_label"] is None and (summary["guarded"] is None) == (kept == 1)


def test_it_is_judged_and_exported_at_the_larger_size_beside_the_start_at_all_depths(split, tmp_path):
    summary = adapt(split, tmp_path, {"monitor.bank": 20, "monitor.report": True}, labels=None)
    model = timm.create_model(f"local-dir:{tmp_path}/backbone", pretrained=True)
    assert tuple(timm.data.resolve_model_data_config(model)["input_size"]) == (3, 32, 32)
    entries = summary["comparison"]["entries"]
    assert [entry["depths"] for entry in entries if entry["role"] == "start"] == [1, 2]
    assert {tuple(entry["size"]) for entry in entries} == {(32, 32)}
    assert summary["comparison"]["sampled_from"] == [24, 9]
    assert "read at 2 depths" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("own", "image", "exported"), [(224, 32, 224), (224, 900, 224), (512, 32, 224), (512, 400, 400)]
)
def test_the_input_is_never_shrunk_below_what_suits_the_start(own, image, exported):
    init = open_pretrained(teacher_folder("vit"))
    object.__setattr__(init, "preprocessing", init.preprocessing.showing_all((own, own)))
    assert adapting.exported_size(init, SimpleNamespace(typical_size=(image, image))) == (exported, exported)


def test_a_size_that_the_user_gave_is_the_exported_one(colours, tmp_path):
    settings = tutee.adapt(colours, None, init=teacher_folder("vit"), image_size=16, steps=2, dry_run=True, quiet=True)
    assert "size" not in settings["backbone"] and settings["views"]["size"] == [16, 16]


def test_neighbours_are_of_the_same_kind_and_a_resume_has_the_same(colours, tmp_path):
    def interrupt(row):
        if row["step"] == 2:
            raise KeyboardInterrupt

    settings = {"checkpoint.every": 1, "monitor.log_every": 1}
    adapt(colours, tmp_path / "whole", settings)
    neighbours = load_file(tmp_path / "whole/neighbours.safetensors")["neighbours"]
    own = torch.arange(60)[:, None]
    assert 0.3 < (neighbours != own).float().mean() < 1
    assert (neighbours // 20 == own // 20)[neighbours != own].float().mean() > 0.7

    with pytest.raises(KeyboardInterrupt):
        adapt(colours, tmp_path / "run", settings, callback=interrupt)
    (tmp_path / "run/neighbours.safetensors").write_bytes(b"damaged")
    adapt(colours, tmp_path / "run", settings)
    assert_same(final_state(tmp_path / "run"), final_state(tmp_path / "whole"))


def test_the_second_view_shows_a_neighbour_as_often_as_asked(colours):
    settings = {"method.neighbours": 1, "method.own_views": 3, "views.jitter": 0.0, "views.grey": 0.0}
    resolved = resolved_for(colours, tiny("simclr-continued", settings))
    resolved.neighbours = (torch.arange(60)[:, None] + 20) % 60
    maker = make_loader(resolved, train_step_for(resolved).plan).maker
    views = torch.cat([maker.make(np.arange(60), epoch).pixels["both"] for epoch in range(5)])
    first, second = views.float().mean((2, 3)).argmax(2).unbind(1)
    assert (first.view(5, 3, 20).mode(2).values[..., None] == first.view(5, 3, 20)).float().mean() > 0.95
    assert (first != second).float().mean() == pytest.approx(0.25, abs=0.07)


@pytest.mark.parametrize("blocks", [1, "all"])
@pytest.mark.parametrize("family", heavy_but(["vit", "eva", "resnet", "convnext", "swin", "other"], "vit", "resnet"))
def test_the_anchor_is_the_distance_from_the_starts_patches_in_timm(images, family, blocks):
    if (family, blocks) == ("convnext", 1):  # Its last block is the head's norm, which no patch passes through.
        blocks = 2
    settings = {"backbone.init": family, "views.size": 32, "backbone.trained_blocks": blocks}
    settings["backbone.drop_path"] = 1e-9 if family == "swin" else 0.0  # With 0 it would keep timm's 0.1.
    resolved = resolved_for(images, tiny("simclr-continued", settings, {"method.anchor_weight": 2.0}))
    train_step = train_step_for(resolved)
    step, batch = next(batches_for(resolved, train_step))
    first_views = train_step.method.normalise(batch.views(slice(None), torch.float32)["both"][:8])

    def patches(prefix):
        model = resolved.architecture.create().eval()
        weights = under("student.backbone.", train_step.state()) | under(prefix, train_step.state())
        model.load_state_dict(weights)
        features = model.forward_features(first_views)
        if features.ndim == 3:
            return features[:, model.num_prefix_tokens :]
        return features if family == "swin" else features.permute(0, 2, 3, 1)

    expected = 2 * (1 - F.cosine_similarity(patches("student.backbone."), patches("student.anchor."), dim=-1)).mean()
    anchor = under("student.anchor.", train_step.state())
    found = train_step.step(step, batch).metrics({})["anchor_loss"]
    assert found == pytest.approx(expected.item(), rel=1e-3) and found > 0
    assert_same(under("student.anchor.", train_step.state()), anchor)


def test_neighbours_need_trained_weights(images):
    with pytest.raises(tutee.InputError, match="give those with --init"):
        resolved_for(images, tiny("simclr", {"method.neighbours": 3}))


def test_the_table_to_label_can_be_filled_in_and_is_then_never_replaced(colours, tmp_path):
    data = shutil.copytree(colours, tmp_path / "data")
    assert adapt(data, tmp_path / "run")["to_label"] == "to_label.csv"
    table = tmp_path / "run/to_label.csv"
    rows = [row | {"label": row["path"].split("/")[-2]} for row in read_rows(table)]
    assert len({row["path"] for row in rows}) == 50
    filled = write_rows(table, rows).read_bytes()

    assert tutee.fit(tmp_path / "run", data, tmp_path / "fit", labels=table, quiet=True)["train_images"] == 50
    assert adapt(data, tmp_path / "run", steps=4)["to_label"] == "to_label-2.csv"
    assert table.read_bytes() == filled
