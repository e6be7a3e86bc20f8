"""No score is flattered by twins, a split stays put, and a fitted model is scored as it is."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import jaccard_score

import tutee
from tests.pictures import picture, read_rows, save, write_classes, write_clips, write_rows
from tests.support import FIXTURES, pretrain, teacher_folder, tiny, write_scenes
from tutee.cli.main import run as command_line
from tutee.commands.fine_tuner import FineTuner
from tutee.data.catalogue.stored import Kept

pytestmark = pytest.mark.usefixtures("short_heads")
QUIET = {"quiet": True, "workers": 0}


def fit(data, out, model=None, **options):
    return tutee.fit(model or teacher_folder("vit"), data, out, **QUIET | options)


def held_out(run):
    return {os.path.basename(e.path) for e in Kept.read(run / "catalogue.jsonl.gz", "").entries if e.split == "val"}


def parts_by_check(data, file, **options):
    tutee.check(data, table=file, **QUIET | options)
    return {os.path.basename(row["path"]): row["split"] for row in read_rows(file)}


def clips_of(names):
    return {name.partition("_")[0] for name in names}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("clips") / "data")


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """A classifier whose training images are gone."""
    root = tmp_path_factory.mktemp("colours")
    fit(write_classes(root / "data"), root / "run")
    shutil.rmtree(root / "data")
    return root / "run"


def test_frames_of_a_clip_stay_on_one_side(clips, tmp_path):
    found = fit(clips, tmp_path / "run", val=0.2)
    held = held_out(tmp_path / "run")
    assert (len(held), len(clips_of(held)), found["scores"]["groups"]) == (48, 6, 6)
    assert max(found["scores"]["accuracy"], found["cross_validated"]) < 0.9


def test_copies_stay_in_one_fold_and_the_estimate_says_what_it_is_of(tmp_path):
    data = write_classes(tmp_path / "data", each=20, tint=0)
    for file in list(data.glob("*/*")):
        shutil.copy(file, file.with_stem(f"copy of {file.stem}"))
        Image.open(file).save(file.with_suffix(".jpg"), quality=95)
    found = fit(data, tmp_path / "run")
    assert found["cross_validated"] < 0.75
    assert "same collection" in found["verdict"]


def test_the_images_that_calibrate_are_whole_groups(tmp_path, monkeypatch):
    trained = []

    def record(_, plan):
        trained.extend(os.path.basename(plan.images.path(number)) for number in range(len(plan.images)))
        raise InterruptedError

    monkeypatch.setattr(FineTuner, "__call__", record)
    with pytest.raises(InterruptedError):
        fit(write_clips(tmp_path / "data", 40), tmp_path / "run", finetune=True)
    assert len(trained) == 8 * len(clips_of(trained)) < 320


@pytest.mark.parametrize("settings", [{}, {"data.group": r"clip\d+"}])
def test_every_interval_counts_groups(clips, tmp_path, settings):
    found = tutee.evaluate(teacher_folder("vit"), clips, 0.4, probe="knn", baselines=False, settings=settings, **QUIET)
    scores = fit(clips, tmp_path / "run", val=0.4, settings=settings)["scores"]
    # Wilson's interval for 12 draws is 24 to 50 points wide. For 96 it would be under 20.
    assert min(np.ptp(found["results"]["model"]["knn"]["top1_interval"]), np.ptp(scores["interval"])) > 0.24


@pytest.fixture
def leaky(tmp_path):
    """Six held-out images are right and are twins of training images. The four others have the wrong label."""
    write_classes(tmp_path / "data/train")
    write_classes(tmp_path / "data/val", ("blue", "red"), each=2, seed=1)
    for file in sorted((tmp_path / "data/train/red").iterdir())[:6]:
        Image.open(file).save(tmp_path / f"data/val/red/twin{file.stem}.jpg", quality=95)
    return tmp_path / "data"


def test_the_headline_leaves_out_twins_and_the_other_figure_stands_beside_it(leaky, tmp_path):
    found = fit(leaky, tmp_path / "run")
    assert (found["scores"]["accuracy"], found["scores"]["images"]) == (0, 4)
    assert found["with_twins"] == {"twinned": 6, "images": 10, "score": 0.6}
    assert "Accuracy is 0.0%" in found["verdict"] and "60.0%" in found["verdict"]
    probed = tutee.evaluate(teacher_folder("vit"), leaky, probe="knn", baselines=False, **QUIET)
    assert (probed["knn"]["20"], probed["results"]["model"]["knn"]["top1_with_twins"]) == (0, 0.6)
    summary = pretrain(leaky, tmp_path / "trained", tiny("byol"), steps=1)
    assert (summary["knn_images"], summary["baselines"]["pixels"], summary["comparison"]["twinned"]) == (4, 0, 6)
    shutil.rmtree(leaky / "train")
    again = tutee.evaluate(tmp_path / "run", val=leaky / "val", **QUIET)
    assert (again["scores"]["accuracy"], again["with_twins"]) == (0, found["with_twins"])


def test_masks_of_twins_are_left_out_too(scenes, tmp_path):
    data = shutil.copytree(scenes, tmp_path / "data")
    for folder in ("images", "masks"):
        shutil.copy(data / "train" / folder / "0_0.png", data / "val" / folder)
    found = fit(data, tmp_path / "run", image_size=32)
    assert found["scores"] == fit(scenes, tmp_path / "clean", image_size=32)["scores"]
    assert found["with_twins"]["twinned"] == 1


def test_a_split_of_twins_alone_has_no_score(leaky, tmp_path):
    for file in leaky.glob("val/*/*.png"):
        file.unlink()
    found = fit(leaky, tmp_path / "run")
    assert (found["scores"], found["verdict"][:20]) == (None, "The score is unknown")


def test_past_the_limit_twins_are_not_checked_and_it_says_so(leaky, tmp_path):
    assert "not checked" in " ".join(fit(leaky, tmp_path / "run", settings={"data.max_compared": 5})["notices"])


def test_exclude_removes_images_and_draws_nothing_anew(clips, tmp_path):
    before = parts_by_check(clips, tmp_path / "a.csv", val=0.2)
    after = parts_by_check(clips, tmp_path / "b.csv", val=0.2, exclude=["clip1*", "*_[0-4].png"])
    assert len(after) == 19 * 3
    assert after.items() <= before.items()


def test_excluding_the_leaks_leaves_none(clips, leaky, tmp_path):
    for place, (data, val, leaks) in enumerate([(clips, 0.2, 0), (leaky, None, 6)]):
        first = tutee.check(data, val=val, report=tmp_path / f"a{place}.html", **QUIET)
        second = tutee.check(
            data, val=val, report=tmp_path / f"b{place}.html", exclude=first["tables"]["leaks"], **QUIET
        )
        assert (len(first["suspects"]["leaks"]), second["suspects"]["leaks"], second["leaks"]) == (leaks, [], [])
        assert first["val"]["images"] == second["val"]["images"]


@pytest.mark.parametrize("val", [None, 0.3])
def test_no_table_of_check_moves_an_image_or_changes_a_held_out_one(tmp_path, val):
    """The classes overlap, so that many right labels are doubted."""
    random, rows = np.random.default_rng(0), []
    for n in range(120):
        save(tmp_path / f"data/i{n}.png", picture(random, tint=np.roll((14, 0, 0), n % 2)))
        rows += [{"path": f"i{n}.png", "label": "ab"[n % 2]} | ({} if val else {"split": "test" if n % 3 else "train"})]
    shutil.copy(tmp_path / "data/i1.png", tmp_path / "data/copy.png")
    labels, data = write_rows(tmp_path / "labels.csv", rows[:90]), tmp_path / "data"
    found = tutee.check(data, labels=labels, val=val, model=teacher_folder("vit"), report=tmp_path / "c.html", **QUIET)
    tables = found["tables"]
    assert found["suspects"]["wrong_labels"] and found["suspects"]["to_label"]
    filled = [row | {"label": "ab"[n % 2]} for n, row in enumerate(read_rows(tables["to_label"]))]
    uses = [
        {"labels": labels},
        {"labels": tables["corrected_labels"]},
        {"labels": [labels, write_rows(tmp_path / "filled.csv", filled)]},
        {"labels": labels, "exclude": [tables[kind] for kind in ("duplicates", "leaks", "outliers", "wrong_labels")]},
    ]
    held = []
    for place, options in enumerate(uses):
        tutee.check(data, val=val, table=tmp_path / f"{place}.csv", **QUIET | options)
        held.append(
            [(row["path"], row["label"]) for row in read_rows(tmp_path / f"{place}.csv") if row["split"] == "val"]
        )
    assert held[0] and held == [held[0]] * 4


def test_the_table_is_data_and_may_be_corrected(clips, tmp_path):
    before = parts_by_check(clips, tmp_path / "t.csv", val=0.2)
    for val in (None, 0.2):
        fit(tmp_path / "t.csv", run := tmp_path / f"run{val}", val=val)
        assert held_out(run) == {name for name, part in before.items() if part == "val"}
    rows = [row | {"group": row["path"]} for row in read_rows(tmp_path / "t.csv")]
    assert tutee.check(write_rows(tmp_path / "own.csv", rows), **QUIET)["groups"] == 240


def test_fit_and_eval_keep_a_runs_split_after_a_move_and_with_other_labels(clips, tmp_path):
    pretrain(clips, run := tmp_path / "run", tiny("byol"), steps=1, val=0.2)
    moved = tmp_path / "moved"
    for file in clips.glob("*/*"):
        (folder := moved / "xyz"[int(file.name[4:].partition("_")[0]) % 3]).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
    for val in (None, 0.2, 0.5):
        assert fit(moved, tmp_path / f"fit{val}", run, val=val)["scores"]["images"] == 48
        assert held_out(tmp_path / f"fit{val}") == held_out(run)
    per_class = tutee.evaluate(run, moved, 0.5, probe="knn", baselines=False, **QUIET)["results"]["model"]["knn"][
        "per_class"
    ]
    assert {name: score["images"] for name, score in per_class.items()} == {
        folder.name: count for folder in moved.iterdir() if (count := len(held_out(run) & set(os.listdir(folder))))
    }


def test_fitting_again_with_more_labels_keeps_what_was_held_out(tmp_path):
    data = write_classes(tmp_path / "data", each=30)
    rows = [{"path": str(file), "label": file.parent.name} for file in sorted(data.glob("*/*"))]
    fit(data, run := tmp_path / "run", labels=write_rows(tmp_path / "l.csv", rows[::2]), val=0.2)
    first = held_out(run)
    fit(data, run, labels=write_rows(tmp_path / "l.csv", rows), val=0.2)
    assert (len(first), len(held_out(run)), first < held_out(run)) == (6, 12, True)
    assert not (held_out(run) - first) & {os.path.basename(row["path"]) for row in rows[::2]}


def test_eval_and_predict_score_the_fitted_classifier_alike(colours, tmp_path, capsys):
    new = write_classes(tmp_path / "new", seed=1)
    for file in sorted(new.glob("red/*"))[:3]:
        file.rename(new / "blue" / file.name)
    found = tutee.evaluate(colours, None, new, report=tmp_path / "e.html", **QUIET)
    assert (found["scores"]["accuracy"], found["scores"]["images"]) == (0.85, 20)
    assert found["verdict"] in (tmp_path / "e.html").read_text()
    assert command_line(["predict", str(colours), str(new), "--out", str(tmp_path / "p.csv")]) == 0
    assert command_line(["eval", str(colours), "--val", str(new)]) == 0
    assert capsys.readouterr().out.count(found["verdict"]) == 2
    assert tutee.evaluate(colours, val=new / "blue", **QUIET)["scores"]["accuracy"] == pytest.approx(10 / 13)
    with pytest.raises(tutee.InputError, match="one of the model's classes"):
        tutee.evaluate(colours, val=write_classes(tmp_path / "other", ("cat", "dog")), **QUIET)


def test_eval_repeats_fits_own_score(clips, tmp_path):
    scores = fit(clips, tmp_path / "run", val=0.2)["scores"]
    again = tutee.evaluate(tmp_path / "run", **QUIET)["scores"]
    assert all(again[name] == scores[name] for name in ("images", "accuracy", "interval", "confusion"))


def test_eval_and_predict_score_the_fitted_segmenter_alike(scenes, tmp_path):
    fit(scenes / "train", run := tmp_path / "run", image_size=32)
    new = write_scenes(tmp_path / "new", 4, seed=5)
    predicted = tutee.predict(run, new, new / "said", **QUIET)
    truth, said = (np.stack([Image.open(file) for file in sorted(new.glob(f"{x}/*.png"))]) for x in ("masks", "said"))
    assert predicted["scores"]["miou"] == pytest.approx(jaccard_score(truth.ravel(), said.ravel(), average="macro"))
    assert tutee.evaluate(run, val=new, **QUIET)["scores"] == predicted["scores"]
    assert tutee.evaluate(run, val=new, masks=new / "said", **QUIET)["scores"]["miou"] == 1


def test_named_classes_are_predicted_and_read_back_by_their_names(tmp_path):
    data = FIXTURES / "failing/m_folder_per_class/data"
    fit(data, run := tmp_path / "run", image_size=32)
    tutee.predict(run, data, tmp_path / "said", **QUIET)
    again = tutee.evaluate(run, val=data, masks=tmp_path / "said", **QUIET)
    assert again["with_twins"]["score"] == 1


def test_a_classifier_gives_every_image_a_row(colours, tmp_path):
    random = np.random.default_rng(0)
    for n in range(10):
        page = np.full((64, 64, 3), 255)
        page[10:14, 5 : 9 + 4 * n] = 0
        save(tmp_path / f"new/part{n}.jpg", picture(random))
        save(tmp_path / f"new/shipping_label_{n}.png", page)
        save(tmp_path / f"new/masks/page{n}.png", page[::-1])
    assert tutee.predict(colours, tmp_path / "new", tmp_path / "p.csv", **QUIET)["images"] == 30


@pytest.mark.parametrize("name", ["p.csv", "p.parquet"])
def test_corrected_predictions_are_labels(colours, tmp_path, name):
    new = write_classes(tmp_path / "new", ("x", "y"), seed=1)
    tutee.predict(colours, new, out := tmp_path / name, **QUIET)
    expected = {"blue": 10, "red": 10}
    if name == "p.csv":
        first, *rest = read_rows(out)
        write_rows(out, [first | {"prediction": "NA"}, *rest])
        expected = {"NA": 1, "blue": 10, "red": 9}
    assert tutee.check(new, labels=out, **QUIET)["classes"] == expected


def test_a_check_that_did_not_run_says_so(clips, tmp_path, capsys):
    found = tutee.check(clips, report=tmp_path / "c.html", **QUIET)
    assert (found["leaks"], found["suspects"]["leaks"], found["suspects"]["wrong_labels"]) == (None, None, None)
    assert (tmp_path / "c.html").read_text().count("not checked") == 2
    assert command_line(["check", str(clips), "--workers", "0"]) == 0
    assert "not checked" in capsys.readouterr().out


def test_a_runs_rule_for_groups_holds_for_new_images(tmp_path):
    fit(write_classes(tmp_path / "data"), run := tmp_path / "run", settings={"data.group": r"\d_\d+"})
    new = write_classes(tmp_path / "new", each=12, seed=1)
    assert tutee.evaluate(run, val=new, **QUIET)["with_twins"]["twinned"] == 20


def test_a_head_on_a_fine_tuned_backbone_knows_what_that_has_learned_from(tmp_path):
    fit(first := write_classes(tmp_path / "first"), tmp_path / "tuned", finetune=True, steps=1)
    fit(write_classes(tmp_path / "second", seed=1), tmp_path / "run", tmp_path / "tuned")
    assert tutee.evaluate(tmp_path / "run", val=first, **QUIET)["scores"] is None


def test_a_table_that_moves_an_image_overrules_an_earlier_fit(tmp_path):
    parts_by_check(write_classes(tmp_path / "data"), table := tmp_path / "t.csv", val=0.2)
    fit(table, run := tmp_path / "run", val=0.2)
    rows = read_rows(table)
    next(row for row in rows if row["split"] == "train")["split"] = "val"
    assert fit(write_rows(table, rows), run, val=0.2)["scores"]["images"] == 5


def test_new_masks_of_one_class_keep_that_class(tmp_path):
    data = shutil.copytree(FIXTURES / "failing/m_folder_per_class/data", tmp_path / "data")
    fit(data, run := tmp_path / "run", image_size=32)
    (run / "seen.safetensors").unlink()
    shutil.rmtree(data / "masks/leaf")
    per_class = tutee.evaluate(run, val=data, **QUIET)["scores"]["per_class"]
    assert {name for name, score in per_class.items() if score["count"]} == {"background", "stem"}
    (data / "masks/stem").rename(data / "masks/other")
    with pytest.raises(tutee.InputError, match=r"label_names\.txt"):
        tutee.evaluate(run, val=data, **QUIET)
