import json
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tutee
from tests.support import RESNET, pretrain, skip_without_hub, teacher_folder, tiny
from tutee.cli.main import run as command_line
from tutee.commands.demo.tiles import write_tiles


def test_a_runs_own_data_gives_its_summarys_figures(split, tmp_path, capsys):
    summary = pretrain(split, tmp_path / "run", tiny("byol", RESNET))
    assert command_line(["eval", str(tmp_path / "run"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["knn"] == summary["knn"]
    assert found["results"]["untrained"]["knn"]["top1"] == summary["baselines"]["untrained"]
    assert list(found["results"]["model"]["few-label"]) == ["1", "5"]  # A class has eight images.
    assert command_line(["eval", str(tmp_path / "run")]) == 0
    assert "5 labels a class" in capsys.readouterr().out


def test_the_starting_weights_stand_beside_the_run(run, split, tmp_path):
    start = shutil.copytree(run, tmp_path / "start")
    pretrain(split, tmp_path / "run", tiny("byol"), init=start)
    results = tutee.evaluate(tmp_path / "run", probe="linear")["results"]
    assert results["init"] == tutee.evaluate(run, probe="linear", baselines=False)["results"]["model"]
    shutil.rmtree(start)
    assert tutee.evaluate(tmp_path / "run", probe="linear")["results"] == results  # From the run's own copy.
    shutil.rmtree(tmp_path / "run/models")
    found = tutee.evaluate(tmp_path / "run", probe="knn")
    assert list(found["results"]) == ["model", "untrained"]
    assert "--init weights are left out" in found["notices"][-1]


def test_held_out_labels_choose_nothing(run, split, tmp_path):
    rotated = tmp_path / "val"
    for name, other in zip("abc", "bca", strict=True):
        shutil.copytree(split / "val" / name, rotated / other)
    true, false = (
        tutee.evaluate(run, split / "train", val, probe="linear")["results"]["model"]["linear"]
        for val in (split / "val", rotated)
    )
    assert true["strength"] == false["strength"]
    assert true["top1"] > 0.75 > 0.25 > false["top1"]


def test_fine_tuning_learns_and_repeats(run, split, tmp_path):
    data = shutil.copytree(split, tmp_path / "data")
    (data / "train/a/broken.png").write_bytes(b"no")
    options = {"probe": "finetune", "epochs": 10, "lr": 0.02, "batch_size": 8, "baselines": False}
    generator = torch.get_rng_state()
    with torch.no_grad():
        found = tutee.evaluate(run, data, **options)
    assert found["results"]["model"]["finetune"]["top1"] > 0.8
    assert found["skipped_files"] == [str(data / "train/a/broken.png")]
    assert found == tutee.evaluate(run, data, **options)
    assert torch.equal(generator, torch.get_rng_state())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probe": "liner"}, "did you mean 'linear'"),
        ({"epochs": 3}, "--probe finetune"),
        ({"probe": "finetune", "layer_decay": 2}, "--layer-decay"),
        ({"settings": {"views.blur": 0.5}}, "no effect here"),
    ],
)
def test_bad_options_are_refused(run, options, message):
    with pytest.raises(tutee.InputError, match=message):
        tutee.evaluate(run, **options)


def test_data_without_labels_or_a_held_out_part_is_refused(run, split):
    with pytest.raises(tutee.InputError, match="--val"):
        tutee.evaluate(run, split / "train")
    with pytest.raises(tutee.InputError, match="two classes"):
        tutee.evaluate(run, split / "train/a", split / "val/a")


@pytest.mark.heavy
def test_a_public_model_agrees_with_timm_and_scikit_learn(tmp_path):
    name = "timm/resnet18.a1_in1k"
    write_tiles(tmp_path)
    for tile in tmp_path.glob("*/*/*.png"):
        if int(tile.stem) >= (12 if tile.parts[-3] == "train" else 6):
            tile.unlink()
    with skip_without_hub():
        found = tutee.evaluate(name, tmp_path, probe="linear", baselines=False)
    sets = []
    for part in ("train", "val"):
        tutee.embed(name, tmp_path / part, tmp_path / "out.npz")
        with np.load(tmp_path / "out.npz") as stored:
            paths = stored["paths"]
            sets.append((stored["embeddings"], [path.split("/")[-2] for path in paths]))

    model = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        expected = model(torch.stack([transform(Image.open(path).convert("RGB")) for path in paths[::8]]))
    np.testing.assert_allclose(sets[1][0][::8], expected, atol=1e-4)

    for k in (10, 20, 100):
        knn = KNeighborsClassifier(k, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
        assert found["knn"][str(k)] == pytest.approx(knn.fit(*sets[0]).score(*sets[1]))
    linear = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000)).fit(*sets[0])
    assert found["results"]["model"]["linear"]["top1"] == pytest.approx(linear.score(*sets[1]), abs=0.04)


def test_held_out_images_that_were_trained_on_give_no_score(run, split, tmp_path):
    copy = shutil.copytree(split / "train", tmp_path / "copy")
    with pytest.raises(tutee.InputError, match="every held-out image has a twin"):
        tutee.evaluate(run, split / "train", copy, probe="knn")
    assert "twin" not in str(tutee.evaluate(run, split, probe="knn")["notices"])


def test_an_unfinished_run_keeps_its_last_evaluation_and_says_which(split, tmp_path):
    def interrupt(row):
        if row["step"] >= 3:
            raise KeyboardInterrupt

    summaries = []
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            pretrain(split, tmp_path / "run", tiny("byol"), eval_every=2, callback=interrupt)
        summaries.append(json.loads((tmp_path / "run/summary.json").read_text()))
    found = tutee.evaluate(tmp_path / "run", probe="knn")
    assert summaries[0]["knn"] == summaries[1]["knn"] == found["knn"]
    assert "weights at step 2 of 8" in found["notices"][0]
    tutee.export(tmp_path / "run", tmp_path / "out")
    assert "for 2 steps" in (tmp_path / "out/README.md").read_text()


def test_several_models_give_the_table_of_a_runs_verdict(run, split, tmp_path, capsys):
    other = teacher_folder("vit")
    summary = pretrain(split, tmp_path / "run", tiny("byol", {"train.steps": 1}), baseline=other)
    words = ["eval", str(tmp_path / "run"), other, str(run), "--report", str(tmp_path / "eval.html")]
    assert command_line([*words, "--json"]) == command_line(words) == 0
    printed, *table = capsys.readouterr().out.splitlines()
    entries = json.loads(printed)["comparison"]["entries"]
    assert [entry["size"] for entry in entries] == [[16, 16], [32, 32], [16, 16]]
    for key in ("gflop", "confusion", "balanced"):
        assert entries[0][key] == summary["comparison"]["entries"][0][key]
    assert [entry["role"] for entry in summary["comparison"]["entries"]] == ["model", "baseline", "untrained", "pixels"]
    assert table[1].split() == ["input", "kNN", "linear", "5", "labels", "balanced", "lead", "GFLOP", "weights"]
    assert (tmp_path / "eval.html").read_text().count('class="numbers matrix"') == 3
    resized = tutee.evaluate([run, other], image_size=24, probe="knn")["comparison"]["entries"]
    assert [entry["size"] for entry in resized] == [[24, 24]] * 2
