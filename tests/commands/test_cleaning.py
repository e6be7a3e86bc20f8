"""`tutee check --model --report` on a set with planted faults."""

import csv
import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageChops

import tutee
from tests.support import in_a_browser, teacher_folder, write_images
from tutee.cli.main import run as command_line
from tutee.evaluation import suspects
from tutee.features.neighbours import nearest_others
from tutee.system.csv_cells import label_cell


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    data = tmp_path_factory.mktemp("cleaning") / "data"
    for seed, (part, count) in enumerate({"train": 60, "val": 12, "unlabeled": 9}.items()):
        for number, file in enumerate(sorted(write_images(data / part, count, (48, 48), seed).glob("*/*"))):
            grain = np.random.default_rng([seed, number]).normal(0, 25, (24, 24, 1)).repeat(2, 0).repeat(2, 1)
            Image.fromarray((np.array(Image.open(file)) + grain).clip(0, 255).astype(np.uint8)).save(file)
    for original, copy in (("train/a/000.png", "train/a/copy.jpg"), ("train/b/001.png", "val/b/leak.jpg")):
        ImageChops.offset(Image.open(data / original), 2, -1).save(data / copy, quality=70)
    (data / "train/c/002.png").rename(data / "train/a/=<b>wrong.png")
    Image.new("RGB", (48, 48), "white").save(data / "unlabeled/white.png")
    report = data.parent / "report.html"
    return data, report, tutee.check(data, model=teacher_folder("convnext"), report=report, workers=0, quiet=True)


def names(rows, column="path"):
    return [row[column].rpartition("/")[2] for row in rows]


def test_each_fault_leads_its_list(checked):
    found = checked[2]["suspects"]
    assert (names(found["duplicates"]), names(found["duplicates"], "copy_of")) == (["copy.jpg"], ["000.png"])
    assert (names(found["leaks"]), names(found["leaks"], "held_out")) == (["001.png"], ["leak.jpg"])
    assert (names(found["wrong_labels"])[0], found["wrong_labels"][0]["label"]) == ("=<b>wrong.png", "c")
    assert names(found["outliers"])[0] == "white.png"
    assert found["to_label"]
    assert all("/unlabeled/" in row["path"] for row in found["to_label"])


def test_the_tables_go_back_in(checked, tmp_path):
    data, _, found = checked
    tables = found["tables"]
    cleaned = tutee.check(data, exclude=[tables["duplicates"], tables["leaks"]], report=tmp_path / "r.html", workers=0)
    assert (cleaned["images"], cleaned["val"]["images"]) == (found["images"] - 2, found["val"]["images"])
    assert not cleaned["suspects"]["duplicates"] + cleaned["suspects"]["leaks"]
    tutee.check(data, labels=tables["corrected_labels"], table=tmp_path / "read.csv", workers=0)
    with (tmp_path / "read.csv").open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["label"]]
    relabelled = {row["path"]: row["label"] for row in rows if row["label"] != row["path"].split("/")[-2]}
    assert relabelled == {row["path"]: row["label"] for row in found["suspects"]["wrong_labels"]}


def test_labels_that_were_filled_in_are_used_and_not_written_over(checked, tmp_path):
    with open(checked[2]["tables"]["to_label"], newline="") as file:
        header, first, *rest = csv.reader(file)
    with (table := tmp_path / "r-to-label.csv").open("w", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([header, [first[0], "new", ""], *rest])
    assert tutee.check(checked[0], labels=table, workers=0)["classes"]["new"] == 1
    with pytest.raises(tutee.InputError, match=r"r-to-label\.csv exists"):
        tutee.check(checked[0], report=tmp_path / "r.html")


def test_without_a_model_pixels_find_the_copies(checked, tmp_path, capsys):
    assert command_line(["check", str(checked[0]), "--report", str(tmp_path / "r.html"), "--workers", "0"]) == 0
    assert "Near-duplicates" in capsys.readouterr().out
    assert "copy.jpg" in (tmp_path / "r-duplicates.csv").read_text()


@pytest.mark.parametrize("count", [1, 2])
def test_a_tiny_set(checked, tmp_path, count):
    for number in range(count):
        shutil.copy(checked[0] / "train/a/000.png", tmp_path / f"{number}.png")
    assert len(tutee.check(tmp_path, model=teacher_folder("vit"), workers=0)["suspects"]["duplicates"]) == count - 1


@pytest.mark.heavy
def test_in_a_browser(checked):
    def look(page):
        for section in ("duplicates", "leaks", "outliers", "wrong_labels", "to_label"):
            assert page.locator(f"#{section} img").count(), section
        assert "labelled a, looks like c" in page.inner_text("#wrong_labels")

    in_a_browser(checked[1], look)


def test_only_tables_that_nobody_has_edited_are_replaced(checked, tmp_path):
    report, stale = tmp_path / "r.html", tmp_path / "r-corrected-labels.csv"
    tutee.check(checked[0], model=teacher_folder("convnext"), report=report, workers=0)
    assert stale.is_file()
    tutee.check(checked[0], report=report, workers=0)
    assert not stale.exists()
    (table := tmp_path / "r-duplicates.csv").write_text(table.read_text().splitlines()[0])
    with pytest.raises(tutee.InputError, match="was edited"):
        tutee.check(checked[0], report=report)


def test_a_leak_into_the_part_that_is_not_scored_is_found(checked, tmp_path):
    data = shutil.copytree(checked[0], tmp_path / "data")
    (data / "test/a").mkdir(parents=True)
    shutil.copy(data / "train/a/003.png", data / "test/a/same.png")
    found = tutee.check(data, report=tmp_path / "r.html", workers=0)
    assert [pair[1].rpartition("/")[2] for pair in found["leaks"]] == ["same.png", "leak.jpg"]
    assert "same.png" in names(found["suspects"]["leaks"], "held_out")


def test_a_label_that_was_marked_as_text_comes_back_unmarked(checked, tmp_path):
    (table := tmp_path / "labels.csv").write_text(f"path,label\ntrain/a/000.png,{label_cell('=b')}\n")
    assert "=b" in tutee.check(checked[0], labels=table, workers=0)["classes"]


def test_an_image_between_the_clusters_is_the_first_outlier():
    features = torch.eye(8)[torch.arange(90) % 3] + 0.05 * torch.randn(
        90, 8, generator=torch.Generator().manual_seed(0)
    )
    features[40] = torch.eye(8)[:3].sum(0)
    similarity, _ = nearest_others(features, 10, torch.device("cpu"))
    assert suspects.outliers(similarity, np.zeros(90, bool)).rows[0] == 40
